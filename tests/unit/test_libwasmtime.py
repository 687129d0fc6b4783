"""Our declarations of wasmtime's C API agree with those that its package generates."""

import ctypes

from wasmtime import _ffi

from sandroom.walls.isolate.libwasmtime import FUNCTION, MEMORY, SIGNATURES, Handle, Tagged, Vector


def without_target(kind):
    """Makes all pointers alike."""
    pointers = (ctypes._Pointer, ctypes._CFuncPtr, ctypes.c_char_p)
    return ctypes.c_void_p if kind and issubclass(kind, pointers) else kind


def test_functions_have_the_same_signatures():
    for name, ours in SIGNATURES.items():
        function = getattr(_ffi.dll, name)
        theirs = function.restype, *function.argtypes
        assert [*map(without_target, ours)] == [*map(without_target, theirs)], name


def test_structs_have_the_same_layout():
    for theirs in (_ffi.wasmtime_instance_t, _ffi.wasmtime_func_t, _ffi.wasmtime_memory_t):
        assert ctypes.sizeof(theirs) <= ctypes.sizeof(Handle)
    for theirs in (_ffi.wasmtime_extern_t, _ffi.wasmtime_val_t):
        assert ctypes.sizeof(theirs) <= ctypes.sizeof(Tagged)
        assert (theirs.kind.size, theirs.of.offset) == (Tagged.kind.size, Tagged.of.offset)
    for theirs in (_ffi.wasm_byte_vec_t, _ffi.wasm_valtype_vec_t):
        assert ctypes.sizeof(theirs) == ctypes.sizeof(Vector)
        assert theirs.data.offset == Vector.data.offset
    assert (_ffi.WASMTIME_EXTERN_FUNC.value, _ffi.WASMTIME_EXTERN_MEMORY.value) == (
        FUNCTION,
        MEMORY,
    )
