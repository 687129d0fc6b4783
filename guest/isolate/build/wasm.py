"""As much of WebAssembly's binary format as the build needs."""

from collections.abc import Iterator, Sequence

CUSTOM, TYPES, IMPORTS, FUNCTIONS, MEMORIES, EXPORTS = 0, 1, 2, 3, 5, 7
CODE, DATA, DATA_COUNT = 10, 11, 12
_ORDER = (1, 2, 3, 4, 5, 6, 7, 8, 9, DATA_COUNT, CUSTOM, CODE, DATA)
_MAGIC = b"\0asm\1\0\0\0"
LOOP, CALL, CALL_INDIRECT, _BRANCH_TABLE, GROW, _PREFIX = 0x03, 0x10, 0x11, 0x0E, 0x40, 0xFC
COPY, FILL = 0xFC0A, 0xFC0B
# How many variable-length numbers follow each opcode. An opcode that is not here stops the build.
_NUMBERS = {
    **dict.fromkeys([0, 1, 0x05, 0x0B, 0x0F, 0x1A, 0x1B, *range(0x45, 0xC5)], 0),
    **dict.fromkeys([2, 3, 4, 0x0C, 0x0D, 0x10, *range(0x20, 0x25), *range(0x3F, 0x43)], 1),
    **dict.fromkeys([CALL_INDIRECT, *range(0x28, 0x3F)], 2),
    **dict.fromkeys(range(0xFC00, 0xFC08), 0),
    0xFC08: 2,  # memory.init
    COPY: 2,
    FILL: 1,
}
_FLOAT_SIZES = {0x43: 4, 0x44: 8}


def unsigned(number: int) -> bytes:
    """Encodes a number as unsigned LEB128."""
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + unsigned(number >> 7)


def i32_const(number: int) -> bytes:
    """Encodes an i32.const instruction, for a number that is not negative."""
    digits = unsigned(number)
    return b"\x41" + (digits[:-1] + bytes([digits[-1] | 128, 0]) if digits[-1] & 64 else digits)


def sized(data: bytes) -> bytes:
    return unsigned(len(data)) + data


def vector(items: Sequence[bytes]) -> bytes:
    return unsigned(len(items)) + b"".join(items)


class Reader:
    def __init__(self, data: bytes, position: int = 0) -> None:
        self.data = data
        self.position = position

    @property
    def at_end(self) -> bool:
        return self.position == len(self.data)

    def take(self, size: int) -> bytes:
        self.position += size
        return self.data[self.position - size : self.position]

    def byte(self) -> int:
        self.position += 1
        return self.data[self.position - 1]

    def number(self) -> int:
        number = shift = 0
        while (byte := self.byte()) > 127:
            number, shift = number | (byte & 127) << shift, shift + 7
        return number | byte << shift

    def sized(self) -> bytes:
        return self.take(self.number())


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


def with_locals(
    body: bytes, parameters: int, kinds: bytes
) -> tuple[bytes, int, list[tuple[int, bytes]]]:
    """Parses a function's body, and adds a local of each of the `kinds`.

    Returns the new declarations, the index of the first added local, and each instruction's
    opcode and bytes.
    """
    reader = Reader(body)
    groups = [(reader.number(), reader.byte()) for _ in range(reader.number())]
    first = parameters + sum(count for count, _ in groups)
    groups += [(1, kind) for kind in kinds]
    declared = vector([unsigned(count) + bytes([kind]) for count, kind in groups])
    return declared, first, list(_instructions(reader))


class Module:
    """A parsed module, without its custom sections."""

    def __init__(self, data: bytes) -> None:
        reader, self.sections = Reader(data, len(_MAGIC)), {}
        while not reader.at_end:
            kind = reader.byte()
            self.sections[kind] = reader.sized()
        self.sections.pop(CUSTOM, None)
        reader = Reader(self.sections[CODE])
        self.bodies = [reader.sized() for _ in range(reader.number())]
        reader, self.exports = Reader(self.sections[EXPORTS]), {}
        for _ in range(reader.number()):
            name = reader.sized().decode()
            self.exports[name] = (reader.byte(), reader.number())

    def index(self, export: str) -> int:
        return self.exports[export][1]

    def parameter_counts(self) -> list[int]:
        """Returns the number of parameters of each function in `bodies`."""
        types, counts = Reader(self.sections[TYPES]), []
        for _ in range(types.number()):
            types.byte()
            counts.append(len(types.sized()))
            types.sized()
        functions = Reader(self.sections[FUNCTIONS])
        return [counts[functions.number()] for _ in range(functions.number())]

    def set_data(self, passive: bytes, active: Sequence[tuple[int, bytes]]) -> None:
        """The passive segment is number 0."""
        placed = [b"\0" + i32_const(address) + b"\x0b" + sized(data) for address, data in active]
        self.sections[DATA] = vector([b"\1" + sized(passive), *placed])
        self.sections[DATA_COUNT] = unsigned(1 + len(placed))

    def mark_unlikely(self, branches: dict[int, list[int]]) -> None:
        """Adds branch hints, given as offsets into each function's body. A host may ignore them."""
        functions = [
            unsigned(index) + vector([unsigned(offset) + sized(b"\0") for offset in offsets])
            for index, offsets in branches.items()
            if offsets
        ]
        self.sections[CUSTOM] = sized(b"metadata.code.branch_hint") + vector(functions)

    def encode(self) -> bytes:
        self.sections[CODE] = vector([sized(body) for body in self.bodies])
        self.sections[EXPORTS] = vector(
            [
                sized(name.encode()) + bytes([kind]) + unsigned(index)
                for name, (kind, index) in self.exports.items()
            ]
        )
        present = [kind for kind in _ORDER if kind in self.sections]
        return _MAGIC + b"".join(bytes([kind]) + sized(self.sections[kind]) for kind in present)
