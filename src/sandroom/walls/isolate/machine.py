"""One WebAssembly instance, its mailbox and its fuel.

This uses wasmtime's C functions, since its Python classes take twice as long to make an instance,
and pass a callback's exception through a variable that all threads share.
"""

import ctypes
import functools
import itertools
import operator
import threading
import time
from collections.abc import Callable, Iterator
from ctypes import byref
from typing import Any

import wasmtime
from wasmtime import _ffi

from sandroom.api.errors import TooManyRoomsError

ffi: Any = _ffi
PAGE = 65536
NATIVE_STACK = 1536 << 10
# Why the guest called the host, and what the host tells it to do. guest/isolate/shim.h has both.
_WANTS_FUEL, _READS, _WRITES, _OUT_OF_MEMORY = range(1, 5)
_CONTINUE, _UNWIND, _TRAP = range(3)
_GAS_SLICE = 2_000_000  # gas between two looks at the clock
# Free gas for a stopped guest to unwind its stack. If a built-in needs more, the guest traps and
# its variables are lost. The smaller amount is for a guest that ran out of gas.
_GRACE = 1_000_000
_LONG_GRACE = 20_000_000


class Crashed(Exception):
    """The instance trapped, or broke the protocol, and cannot be used again."""


class Meter:
    """The budget of one run. Another thread may set `stop`."""

    __slots__ = ("deadline", "gas", "on_host_call", "raised", "stop", "used")

    def __init__(self, gas: float, deadline: float) -> None:
        self.gas = gas
        self.deadline = deadline  # on time.monotonic
        self.used = 0
        self.stop: str | None = None
        self.raised: BaseException | None = None  # by the host, while the guest was running
        # It gets the size of the memory, and may set `stop`. False allows no more writes to it.
        self.on_host_call: Callable[[int], bool] | None = None

    def check(self) -> str | None:
        """Returns why the run must stop, if it must."""
        if not self.stop and self.used > self.gas:
            self.stop = "gas"
        elif not self.stop and time.monotonic() >= self.deadline:
            self.stop = "timeout"
        return self.stop


class _Mailbox(ctypes.Structure):
    """The struct in the guest's memory through which it and the host exchange every message."""

    _fields_ = (
        ("kind", ctypes.c_int32),
        ("fuel", ctypes.c_int32),
        ("stop", ctypes.c_int32),
        ("size", ctypes.c_uint32),
        ("data", ctypes.c_uint32),
        ("pages", ctypes.c_uint32),
        ("build", ctypes.c_ubyte * 32),
    )


# A signal handler can raise at the first instruction of a Python callback, before any `try`, and
# ctypes would then hand wasmtime garbage. So the callback is made of C functions alone, which
# resume this thread's generator inside its `try`.
_thread = threading.local()
_handlers = map(operator.attrgetter("handler"), itertools.repeat(_thread))
_host = ctypes.CFUNCTYPE(ctypes.c_size_t)(functools.partial(next, map(next, _handlers)))


def _message(error: Any) -> str:
    return str(wasmtime.WasmtimeError._from_ptr(error))


class Program:
    """A guest module, linked and ready to be instantiated."""

    def __init__(
        self, engine: wasmtime.Engine, module: wasmtime.Module, code: bytes | None
    ) -> None:
        self.engine = engine
        self.code = code  # None for this installation's own
        linker, signature = wasmtime.Linker(engine), wasmtime.FuncType([], [])
        callback = ctypes.cast(_host, ffi.wasmtime_func_unchecked_callback_t)
        ffi.wasmtime_linker_define_func_unchecked(
            linker.ptr(), b"sandroom", 8, b"host", 4, signature.ptr(), callback, None, _NO_FINALISER
        )
        self.linked = linker.instantiate_pre(module)
        store = wasmtime.Store(engine)
        exports: Any = self.linked.instantiate(store).exports(store)
        self.mailbox: int = exports["mailbox"](store)
        self.pages: int = exports["memory"].size(store)
        start = self.mailbox + _Mailbox.build.offset
        self.build = bytes(exports["memory"].read(store, start, start + 32))


