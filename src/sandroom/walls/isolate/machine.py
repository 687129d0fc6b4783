"""One WebAssembly instance, its mailbox and its fuel."""

import ctypes
import functools
import itertools
import operator
import threading
import time
from collections.abc import Callable, Iterator
from ctypes import byref, c_void_p

from sandroom.api.errors import TooManyRoomsError
from sandroom.walls.isolate.libwasmtime import (
    FUNCTION,
    MEMORY,
    Handle,
    Tagged,
    Vector,
    WasmtimeError,
    check,
    create,
    lib,
)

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
_CHUNK = 16384  # bytes that a reset compares at once; pages would take it twice as long
_AddressSpace = ctypes.c_ubyte * 2**32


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


def _link(engine: int, module: c_void_p) -> c_void_p:
    linker = lib.wasmtime_linker_new(engine)
    signature = lib.wasm_functype_new(byref(Vector()), byref(Vector()))
    try:
        check(
            lib.wasmtime_linker_define_func_unchecked(
                linker, b"sandroom", 8, b"host", 4, signature, _host, None, None
            )
        )
        return create(lib.wasmtime_linker_instantiate_pre, linker, module)
    finally:
        lib.wasm_functype_delete(signature)
        lib.wasmtime_linker_delete(linker)


class Program:
    """A guest module, linked and ready to be instantiated. It is never freed."""

    def __init__(self, engine: int, module: c_void_p, code: bytes | None) -> None:
        self.engine = engine
        self.code = code  # None for this installation's own
        self.linked = _link(engine, module)
        machine, zeros = Machine(self), bytes(_CHUNK)
        self.mailbox = machine.mailbox_address()
        self.pages = machine.size // PAGE
        self.build = machine.read(self.mailbox + _Mailbox.build.offset, 32)
        self.initial_memory: list[tuple[slice, bytes]] = []
        for start in range(0, machine.size, _CHUNK):
            data = machine.read(start, _CHUNK)
            place = slice(start, start + _CHUNK)
            self.initial_memory.append((place, zeros if data == zeros else data))


class Machine:
    """One instance of a Program, with its own memory. Only one thread may use it at a time."""

    __slots__ = (
        "_base",
        "_context",
        "_enter",
        "_instance",
        "_memory",
        "_store",
        "_usable",
        "program",
    )

    def __init__(self, program: Program) -> None:
        self.program = program
        self._usable = True
        self._store = lib.wasmtime_store_new(program.engine, None, None)
        self._context = lib.wasmtime_store_context(self._store)
        self._instance, trap = Handle(), c_void_p()
        error = lib.wasmtime_instance_pre_instantiate(
            program.linked, self._context, self._instance, byref(trap)
        )
        try:
            check(error, trap)
        except WasmtimeError as cause:
            self.close()
            raise TooManyRoomsError(
                f"This process cannot hold another isolate: {cause}",
                "Close some. Each takes 4 GiB of address space and a few of vm.max_map_count.",
            ) from None
        self._enter = self._export(b"enter", FUNCTION)
        self._memory = self._export(b"memory", MEMORY)
        self._base: int = lib.wasmtime_memory_data(self._context, self._memory)

    def _export(self, name: bytes, kind: int) -> object:
        item = Tagged()
        is_found = lib.wasmtime_instance_export_get(
            self._context, self._instance, name, len(name), byref(item)
        )
        if not is_found or item.kind != kind:
            raise WasmtimeError(f"The guest does not export {name.decode()}.")
        return Handle.from_buffer_copy(item.of)

    def mailbox_address(self) -> int:
        function, result, trap = self._export(b"mailbox", FUNCTION), Tagged(), c_void_p()
        error = lib.wasmtime_func_call(
            self._context, function, None, 0, byref(result), 1, byref(trap)
        )
        check(error, trap)
        return ctypes.c_uint32.from_buffer(result.of).value

    @property
    def usable(self) -> bool:
        return self._usable

    @property
    def size(self) -> int:
        return int(lib.wasmtime_memory_data_size(self._context, self._memory))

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
        try:
            check(lib.wasmtime_memory_grow(self._context, self._memory, pages, byref(before)))
        except WasmtimeError as cause:
            raise TooManyRoomsError(f"The host has no memory for the isolate: {cause}") from None

    def reset(self) -> bool:
        """Makes every byte of the memory a new machine's, or returns False if that is not enough.

        A memory cannot shrink, and a trap leaves the guest's stack pointer where it was. The other
        globals, which hold the fuel and the memory cap, are set each time the guest is entered.
        """
        if not self._usable or self.size != self.program.pages * PAGE:
            return False
        memory = memoryview(_AddressSpace.from_address(self._base)).cast("B")
        for place, initial in self.program.initial_memory:
            # Pages that are not written stay shared. `startswith` compares far faster than `==`.
            if not initial.startswith(memory[place]):
                memory[place] = initial
        return True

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
        trap = c_void_p()
        handler = self._handle_host_calls(message, meter, pages, answer)
        next(handler)
        try:
            self._usable = False
            _thread.handler = handler
            error = lib.wasmtime_func_call_unchecked(
                self._context, self._enter, None, 0, byref(trap)
            )
        finally:
            # Ctrl-C is raised as soon as the guest returns, which must not cost it its variables.
            _thread.handler, self._usable = outer, not trap
        try:
            check(error, trap)
        except WasmtimeError as cause:
            self._usable = False
            raise Crashed(str(cause).rpartition("wasm trap: ")[2].strip()[-200:]) from None
        next(handler)  # counts the last of the gas

    def close(self) -> None:
        store, self._store = self._store, None
        self._usable = False
        if store:
            lib.wasmtime_store_delete(store)

    __del__ = close
