"""The guest module, compiled once for this machine and kept in SANDROOM_HOME."""

import functools
import hashlib
import os
import sys
from contextlib import suppress
from ctypes import byref, c_void_p
from pathlib import Path

from sandroom.api.errors import WallUnavailableError
from sandroom.api.settings import Settings
from sandroom.walls.isolate.forks import fork_safe_lock
from sandroom.walls.isolate.libwasmtime import Vector, WasmtimeError, check, create, lib, take_bytes
from sandroom.walls.isolate.machine import NATIVE_STACK, Program

GUEST_FILE = Path(__file__).parents[2] / "_guest/isolate.wasm"
_loading = fork_safe_lock()


@functools.cache
def _engine() -> int:
    config = lib.wasm_config_new()
    lib.wasmtime_config_max_wasm_stack_set(config, NATIVE_STACK)
    lib.wasmtime_config_memory_may_move_set(config, False)
    # On Windows, wasmtime makes no engine without it.
    lib.wasmtime_config_native_unwind_info_set(config, sys.platform == "win32")
    lib.wasmtime_config_wasm_branch_hinting_set(config, True)  # the guest marks its rare branches
    return int(lib.wasm_engine_new_with_config(config))


def _serialised(module: c_void_p) -> bytes:
    vector = Vector()
    check(lib.wasmtime_module_serialize(module, byref(vector)))
    return take_bytes(vector)


def _store_atomically(path: Path, data: bytes) -> None:
    import tempfile

    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        with open(Path(scratch, path.name), "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(file.name, path)


def _cached(path: Path) -> c_void_p:
    """Maps the file, so that processes share its pages."""
    if sys.platform == "win32":  # where a file that is mapped could not be replaced
        data = path.read_bytes()
        return create(lib.wasmtime_module_deserialize, _engine(), data, len(data))
    return create(lib.wasmtime_module_deserialize_file, _engine(), os.fsencode(path))


def _compiled(code: bytes) -> c_void_p:
    """Loads the module from the cache, or compiles it and caches it.

    wasmtime refuses a cached file from another version or processor, which is then replaced.
    """
    settings = Settings.from_environment()
    name = f"{hashlib.sha256(code).hexdigest()[:32]}.cwasm"
    with suppress(OSError, WasmtimeError):
        return _cached(settings.folder("guests") / name)
    module = create(lib.wasmtime_module_new, _engine(), code, len(code))
    with suppress(OSError, WasmtimeError):  # then each process compiles its own
        path = settings.folder("guests") / name
        _store_atomically(path, _serialised(module))
        module, unshared = _cached(path), module
        lib.wasmtime_module_delete(unshared)
    return module


@functools.cache
def _load(code: bytes | None) -> Program:
    return Program(_engine(), _compiled(code or own_code()), code)


def own_code() -> bytes:
    """Returns the WebAssembly of this installation's guest."""
    if not GUEST_FILE.exists():
        raise WallUnavailableError(
            "This installation has no isolate.wasm.", "In a checkout, run `pip install -e .`."
        )
    return GUEST_FILE.read_bytes()


@functools.cache
def _bundles() -> dict[str, Path]:
    return {path.name: path for path in GUEST_FILE.with_name("bundles").iterdir()}


def read_bundle(name: str) -> bytes:
    """Returns a file of third-party code or data, or nothing. The guest chose the name."""
    path = _bundles().get(name)
    return path.read_bytes() if path else b""


def was_released(code: bytes) -> bool:
    """Says whether a guest that a snapshot carries came from a release of Sandroom."""
    digests = GUEST_FILE.with_name("released.txt").read_text().splitlines()
    return hashlib.sha256(code).hexdigest() in digests


def load(code: bytes | None = None) -> Program:
    """Loads this installation's guest, or `code`, which the caller must trust."""
    with _loading:
        return _load(code)