class Machine:
    """One instance of a Program, with its own memory. Only one thread may use it at a time."""

    __slots__ = ("_base", "_context", "_enter", "_memory", "_store", "_usable", "program")

    def __init__(self, program: Program) -> None:
        self.program = program
        self._usable = True
        self._store = ffi.wasmtime_store_new(program.engine.ptr(), None, _NO_FINALISER)
        self._context = ffi.wasmtime_store_context(self._store)
        instance, trap = ffi.wasmtime_instance_t(), _TrapPointer()
        if error := ffi.wasmtime_instance_pre_instantiate(
            program.linked.ptr(), self._context, byref(instance), byref(trap)
        ):
            self.close()
            raise TooManyRoomsError(
                f"This process cannot hold another isolate: {_message(error)}",
                "Close some. Each takes 4 GiB of address space and a few of vm.max_map_count.",
            )
        item = ffi.wasmtime_extern_t()
        ffi.wasmtime_instance_export_get(self._context, byref(instance), b"enter", 5, byref(item))
        self._enter = ffi.wasmtime_func_t.from_buffer_copy(item.of)
        ffi.wasmtime_instance_export_get(self._context, byref(instance), b"memory", 6, byref(item))
        self._memory = ffi.wasmtime_memory_t.from_buffer_copy(item.of)
        data = ffi.wasmtime_memory_data(self._context, byref(self._memory))
        self._base = ctypes.addressof(data.contents)

    @property
    def usable(self) -> bool:
        return self._usable

    @property
    def size(self) -> int:
        return int(ffi.wasmtime_memory_data_size(self._context, byref(self._memory)))

    def _address(self, offset: int, size: int) -> int:
        if offset + size > self.size:
            raise Crashed("it pointed outside its memory")
        return self._base + offset

    def read(self, offset: int, size: int) -> bytes:
        return ctypes.string_at(self._address(offset, size), size)

    def write(self, offset: int, data: bytes) -> None:
        ctypes.memmove(self._address(offset, len(data)), data, len(data))

    def grow_to(self, size: int) -> None:
        pages, before = (size - self.size) // PAGE, ctypes.c_uint64()
        if error := ffi.wasmtime_memory_grow(
            self._context, byref(self._memory), pages, byref(before)
        ):
            raise TooManyRoomsError(f"The host has no memory for the isolate: {_message(error)}")

    def _handle_host_calls(
        self, unread: bytes, meter: Meter, pages: int, answer: Callable[[bytes], bytes]
    ) -> Iterator[int]:
        """A generator that is resumed each time the guest calls the host, and once at the end.

        `unread` is the message that the guest will read next. `pages` caps its memory.
        """
        mailbox = _Mailbox.from_address(self._base + self.program.mailbox)
        granted = int(min(_GAS_SLICE, meter.gas - meter.used))
        mailbox.fuel, mailbox.size, mailbox.pages = granted, len(unread), pages
        unwinding = False
        while True:
            try:
                yield 0
                while True:
                    kind, mailbox.kind = mailbox.kind, 0
                    if not unwinding:
                        meter.used += granted - mailbox.fuel
                        if meter.on_host_call and not meter.on_host_call(self.size):
                            kind = _OUT_OF_MEMORY  # to unwind, it would first finish its step
                    if kind == _OUT_OF_MEMORY:
                        meter.stop = meter.stop or "memory"
                    elif not unwinding and not meter.check() and kind == _READS:
                        self.write(mailbox.data, unread)
                    elif not meter.stop and kind == _WRITES:
                        unread = answer(self.read(mailbox.data, mailbox.size))
                        mailbox.size = len(unread)
                    if not (meter.stop or unwinding):
                        mailbox.fuel = granted = int(min(_GAS_SLICE, meter.gas - meter.used))
                        mailbox.stop = _CONTINUE
                    elif not unwinding and kind != _OUT_OF_MEMORY:
                        mailbox.fuel = _GRACE if meter.stop == "gas" else _LONG_GRACE
                        mailbox.stop = _UNWIND
                        unwinding = True
                    elif kind in (_READS, _WRITES):
                        mailbox.stop = _UNWIND
                    yield 0
            except GeneratorExit:
                return
            except BaseException as error:
                meter.raised = meter.raised or error
                meter.stop = meter.stop or "raised"
                if not (unwinding or isinstance(error, Crashed)):
                    mailbox.fuel, mailbox.stop, unwinding = _LONG_GRACE, _UNWIND, True

    def enter(
        self, message: bytes, meter: Meter, pages: int, answer: Callable[[bytes], bytes]
    ) -> None:
        """Runs the guest until it returns. `answer` gets each message that it writes."""
        outer = getattr(_thread, "handler", None)  # set if a host function runs this isolate
        trap = _TrapPointer()
        handler = self._handle_host_calls(message, meter, pages, answer)
        next(handler)
        try:
            self._usable = False
            _thread.handler = handler
            error = ffi.wasmtime_func_call_unchecked(
                self._context, byref(self._enter), None, 0, byref(trap)
            )
        finally:
            # Ctrl-C is raised as soon as the guest returns, which must not cost it its variables.
            _thread.handler, self._usable = outer, not trap
        if error or trap:
            self._usable = False
            cause = _message(error) if error else wasmtime.Trap._from_ptr(trap).message
            raise Crashed(cause.rpartition("wasm trap: ")[2].strip()[-200:])
        next(handler)  # counts the last of the gas

    def close(self) -> None:
        store, self._store = self._store, None
        self._usable = False
        if store:
            ffi.wasmtime_store_delete(store)

    __del__ = close


_TrapPointer = ctypes.POINTER(ffi.wasm_trap_t)
_NO_FINALISER = ctypes.cast(0, ctypes.CFUNCTYPE(None, ctypes.c_void_p))
