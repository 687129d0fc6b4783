"""The guest module, compiled once for this machine and kept in SANDROOM_HOME."""

import functools
import hashlib
import os
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import wasmtime

from sandroom.api.errors import WallUnavailableError
from sandroom.api.settings import Settings
from sandroom.walls.isolate.forks import fork_safe_lock
from sandroom.walls.isolate.machine import NATIVE_STACK, Program, ffi

GUEST_FILE = Path(__file__).parents[2] / "_guest/isolate.wasm"
_loading = fork_safe_lock()


@functools.cache
def _engine() -> wasmtime.Engine:
    config = wasmtime.Config()
    config.max_wasm_stack = NATIVE_STACK
    config.memory_may_move = False
    config.native_unwind_info = sys.platform == "win32"  # where wasmtime makes no engine without
    # The guest marks its rare branches.
    ffi.wasmtime_config_wasm_branch_hinting_set(config.ptr(), True)
    return wasmtime.Engine(config)


def _store_atomically(path: Path, data: bytes | bytearray) -> None:
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        with open(Path(scratch, path.name), "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(file.name, path)


def _cached(path: Path) -> wasmtime.Module:
    if sys.platform == "win32":  # where a file that is mapped could not be replaced
        return wasmtime.Module.deserialize(_engine(), path.read_bytes())
    return wasmtime.Module.deserialize_file(_engine(), str(path))  # processes share its pages


def _compiled(code: bytes) -> wasmtime.Module:
    """Loads the module from the cache, or compiles it and caches it.

    wasmtime refuses a cached file from another version or processor, which is then replaced.
    """
    settings = Settings.from_environment()
    name = f"{hashlib.sha256(code).hexdigest()[:32]}.cwasm"
    with suppress(OSError, wasmtime.WasmtimeError):
        return _cached(settings.folder("guests") / name)
    module = wasmtime.Module(_engine(), code)
    with suppress(OSError, wasmtime.WasmtimeError):  # then each process compiles its own
        path = settings.folder("guests") / name
        _store_atomically(path, module.serialize())
        return _cached(path)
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
