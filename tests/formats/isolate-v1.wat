;; The guest that isolate-v1.snapshot carries. It stands in for an old build, which is too large to
;; keep here. Whatever the cell, it adds one to a digit in the snapshot's memory and sends that back.
(module
  (import "sandroom" "host" (func $host))
  (memory (export "memory") 1)
  (data (i32.const 24) "a stand-in for an older build...")
  (func (export "mailbox") (result i32) (i32.const 0))
  (func (export "enter")
    ;; The snapshot has ["done",{"value":41}] at the start of a second page.
    (i32.store8 (i32.const 65554) (i32.add (i32.load8_u (i32.const 65554)) (i32.const 1)))
    (i32.store (i32.const 0) (i32.const 3))
    (i32.store (i32.const 12) (i32.const 21))
    (i32.store (i32.const 16) (i32.const 65536))
    (call $host)))
