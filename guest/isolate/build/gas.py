"""Injects gas counting, so that every host counts alike and no built-in can outrun it.

One unit is charged for each turn of a loop, for entering a function that calls another, and for
each 16 bytes that are copied or filled. All other work is bounded by the size of the code.
"""

from collections.abc import Iterator
from typing import NamedTuple

from .wasm import Module, Reader, unsigned, vector

_LOOP, _CALL, _CALL_INDIRECT, _BRANCH_TABLE, _GROW, _PREFIX = 0x03, 0x10, 0x11, 0x0E, 0x40, 0xFC
_COPY, _FILL = 0xFC0A, 0xFC0B
# How many variable-length numbers follow each opcode. An opcode that is not here stops the build.
_NUMBERS = {
    **dict.fromkeys([0, 1, 0x05, 0x0B, 0x0F, 0x1A, 0x1B, *range(0x45, 0xC5)], 0),
    **dict.fromkeys([2, 3, 4, 0x0C, 0x0D, 0x10, *range(0x20, 0x25), *range(0x3F, 0x43)], 1),
    **dict.fromkeys([_CALL_INDIRECT, *range(0x28, 0x3F)], 2),
    **dict.fromkeys(range(0xFC00, 0xFC08), 0),
    _COPY: 2,
    _FILL: 1,
}
_FLOAT_SIZES = {0x43: 4, 0x44: 8}


class _Metered(NamedTuple):
    body: bytes
    branches: list[int]  # to refuel
    grows: int  # the memory


def _instructions(reader: Reader) -> Iterator[tuple[int, bytes]]:
    while not reader.at_end:
        start, opcode = reader.position, reader.byte()
        if opcode == _PREFIX:
            opcode = _PREFIX << 8 | reader.number()
        if opcode in _FLOAT_SIZES:
            reader.take(_FLOAT_SIZES[opcode])
        else:
            for _ in range(reader.number() + 1 if opcode == _BRANCH_TABLE else _NUMBERS[opcode]):
                reader.number()
        yield opcode, reader.data[start : reader.position]


def _meter(body: bytes, parameters: int, fuel: bytes, refuel: bytes) -> _Metered:
    reader = Reader(body)
    groups = [(reader.number(), reader.take(1)) for _ in range(reader.number())]
    scratch = unsigned(parameters + sum(count for count, _ in groups))
    groups.append((1, b"\x7f"))
    instructions = list(_instructions(reader))
    code = bytearray(vector([unsigned(count) + kind for count, kind in groups]))
    branches = []

    def charge(cost: bytes = b"\x41\x01") -> None:
        code.extend(b"\x23" + fuel + cost + b"\x6b\x22" + scratch + b"\x24" + fuel)
        code.extend(b"\x20" + scratch + b"\x41\x00\x48")
        branches.append(len(code))
        code.extend(b"\x04\x40\x10" + refuel + b"\x0b")

    if any(opcode in (_CALL, _CALL_INDIRECT) for opcode, _ in instructions):
        charge()
    for opcode, data in instructions:
        if opcode in (_COPY, _FILL):
            code.extend(b"\x22" + scratch)
            charge(b"\x20" + scratch + b"\x41\x04\x76")
        code.extend(data)
        if opcode == _LOOP:
            charge()
    return _Metered(bytes(code), branches, sum(opcode == _GROW for opcode, _ in instructions))


def inject(module: Module) -> None:
    fuel, refuel = (unsigned(module.index(name)) for name in ("fuel", "refuel"))
    # These run while there is no fuel, and have no loops. Bodies are numbered after the one import.
    free = {module.index(name) - 1 for name in ("enter", "refuel", "call_host")}
    free.add(module.index("copy_prelude") - 1)  # the build replaces its body
    grows, branches = 0, {}
    for number, parameters in enumerate(module.parameter_counts()):
        if number not in free:
            metered = _meter(module.bodies[number], parameters, fuel, refuel)
            module.bodies[number], branches[number + 1] = metered.body, metered.branches
            grows += metered.grows
    if grows != 1:
        raise RuntimeError("Only meter.c may grow the memory.")
    module.mark_unlikely(branches)  # or each loop would spill registers for a rare call
