"""The stored form of an isolate, as docs/internals/isolates.md describes it. js/ reads it too."""

import functools
import hashlib
import io
import struct
import zlib
from typing import Annotated, NoReturn

import msgspec

from sandroom.api.errors import SnapshotError
from sandroom.api.limits import Quota
from sandroom.walls.isolate import guest
from sandroom.walls.isolate.files import Entry, is_well_formed
from sandroom.walls.isolate.libwasmtime import WasmtimeError
from sandroom.walls.isolate.machine import PAGE, Program
from sandroom.walls.isolate.state import BLOCK, Count, SavedCell, State

FORMAT = 2  # 1 is written unless a cell has stopped for approval
_MAGIC = b"sandroom-isolate"
_HEAD = struct.Struct("<16sI32s")  # magic, format, SHA-256 of the rest
_SIZES = struct.Struct("<32sII")  # the guest's build, its packed size, the index's size
_MAX_GUEST = 16 << 20
_MAX_INDEX = 64 << 20


class _Index(msgspec.Struct, omit_defaults=True):
    size: Annotated[int, msgspec.Meta(ge=0, le=2**31, multiple_of=PAGE)]
    blocks: list[Count]
    files: list[tuple[str, Count | None, int]]  # path, size, modified
    cell: SavedCell | None = None


@functools.cache
def _packed_guest(program: Program) -> bytes:
    return zlib.compress(program.code or guest.own_code())


def encode(state: State, with_guest: bool) -> bytes:
    """Serialises a state. `with_guest` adds the guest module, so that other versions can run it."""
    files = [(path, entry.size, entry.modified) for path, entry in state.files.items()]
    index = msgspec.json.encode(_Index(state.size, list(state.blocks), files, state.cell))
    parts: list[bytes | bytearray] = [index, *state.blocks.values()]
    parts += [entry.data for entry in state.files.values() if entry.data]
    packed = _packed_guest(state.program) if with_guest else b""
    rest = _SIZES.pack(state.program.build, len(packed), len(index)) + packed
    rest += zlib.compress(b"".join(parts), 1)
    return _HEAD.pack(_MAGIC, 2 if state.cell else 1, hashlib.sha256(rest).digest()) + rest


def _damaged() -> NoReturn:
    raise SnapshotError("The snapshot is damaged.", "Restore it from a copy.")


def _unpack(data: bytes, limit: int) -> bytes:
    unpacker = zlib.decompressobj()
    unpacked = unpacker.decompress(data, limit + 1)
    if len(unpacked) > limit:
        raise SnapshotError(
            "The snapshot holds more than the limits allow.", "Raise limits.memory or limits.disk."
        )
    if not unpacker.eof:
        _damaged()
    return unpacked


def _program_for(build: bytes, packed: bytes, trust_guest: bool) -> Program:
    """Finds the guest that made a snapshot: ours, or the one in `packed` if it can be trusted."""
    if build == guest.load().build:
        return guest.load()
    made_by = f"The snapshot was made by another guest build, {build.hex()[:12]}"
    if not packed:
        raise SnapshotError(
            f"{made_by}, and does not carry it.",
            "Restore it with the version that made it, and take a snapshot(with_guest=True).",
        )
    code = _unpack(packed, _MAX_GUEST)
    if not trust_guest and not guest.was_released(code):
        raise SnapshotError(
            f"{made_by}, which this version does not know.",
            "Upgrade Sandroom. If you made the snapshot yourself, pass trust_guest=True.",
        )
    return guest.load(code)


def decode(data: bytes, quota: Quota, trust_guest: bool) -> State:
    """Parses an untrusted snapshot, and unpacks no more of it than `quota` could hold."""
    if not data.startswith(_MAGIC):
        raise SnapshotError("This is not a snapshot of an isolate.", "Pass what snapshot() gave.")
    try:
        _, version, digest = _HEAD.unpack_from(data)
        if version > FORMAT:
            raise SnapshotError(f"The snapshot has format {version}.", "Upgrade Sandroom.")
        if hashlib.sha256(memoryview(data)[_HEAD.size :]).digest() != digest:
            _damaged()
        build, guest_size, index_size = _SIZES.unpack_from(data, _HEAD.size)
        start = _HEAD.size + _SIZES.size
        program = _program_for(build, data[start : start + guest_size], trust_guest)
        max_size = program.pages * PAGE + (quota.memory or 0) + (quota.disk or 2**40)
        if index_size > _MAX_INDEX:
            _damaged()
        unpacked = _unpack(data[start + guest_size :], max_size + index_size)
        body = io.BytesIO(unpacked)
        index = msgspec.json.decode(body.read(index_size), type=_Index)
    except (struct.error, zlib.error, msgspec.DecodeError, WasmtimeError, RecursionError):
        _damaged()
    contents = BLOCK * len(index.blocks) + sum(size or 0 for _, size, _ in index.files)
    if (
        version != (2 if index.cell else 1)
        or len(unpacked) != index_size + contents
        or index.size < program.pages * PAGE
        or any(number * BLOCK >= index.size for number in index.blocks)
        or not all(is_well_formed(path, modified) for path, _, modified in index.files)
    ):
        _damaged()
    blocks = {number: body.read(BLOCK) for number in index.blocks}
    files = {
        path: Entry(None if size is None else bytearray(body.read(size)), modified)
        for path, size, modified in index.files
    }
    return State(program, index.size, blocks, files, index.cell)
