"""Plans where the blocks of a new isolate's heap go.

An isolate costs the pages that it writes, and a cell changes a reference count in a few hundred
blocks. So the build initialises twice: once to see which those are, and once to put them together.
"""

import struct
from collections.abc import Iterator

from . import wasm

# What most cells do. Blocks that the first one writes go nearest to the new ones.
TRAINING_CELLS = (
    "1",
    "const twice = (n) => 2 * n; function f(a) { return { a, b: [twice(a)] } } f(1).b[0]",
    "let names = ['a'].map((name) => `${name}!`); ({ names, ok: names.length > 0 })",
    "console.log('text', await 1)",
)
_DEAD, _FLAGS = 4, 7  # of a block's header, in heap.c
_STORES = {0x36: 1, 0x37: 2, 0x3A: 1, 0x3B: 1}  # which scratch local takes the value
_MIRROR = b"\x3a\x40\x01"  # i32.store8 in the second memory
_MIRROR_PAGES = 256


def _mirror_stores(body: bytes, parameters: int) -> bytes:
    declared, first, instructions = wasm.with_locals(body, parameters, b"\x7f\x7f\x7e")
    code, address = [declared], wasm.unsigned(first)
    for opcode, data in instructions:
        if opcode in _STORES:
            value, offset = wasm.unsigned(first + _STORES[opcode]), data[2:]  # after the alignment
            code += [b"\x21", value, b"\x22", address, b"\x41\x01", _MIRROR, offset]
            code += [b"\x20", address, b"\x20", value]
        code.append(data)
    return b"".join(code)


def mirror_stores(module: wasm.Module) -> None:
    """Each store of an integer also marks its address in a second memory, `written`."""
    module.bodies = list(map(_mirror_stores, module.bodies, module.parameter_counts()))
    own, mirror = module.sections[wasm.MEMORIES][1:], b"\0" + wasm.unsigned(_MIRROR_PAGES)
    module.sections[wasm.MEMORIES] = wasm.vector([own, mirror])
    module.exports["written"] = (2, 1)


def _blocks(memory: bytes, address: int) -> Iterator[tuple[int, int, bool]]:
    """Yields each block's address, size and whether it is alive, in the order of allocation."""
    while header := int.from_bytes(memory[address : address + 4], "little"):
        yield address, header & ~_FLAGS, not header & _DEAD
        address += header & ~_FLAGS


def plan(memory: bytes, start: int, written: list[bytes]) -> bytes:
    """Returns the plan that heap.c reads: the heap's end, then each block's new address.

    The address is 0 for a block that is freed during initialisation. `written` has a map of
    the written addresses for each training cell.
    """

    def written_by(block: tuple[int, int, bool]) -> tuple[bool, ...]:
        address, size, _ = block
        return tuple(marks.find(1, address, address + size) >= 0 for marks in written)

    blocks, places = list(_blocks(memory, start)), {}
    for address, size, _ in sorted((block for block in blocks if block[2]), key=written_by):
        places[address], start = start, start + size
    addresses = [start, *(places.get(address, 0) for address, _, _ in blocks)]
    return struct.pack(f"<{len(addresses)}I", *addresses)


def checked_end(memory: bytes, start: int, planned: bytes) -> int:
    """Returns the heap's end, once it is sure that the second run followed the plan.

    Had that run made other blocks than the first, they could overlap.
    """
    end, *addresses = struct.unpack(f"<{len(planned) // 4}I", planned)
    edges = [start, *(address + size for address, size, alive in _blocks(memory, start) if alive)]
    if edges != [*sorted(filter(None, addresses)), end]:
        raise RuntimeError("The heap does not follow its plan.")
    return end
