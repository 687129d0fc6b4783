"""Builds isolate.wasm from the C and JavaScript: compiled, metered, and already initialised."""

import hashlib
import json
import re
import struct
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import wasmtime

from . import gas, layout, packages, quickjs, wasm

SOURCES = Path(__file__).parent.parent
_STACK_BYTES = 480 << 10
_PAGE = 65536
_PLAN_ADDRESS = 1024  # at the far end of the stack, which initialising does not reach
_ONE_IMPORT = b"\1\x08sandroom\4host\0"
_FLAGS = (
    *("-target", "wasm32-wasi", "-mexec-model=reactor", "-std=gnu23", "-O2", "-s"),
    "-mcpu=mvp+bulk_memory+bulk_memory_opt+sign_ext+nontrapping_fptoint+mutable_globals",
    *("-DNDEBUG", "-D_GNU_SOURCE", f"-DSTACK_BYTES={_STACK_BYTES}", "-Wl,--export=fuel"),
    f"-Wl,-z,stack-size={_STACK_BYTES}",
)
_STRICT = ("-Wall", "-Wextra", "-Werror")
_READS, _WRITES = 2, 3
_MAILBOX = struct.Struct("<iiiIII")
_BUILD_PLACEHOLDER = b"the build puts its own id here.\0"
_BUNDLES_PLACEHOLDER = "the build puts the id of its bundles here"
_LICENCES = "LICENSE.packages"
_BUNDLES_BUILT_INS = """Array ArrayBuffer BigInt Boolean DataView Date Error Function JSON Map Math
    Number Object Promise Proxy RangeError Reflect RegExp Set String Symbol SyntaxError TypeError
    Uint8Array WeakMap WeakSet atob btoa isFinite isNaN parseFloat parseInt queueMicrotask"""
# memory.init of segment 0, with the function's three parameters.
_COPY_PRELUDE = b"\0\x20\0\x20\1\x20\2\xfc\x08\0\0\x0b"
# The prelude keeps its own references to these, since a cell may declare a `Map` or an `Error`.
_BUILT_INS = """Object.getOwnPropertyNames(globalThis)
  .filter((key) => !["undefined", "NaN", "Infinity", "eval", "performance"].includes(key))"""


def _compile(files: dict[str, bytes], folder: Path) -> bytes:
    """Compiles with relative paths, so that the result does not depend on where it was built."""
    ours = {path.name: path.read_bytes() for path in sorted(SOURCES.glob("*.[ch]"))}
    for place, sources in ((folder, ours), (folder / "quickjs", files)):
        place.mkdir(exist_ok=True)
        for name, data in sources.items():
            (place / name).write_bytes(data)
    command = [sys.executable, "-m", "ziglang", "cc", *_FLAGS, *_STRICT, "-isystem", "quickjs"]
    command += [name for name in ours if name.endswith(".c")]
    subprocess.run([*command, "-o", "guest.wasm"], cwd=folder, check=True)
    return (folder / "guest.wasm").read_bytes()


