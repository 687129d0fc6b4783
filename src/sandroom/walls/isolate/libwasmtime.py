"""The few functions of wasmtime's C API that isolates use, from the library in its Python package.

That package is not imported: it declares some 700 functions, which takes 3.6 MiB. Its classes also
take twice as long to make an instance, and pass a callback's exception through a variable that all
threads share. A test compares these declarations with the package's own.
"""

import ctypes
import importlib.util
from ctypes import byref, c_bool, c_char_p, c_size_t, c_uint64, c_void_p
from pathlib import Path
from typing import Any

from sandroom.api.errors import WallUnavailableError

# Each function's result and arguments. A pointer is a c_void_p, whatever it points to.
_P = c_void_p
SIGNATURES: dict[str, tuple[Any, ...]] = {
    "wasm_byte_vec_delete": (None, _P),
    "wasm_config_new": (_P,),
    "wasm_engine_new_with_config": (_P, _P),
    "wasm_functype_delete": (None, _P),
    "wasm_functype_new": (_P, _P, _P),
    "wasm_trap_delete": (None, _P),
    "wasm_trap_message": (None, _P, _P),
    "wasmtime_config_max_wasm_stack_set": (None, _P, c_size_t),
    "wasmtime_config_memory_may_move_set": (None, _P, c_bool),
    "wasmtime_config_native_unwind_info_set": (None, _P, c_bool),
    "wasmtime_config_wasm_branch_hinting_set": (None, _P, c_bool),
    "wasmtime_error_delete": (None, _P),
    "wasmtime_error_message": (None, _P, _P),
    "wasmtime_func_call": (_P, _P, _P, _P, c_size_t, _P, c_size_t, _P),
    "wasmtime_func_call_unchecked": (_P, _P, _P, _P, c_size_t, _P),
    "wasmtime_instance_export_get": (c_bool, _P, _P, c_char_p, c_size_t, _P),
    "wasmtime_instance_pre_instantiate": (_P, _P, _P, _P, _P),
    "wasmtime_linker_define_func_unchecked": (
        *(_P, _P, c_char_p, c_size_t, c_char_p, c_size_t),
        *(_P, _P, _P, _P),
    ),
    "wasmtime_linker_delete": (None, _P),
    "wasmtime_linker_instantiate_pre": (_P, _P, _P, _P),
    "wasmtime_linker_new": (_P, _P),
    "wasmtime_memory_data": (_P, _P, _P),
    "wasmtime_memory_data_size": (c_size_t, _P, _P),
    "wasmtime_memory_grow": (_P, _P, _P, c_uint64, _P),
    "wasmtime_module_delete": (None, _P),
    "wasmtime_module_deserialize": (_P, _P, c_char_p, c_size_t, _P),
    "wasmtime_module_deserialize_file": (_P, _P, c_char_p, _P),
    "wasmtime_module_new": (_P, _P, c_char_p, c_size_t, _P),
    "wasmtime_module_serialize": (_P, _P, _P),
    "wasmtime_store_context": (_P, _P),
    "wasmtime_store_delete": (None, _P),
    "wasmtime_store_new": (_P, _P, _P, _P),
}
FUNCTION, MEMORY = 0, 3  # kinds of export


class WasmtimeError(Exception):
    """wasmtime returned an error, or the guest trapped."""


class Vector(ctypes.Structure):
    """Any wasm_*_vec_t. A new one is empty."""

    _fields_ = (("size", c_size_t), ("data", c_void_p))


Handle = c_uint64 * 3  # holds an instance, a function, a memory or a value


class Tagged(ctypes.Structure):
    """A wasmtime_extern_t or a wasmtime_val_t."""

    _fields_ = (("kind", ctypes.c_uint8), ("of", Handle))


def _open_library() -> "ctypes.CDLL":
    package = importlib.util.find_spec("wasmtime")
    # A wheel has one library, such as linux-x86_64/_libwasmtime.so or win32-x86_64/_wasmtime.dll.
    found = package and package.origin and list(Path(package.origin).parent.glob("*/_*wasmtime.*"))
    if not found:
        raise WallUnavailableError("wasmtime's library is missing.", "Reinstall wasmtime.")
    library = ctypes.cdll.LoadLibrary(str(found[0]))
    for name, (result, *arguments) in SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


lib = _open_library()


def take_bytes(vector: Vector) -> bytes:
    """Returns the contents of a vector that wasmtime filled, and frees it."""
    data = ctypes.string_at(vector.data, vector.size)
    lib.wasm_byte_vec_delete(byref(vector))
    return data


def check(error: int | None, trap: c_void_p | None = None) -> None:
    """Raises if a function returned an error or a trap, which it frees."""
    if not (error or trap):
        return
    message = Vector()
    if error:
        lib.wasmtime_error_message(error, byref(message))
        lib.wasmtime_error_delete(error)
    else:
        lib.wasm_trap_message(trap, byref(message))
        lib.wasm_trap_delete(trap)
    raise WasmtimeError(take_bytes(message).rstrip(b"\0").decode(errors="replace"))


def create(function: Any, *arguments: object) -> c_void_p:
    """Calls a function that stores a new object in its last argument, and returns that object."""
    made = c_void_p()
    check(function(*arguments, byref(made)))
    return made
