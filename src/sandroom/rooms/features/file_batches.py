"""Writes or reads many files of a Linux room with one process. See guest/roomd/batch.c."""

import errno
import posixpath
import stat
import struct
from collections.abc import Iterable, Iterator, Sequence

from sandroom.api.errors import file_error
from sandroom.api.operations.transfers import BatchEntry, FileContents, ReadFiles, WriteFiles
from sandroom.api.slices import list_in_slices
from sandroom.api.specs import check_text
from sandroom.protocol.frames import WORD
from sandroom.rooms.features import commands
from sandroom.rooms.features.file_streams import WritingProcess
from sandroom.rooms.linux_room import LinuxRoom
from sandroom.rooms.users import User

_HEAD = struct.Struct("<IiII")
_TYPES = {"file": stat.S_IFREG, "directory": stat.S_IFDIR, "symlink": stat.S_IFLNK}
_COMMIT = WORD.pack(0)


def encode_entry(entry: BatchEntry, path: str, data: bytes) -> bytes:
    """`path` is the entry's, made absolute."""
    check_text("The link's target", entry.target)
    name, target = (text.encode(errors="surrogateescape") for text in (path, entry.target))
    mode = -1 if entry.mode is None else entry.mode
    head = _HEAD.pack(_TYPES[entry.type], mode, len(name), len(target)) + name + target
    if entry.type != "file":
        return head
    return b"".join((head, WORD.pack(len(data)), data, _COMMIT)) if data else head + _COMMIT


class _BatchWriter(WritingProcess):
    def __init__(self, room: LinuxRoom, user: User, paths: Sequence[str]) -> None:
        payload = commands.helper_payload(user, "write-batch", "/", len(paths))
        super().__init__(room, paths[0], payload)
        self._paths = paths
        self._failed = b""  # the index of the entry that failed
        self._stream.on_output = self._on_output

    def _on_output(self, number: int, data: bytes) -> None:
        self._failed = (self._failed + data)[:8]

    async def write(self, data: bytes, commit: bool) -> None:
        self._is_committing = True  # since each entry is put in place as it arrives
        async with self._call():
            await self._stream.write(data)
            await self._stream.until()

    def _fail(self, exit_code: int) -> None:
        is_known = self._failed.isdigit() and int(self._failed) < len(self._paths)
        self._path = (
            self._paths[int(self._failed)] if is_known else posixpath.commonpath(self._paths)
        )
        super()._fail(exit_code)


async def write_files(room: LinuxRoom, op: WriteFiles) -> None:
    paths: list[str] = []

    def encode() -> Iterator[bytes]:
        for entry, data in op.contents():
            paths.append(room.path(entry.path))
            yield encode_entry(entry, paths[-1], data)

    async def start() -> _BatchWriter:
        return _BatchWriter(room, await commands.find_user(room, op.user), paths)

    encoded = b"".join(await list_in_slices(encode()))
    async with room.changing_files():
        await room.transfers.write_at_once(encoded, start)


def _whole_files(data: bytes, sizes: Iterable[int]) -> Iterator[memoryview | None]:
    position = 0
    for size in sizes:
        yield None if size < 0 else memoryview(data)[position : position + size]
        position += ~size if size < 0 else size


def parse_contents(reply: bytes, paths: Sequence[str]) -> FileContents:
    """Parses roomd's reply, which is hostile: the data, and then each file's size.

    The size is inverted if that file's data is of no use.
    """
    trailer = struct.Struct(f"<{len(paths)}i")
    end = len(reply) - trailer.size
    sizes = trailer.unpack_from(reply, end) if end >= 0 else ()
    if sum(~size if size < 0 else size for size in sizes) != end:
        raise file_error(errno.EPROTO, paths[0], "The room sent malformed files")
    return FileContents(
        sizes=[None if size < 0 else size for size in sizes],
        data=b"".join(filter(None, _whole_files(reply, sizes))),
    )


async def read_files(room: LinuxRoom, op: ReadFiles) -> FileContents:
    user, paths = await commands.find_user(room, op.user), [*map(room.path, op.paths)]
    asked = "".join(f"{path}\0" for path in paths).encode(errors="surrogateescape")
    most = op.limit + 5 * len(paths)  # a size for each, and a byte that shows that it is too long
    reply = await commands.call_helper(
        room, user, "read-batch", paths[0], len(paths), op.limit, stdin=asked, limit=most
    )
    return parse_contents(reply, paths)