class _Initialised:
    """An instance that has run a script. Each of its requests is answered with null."""

    def __init__(self, module: wasm.Module, script: str, plan: bytes = b"") -> None:
        self._store, runnable = _runnable(module)
        callback = wasmtime.Func(self._store, wasmtime.FuncType([], []), self._on_host_call)
        self._exports = wasmtime.Instance(self._store, runnable, [callback]).exports(self._store)
        self._mailbox = self._exports["mailbox"](self._store)
        self.sent: list[str] = []
        self.call("_initialize")
        self._write(_PLAN_ADDRESS, plan)
        self._queue(b"")
        self.heap = self._exports["heap_begin"](self._store, _PLAN_ADDRESS if plan else 0)
        self.call("initialise", script)

    def read(self, memory: str = "memory", *span: int) -> bytes:
        return bytes(self._exports[memory].read(self._store, *span))

    def _write(self, address: int, data: bytes) -> None:
        if data:
            self._exports["memory"].write(self._store, data, address)

    def forget_writes(self) -> None:
        self._exports["written"].write(self._store, bytes(len(self.read("written"))), 0)

    def _queue(self, message: bytes) -> None:
        self._waiting = message
        self._write(self._mailbox, _MAILBOX.pack(0, 1 << 30, 0, len(message), 0, 4096))

    def _on_host_call(self) -> None:
        mailbox = self.read("memory", self._mailbox, self._mailbox + _MAILBOX.size)
        kind, _, _, size, data, _ = _MAILBOX.unpack(mailbox)
        if kind == _READS:
            self._write(data, self._waiting)
        elif kind == _WRITES:
            self.sent.append(self.read("memory", data, data + size).decode())
        self._queue(b"null" if kind == _WRITES else self._waiting)

    def call(self, export: str, message: str = "") -> None:
        self._queue(message.encode())
        self._exports[export](self._store)


def _segments(memory: bytes) -> list[tuple[int, bytes]]:
    """Returns the address and bytes of each run of the memory that is not all zeros."""
    pattern = re.compile(rb"[^\0](?:\0{0,255}+[^\0])*+")
    return [(match.start(), match[0]) for match in pattern.finditer(memory, _STACK_BYTES)]


def _runnable(module: wasm.Module) -> tuple[wasmtime.Store, wasmtime.Module]:
    config = wasmtime.Config()
    config.cranelift_opt_level = "none"  # it runs once
    engine = wasmtime.Engine(config)
    return wasmtime.Store(engine), wasmtime.Module(engine, module.encode())


def _bytecode(
    module: wasm.Module, bundles: dict[str, str], bundles_id: str
) -> tuple[dict[str, bytes], dict[str, bytes]]:
    """Compiles the prelude's files and the bundles to bytecode, with the module's own compiler."""
    libraries = {
        path.stem: path.read_text("utf-8").replace(_BUNDLES_PLACEHOLDER, bundles_id)
        for path in sorted(SOURCES.glob("prelude/*.js"))
    }
    script = f"""(native) => {{
      const send = (source, name) => {{
        try {{
          native.ask(native.serialise(native.compile(source, name, 0)).toHex());
        }} catch (error) {{ throw `${{error}}\\n${{error.stack}}`; }}
      }};
      for (const [name, body] of {json.dumps(list(libraries.items()))}) {{
        const used = {_BUILT_INS}.filter((key) => RegExp(`\\\\b${{key}}\\\\b`).test(body));
        send('(function (native, require, exports) {{ "use strict"; ' +
          `const {{ ${{used}} }} = native.builtIns; {{ ${{body}}\\n}} }})`, name);
      }}
      for (const [name, source] of {json.dumps(list(bundles.items()))}) send(source, name);
    }}"""
    sent = _Initialised(module, script).sent
    if " " in sent[-1]:
        raise RuntimeError(f"The prelude or a bundle does not compile: {sent[-1]}")
    codes = map(bytes.fromhex, sent)
    return {name: next(codes) for name in libraries}, dict(zip(bundles, codes, strict=True))


def _write_bundles(compiled: bytes, archive: Path, target: Path) -> dict[str, bytes]:
    """Writes the files that prelude/bundles.js asks for, and returns the prelude's bytecode."""
    with zipfile.ZipFile(archive) as zipped:
        files = {name: zipped.read(name) for name in sorted(zipped.namelist())}
    (target / _LICENCES).write_bytes(files.pop(_LICENCES))
    digest, bundles = hashlib.sha256(compiled), {}
    for name, data in files.items():
        if name.endswith(".js"):
            source = _wrap_bundle(data.decode())
            bundles[name.removesuffix(".js")], files[name] = source, source.encode()
        digest.update(name.encode() + hashlib.sha256(files[name]).digest())
    bundles_id = digest.hexdigest()[:12]
    prelude, bytecode = _bytecode(wasm.Module(compiled), bundles, bundles_id)
    files |= {f"{name}.{bundles_id}.qbc": code for name, code in bytecode.items()}
    (target / "bundles").mkdir()
    for name, data in files.items():
        (target / "bundles" / name).write_bytes(data)
    return prelude


