"""An idle isolate as data: the blocks of memory that differ from a new one's, and its files."""

import functools
from collections.abc import Iterable
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct

from sandroom.walls.isolate.files import Entry
from sandroom.walls.isolate.machine import Machine, Program

BLOCK = 4096
_ZEROS = bytes(BLOCK)
_STRIDE = 256 * BLOCK
MAX_HELD = 256  # calls that wait for approval
Count = Annotated[int, Meta(ge=0, le=2**53)]


class SavedCall(Struct, frozen=True):
    """A call that waits for approval."""

    number: Count  # by which the guest knows its promise
    nonce: Annotated[bytes, Meta(min_length=16, max_length=16)]
    request: bytes  # the guest's message
    time: Annotated[float, Meta(ge=0, le=1e12)]


class SavedCell(Struct, frozen=True):
    """A cell that has stopped for approval."""

    calls: Annotated[list[SavedCall], Meta(min_length=1, max_length=MAX_HELD)]
    last_number: Count
    gas: Count


class State(NamedTuple):
    """All that a snapshot or a fork needs. `size` is that of the memory, in bytes."""

    program: Program
    size: int
    blocks: dict[int, bytes]  # by number
    files: dict[str, Entry]
    cell: SavedCell | None = None


@functools.cache
def _pristine(program: Program) -> dict[int, bytes]:
    return _differences(Machine(program), {})


def pristine_blocks(program: Program, numbers: Iterable[int]) -> list[bytes]:
    """Returns the blocks with these numbers, as a new isolate has them."""
    pristine = _pristine(program)
    return [pristine.get(number, _ZEROS) for number in numbers]


def _differences(machine: Machine, base: dict[int, bytes]) -> dict[int, bytes]:
    blocks, size = {}, machine.size
    for start in range(0, size, _STRIDE):
        data = machine.read(start, min(_STRIDE, size - start))
        for offset in range(0, len(data), BLOCK):
            number = (start + offset) // BLOCK
            if not data.startswith(base.get(number, _ZEROS), offset):
                blocks[number] = data[offset : offset + BLOCK]
    return blocks


def capture_state(machine: Machine, files: dict[str, Entry]) -> State:
    blocks = _differences(machine, _pristine(machine.program))
    return State(machine.program, machine.size, blocks, files)


def apply_to(machine: Machine, state: State) -> None:
    machine.grow_to(state.size)
    for number, data in state.blocks.items():
        machine.write(number * BLOCK, data)
