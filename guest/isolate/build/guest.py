"""C and JavaScript in, one WebAssembly module out: compiled, metered, and already initialised."""

import hashlib
import json
import re
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import wasmtime

from . import gas, quickjs, wasm

SOURCES = Path(__file__).parent.parent
_STACK_BYTES = 480 << 10
_PAGE = 65536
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
# memory.init of segment 0, with the function's three parameters.
_COPY_PRELUDE = b"\0\x20\0\x20\1\x20\2\xfc\x08\0\0\x0b"
# The prelude keeps its own references to these, since a cell may declare a `Map` or an `Error`.
_BUILT_INS = """Object.getOwnPropertyNames(globalThis)
  .filter((key) => !["undefined", "NaN", "Infinity", "eval", "performance"].includes(key))"""


def _compile(files: dict[str, bytes], folder: Path) -> bytes:
    """On relative paths, so that the result does not depend on where it was built."""
    ours = {path.name: path.read_bytes() for path in sorted(SOURCES.glob("*.[ch]"))}
    for place, sources in ((folder, ours), (folder / "quickjs", files)):
        place.mkdir(exist_ok=True)
        for name, data in sources.items():
            (place / name).write_bytes(data)
    command = [sys.executable, "-m", "ziglang", "cc", *_FLAGS, *_STRICT, "-isystem", "quickjs"]
    command += [name for name in ours if name.endswith(".c")]
    subprocess.run([*command, "-o", "guest.wasm"], cwd=folder, check=True)
    return (folder / "guest.wasm").read_bytes()


def _initialise(store: wasmtime.Store, module: wasmtime.Module, script: str) -> tuple[bytes, list]:
    """(the memory after the script has run, what the script sent)."""
    waiting, sent = script.encode(), []

    def host() -> None:
        nonlocal waiting
        kind, _, _, size, data, pages = _MAILBOX.unpack(memory.read(store, mailbox, mailbox + 24))
        if kind == _READS:
            memory.write(store, waiting, data) if waiting else None
        elif kind == _WRITES:
            sent.append(memory.read(store, data, data + size).decode())
            waiting = b""
        memory.write(store, _MAILBOX.pack(0, 1 << 30, 0, len(waiting), 0, pages), mailbox)

    callback = wasmtime.Func(store, wasmtime.FuncType([], []), host)
    exports = wasmtime.Instance(store, module, [callback]).exports(store)
    memory, mailbox = exports["memory"], exports["mailbox"](store)
    memory.write(store, _MAILBOX.pack(0, 1 << 30, 0, len(waiting), 0, 4096), mailbox)
    exports["_initialize"](store)
    exports["initialise"](store)
    return bytes(memory.read(store)), sent


def _segments(memory: bytes) -> list[tuple[int, bytes]]:
    pattern = re.compile(rb"[^\0](?:\0{0,255}+[^\0])*+")
    return [(match.start(), match[0]) for match in pattern.finditer(memory, _STACK_BYTES)]


def _runnable(module: wasm.Module) -> tuple[wasmtime.Store, wasmtime.Module]:
    config = wasmtime.Config()
    config.cranelift_opt_level = "none"  # it runs once
    engine = wasmtime.Engine(config)
    return wasmtime.Store(engine), wasmtime.Module(engine, module.encode())


def _bytecode(module: wasm.Module) -> dict[str, bytes]:
    libraries = {
        path.stem: path.read_text("utf-8") for path in sorted(SOURCES.glob("prelude/*.js"))
    }
    script = f"""(native) => {{
      for (const [name, body] of Object.entries({json.dumps(libraries)})) try {{
        const used = {_BUILT_INS}.filter((key) => RegExp(`\\\\b${{key}}\\\\b`).test(body));
        const source = '(function (native, require, exports) {{ "use strict"; ' +
          `const {{ ${{used}} }} = native.builtIns; {{ ${{body}}\\n}} }})`;
        native.ask(native.serialise(native.compile(source, name, 0)).toHex());
      }} catch (error) {{ throw `${{error}}\\n${{error.stack}}`; }}
    }}"""
    _, sent = _initialise(*_runnable(module), script)
    if " " in sent[-1]:
        raise RuntimeError(f"The prelude does not compile: {sent[-1]}")
    return dict(zip(libraries, map(bytes.fromhex, sent), strict=True))


def _assemble(compiled: bytes) -> bytes:
    module = wasm.Module(compiled)
    if not module.sections[wasm.IMPORTS].startswith(_ONE_IMPORT):
        raise RuntimeError(f"The guest imports more than `host`: {module.sections[wasm.IMPORTS]}")
    store, runnable = _runnable(module)
    callback = wasmtime.Func(store, wasmtime.FuncType([], []), lambda: None)
    static = wasmtime.Instance(store, runnable, [callback]).exports(store)["memory"].read(store)

    prelude, index = b"", {}
    for name, code in _bytecode(module).items():
        index[name], prelude = (len(prelude), len(code)), prelude + code
    gas.inject(module)
    module.bodies[module.index("copy_prelude") - 1] = _COPY_PRELUDE
    module.set_data(prelude, _segments(bytes(static)))

    script = f"""(native) => {{
      native.builtIns = Object.fromEntries({_BUILT_INS}.map((key) => [key, globalThis[key]]));
      const core = {{ index: {json.dumps(index)} }};
      native.execute(native.library(...core.index.core))(native, undefined, core);
      return core.hooks;
    }}"""
    memory, failure = _initialise(*_runnable(module), script)
    if failure:
        raise RuntimeError(f"core.js failed: {failure[0]}")
    build_id = hashlib.sha256(module.encode() + memory).digest()
    memory = memory.replace(_BUILD_PLACEHOLDER, build_id)
    module.set_data(prelude, _segments(memory))
    module.sections[wasm.MEMORIES] = wasm.vector([b"\0" + wasm.unsigned(len(memory) // _PAGE)])
    module.exports = {name: module.exports[name] for name in ("memory", "enter", "mailbox")}
    return module.encode()


def build(archive: Path, target: Path) -> None:
    files = quickjs.sources(archive)
    with tempfile.TemporaryDirectory() as folder:
        compiled = _compile(files, Path(folder))
    target.mkdir(parents=True, exist_ok=True)
    (target / "isolate.wasm").write_bytes(_assemble(compiled))
    (target / "LICENSE.quickjs").write_bytes(quickjs.licence(files))
