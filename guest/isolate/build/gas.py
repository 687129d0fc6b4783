"""Injects gas counting, so that every host counts alike and no built-in can outrun it.

One unit is charged for each turn of a loop, for entering a function that calls another, and for
each 16 bytes that are copied or filled. All other work is bounded by the size of the code.
"""

from typing import NamedTuple

from .wasm import CALL, CALL_INDIRECT, COPY, FILL, GROW, LOOP, Module, unsigned, with_locals


class _Metered(NamedTuple):
    body: bytes
    branches: list[int]  # the offsets of the branches to `refuel`
    grows: int  # how many instructions grow the memory


def _meter(body: bytes, parameters: int, fuel: bytes, refuel: bytes) -> _Metered:
    declared, first, instructions = with_locals(body, parameters, b"\x7f")
    code, scratch, branches = bytearray(declared), unsigned(first), []

    def charge(cost: bytes = b"\x41\x01") -> None:
        # fuel -= cost; if (fuel < 0) refuel(). By default the cost is `i32.const 1`.
        code.extend(b"\x23" + fuel + cost + b"\x6b\x22" + scratch + b"\x24" + fuel)
        code.extend(b"\x20" + scratch + b"\x41\x00\x48")
        branches.append(len(code))
        code.extend(b"\x04\x40\x10" + refuel + b"\x0b")

    if any(opcode in (CALL, CALL_INDIRECT) for opcode, _ in instructions):
        charge()
    for opcode, data in instructions:
        if opcode in (COPY, FILL):
            code.extend(b"\x22" + scratch)  # the length is on the stack, and costs length >> 4
            charge(b"\x20" + scratch + b"\x41\x04\x76")
        code.extend(data)
        if opcode == LOOP:
            charge()
    return _Metered(bytes(code), branches, sum(opcode == GROW for opcode, _ in instructions))


def inject(module: Module) -> None:
    fuel, refuel = (unsigned(module.index(name)) for name in ("fuel", "refuel"))
    # These run while there is no fuel, and have no loops. A body's number is its function's
    # index less one, for the single import.
    unmetered = {module.index(name) - 1 for name in ("enter", "refuel", "call_host")}
    unmetered.add(module.index("copy_prelude") - 1)  # only our own code reaches it
    grows, branches = 0, {}
    for number, parameters in enumerate(module.parameter_counts()):
        if number not in unmetered:
            metered = _meter(module.bodies[number], parameters, fuel, refuel)
            module.bodies[number], branches[number + 1] = metered.body, metered.branches
            grows += metered.grows
    if grows != 1:
        raise RuntimeError("Only meter.c may grow the memory.")
    module.mark_unlikely(branches)  # or each loop would spill registers for a rare call