def _wrap_bundle(body: str) -> str:
    """A bundle gets the built-ins as they were before any cell declared a `Map` or an `Error`."""
    used = ", ".join(name for name in _BUNDLES_BUILT_INS.split() if name in body)
    return f"(({{ {used} }}) => function (module, exports, require) {{{body}\n}})"


def _plan_heap(module: wasm.Module, script: str) -> bytes:
    """Runs the training cells, and returns a layout of the heap that suits them."""
    layout.mirror_stores(module)
    guest = _Initialised(module, script)
    if guest.sent:
        raise RuntimeError(f"core.js failed: {guest.sent[0]}")
    memory, written = guest.read(), []
    guest.forget_writes()
    for code in layout.TRAINING_CELLS:
        guest.call("enter", json.dumps(["run", code, 4096, False]))
        written.append(guest.read("written"))
    if failures := [message for message in guest.sent if '"error"' in message]:
        raise RuntimeError(f"A training cell failed: {failures[0]}")
    return layout.plan(memory, guest.heap, written)


def _assemble(compiled: bytes, libraries: dict[str, bytes]) -> bytes:
    """Adds the prelude and the gas counting to the module, and stores its initialised memory."""
    module = wasm.Module(compiled)
    if not module.sections[wasm.IMPORTS].startswith(_ONE_IMPORT):
        raise RuntimeError(f"The guest imports more than `host`: {module.sections[wasm.IMPORTS]}")
    store, runnable = _runnable(module)
    callback = wasmtime.Func(store, wasmtime.FuncType([], []), lambda: None)
    static = wasmtime.Instance(store, runnable, [callback]).exports(store)["memory"].read(store)

    prelude, index = b"", {}
    for name, code in libraries.items():
        index[name], prelude = (len(prelude), len(code)), prelude + code
    module.bodies[module.index("copy_prelude") - 1] = _COPY_PRELUDE
    module.set_data(prelude, _segments(bytes(static)))

    script = f"""(native) => {{
      native.builtIns = Object.fromEntries({_BUILT_INS}.map((key) => [key, globalThis[key]]));
      const core = {{ index: {json.dumps(index)} }};
      native.execute(native.library(...core.index.core))(native, undefined, core);
      return core.hooks;
    }}"""
    plan = _plan_heap(wasm.Module(module.encode()), script)
    gas.inject(module)
    guest = _Initialised(module, script, plan)
    heap_end = layout.checked_end(guest.read(), guest.heap, plan)
    memory = guest.read()[: (heap_end // _PAGE + 1) * _PAGE]
    build_id = hashlib.sha256(module.encode() + memory).digest()
    memory = memory.replace(_BUILD_PLACEHOLDER, build_id)
    module.set_data(prelude, _segments(memory))
    module.sections[wasm.MEMORIES] = wasm.vector([b"\0" + wasm.unsigned(len(memory) // _PAGE)])
    module.exports = {name: module.exports[name] for name in ("memory", "enter", "mailbox")}
    return module.encode()


def build(archive: Path, target: Path) -> None:
    """`archive` is QuickJS's. The bundles are fetched into the same folder."""
    files = quickjs.sources(archive)
    with tempfile.TemporaryDirectory() as folder:
        compiled = _compile(files, Path(folder))
    target.mkdir(parents=True, exist_ok=True)
    prelude = _write_bundles(compiled, packages.fetch(archive.parent), target)
    (target / "isolate.wasm").write_bytes(_assemble(compiled, prelude))
    (target / "LICENSE.quickjs").write_bytes(quickjs.licence(files))
