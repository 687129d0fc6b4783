"""Strips TypeScript's types with sucrase, in a guest of its own that runs no cells.

That guest's whole memory is overwritten before each use, so one source leaves nothing for the next.
"""

import functools
import math
from collections import deque
from typing import Any

from sandroom.walls.isolate import guest, values
from sandroom.walls.isolate.machine import PAGE, Crashed, Machine, Meter
from sandroom.walls.isolate.stacks import with_enough_stack

_LEAST_MEMORY = 32 << 20
# The parser backtracks, so a short source could keep it busy for ever. Usual code takes about 400
# for each byte. js/src/isolate/typescript.js has the same numbers.
_GAS = 50_000_000
_GAS_PER_BYTE = 3000
_TOO_COMPLEX = "This TypeScript is too large or too deeply nested to compile"
_idle: deque[Machine] = deque(maxlen=2)  # its operations are atomic, so os.fork inherits no lock


class _ChildMeter(Meter):
    """Has gas of its own, and stops when `parent` does."""

    __slots__ = ("_parent",)

    def __init__(self, gas: float, parent: Meter) -> None:
        super().__init__(gas, math.inf)
        self._parent = parent

    def check(self) -> str | None:
        self.stop = self.stop or self._parent.check()
        return super().check()


def _ask(machine: Machine, message: bytes, meter: Meter, memory: int) -> Any:
    """Returns the guest's result, or None if it was stopped."""
    results = []

    def answer(data: bytes) -> bytes:
        match values.loads(data):
            case ["bundle", str(name)]:
                return guest.read_bundle(name)
            case ["done", result]:
                results.append(result)
                return b"null"
        raise Crashed("it sent a malformed message")

    def abort(error: BaseException) -> None:
        meter.raised, meter.stop = error, "raised"

    pages = (machine.size + memory) // PAGE
    try:
        with_enough_stack(lambda _: machine.enter(message, meter, pages, answer), abort)
    except Crashed:
        return None
    finally:
        if meter.raised and not isinstance(meter.raised, Crashed):
            raise meter.raised
    return results[0] if results and not meter.stop else None


@functools.cache
def _warm_memory() -> bytes:
    """Returns the memory of a guest that has loaded sucrase."""
    machine = Machine(guest.load())
    _ask(machine, b'["strip","",false]', Meter(math.inf, math.inf), _LEAST_MEMORY)
    return machine.read(0, machine.size)


def _warm_machine() -> Machine:
    memory = _warm_memory()
    try:
        machine = _idle.pop()
    except IndexError:
        machine = Machine(guest.load())
        machine.grow_to(len(memory))
    machine.write(0, memory)
    return machine


def strip_types(code: str, meter: Meter, memory: int, *, module: bool = False) -> str:
    """Returns JavaScript with the same lines. For a source that does not compile, it throws.

    The work stops with `meter`, but is not charged to it, and may take `memory` bytes.
    """
    machine = _warm_machine()
    size, message = machine.size, values.dumps(["strip", code, module])
    own_meter = _ChildMeter(_GAS + _GAS_PER_BYTE * len(message), meter)
    match _ask(machine, message, own_meter, max(memory, _LEAST_MEMORY)):
        case {"code": str(stripped)}:
            if machine.size == size:
                _idle.append(machine)
            return stripped
    return f'throw new RangeError("{_TOO_COMPLEX}");\n// This TypeScript does not compile.'
