"""Reads all that a room wrote in a copy-on-write mount, which is the overlay's upper folder."""

import errno
import os
import stat

from msgspec.structs import replace

from sandroom.api.errors import FileError, SandroomError
from sandroom.api.operations import rooms as ops
from sandroom.api.results import FileInfo
from sandroom.api.specs import Mount
from sandroom.rooms.features import commands, files
from sandroom.rooms.features.changes.entries import ContentFile, Entry, Metadata, blob_digest
from sandroom.rooms.features.watchdog import Watchdog
from sandroom.rooms.linux_room import LinuxRoom
from sandroom.walls.driver import changes_folder

_MAX_HEADER = 3 * 4096
_ENTRY_COST = 256  # counted against the budget, so that empty files are bounded too


class TooLarge(Exception):
    """The changes exceed the budget of bytes."""


class DumpParser:
    """Takes the stream of guest/roomd/archive.h in pieces of any size. It is hostile.

    Names are "." and "./path". An entry is added once its contents are whole.
    """

    def __init__(self, contents: ContentFile, budget: int) -> None:
        self.entries: dict[str, Entry] = {}
        self.metadata: dict[str, Metadata] = {}  # with "" for the top folder
        self.budget = budget
        self._contents = contents
        self.restart()

    def restart(self) -> None:
        self.latest = ""
        self._header = b""
        self._file: Entry | None = None
        self._left = 0
        self._digest = blob_digest(0)

    @property
    def is_between_entries(self) -> bool:
        return not (self._header or self._file)

    def charge(self, size: int) -> None:
        if size + _ENTRY_COST > self.budget:
            raise TooLarge
        self.budget -= size + _ENTRY_COST

    def feed(self, data: bytes) -> None:
        """Raises ValueError if the stream is malformed."""
        data, self._header, at = self._header + data, b"", 0
        while at < len(data):
            if self._file:
                piece = data[at : at + self._left]
                at += len(piece)
                self._take_contents(piece)
                continue
            *fields, rest = data[at : at + _MAX_HEADER].split(b"\0", 3)
            if len(fields) < 3:
                if len(data) - at >= _MAX_HEADER:
                    raise ValueError("a header is too long")
                self._header = data[at:]
                return
            at = min(at + _MAX_HEADER, len(data)) - len(rest)
            self._take_header(*fields)

    def _take_contents(self, piece: bytes) -> None:
        assert self._file
        if self.latest not in self.entries:
            self._contents.append(piece)
            self._digest.update(piece)
        self._left -= len(piece)
        if not self._left:
            self.entries.setdefault(self.latest, replace(self._file, id=self._digest.hexdigest()))
            self._file = None

    def _take_header(self, numbers: bytes, name: bytes, target: bytes) -> None:
        mode, size, seconds, uid, gid, nanoseconds = map(int, [*numbers.split(), b"0"][:6])
        if not 0 <= mode <= 0o177777 or size < 0 or (size and (target or not stat.S_ISREG(mode))):
            raise ValueError("bad numbers")
        metadata = Metadata(mode, seconds, uid, gid, nanoseconds, target)
        if name == b".":
            self.metadata[""] = metadata
            return self.charge(0)
        path = os.fsdecode(name).removeprefix("./")
        folder = path.rpartition("/")[0]
        parent = self.entries.get(folder) if folder else Entry("directory")
        if not (files.is_plain_name(path) and parent and parent.type == "directory"):
            raise ValueError("a bad name")
        self.latest = path
        is_new = path not in self.entries  # a folder's parts can come again after a failure
        self.charge((size if is_new else 0) + len(name) + len(target))
        if is_new or path not in self.metadata:
            self.metadata[path] = metadata
        if stat.S_ISREG(mode) and target:  # a hard link
            first = self.entries.get(os.fsdecode(target).removeprefix("./"))
            if not first or first.type != "file":
                raise ValueError("a link to no file")
            self.charge(first.size if is_new else 0)
            self.entries.setdefault(path, first)
        elif stat.S_ISREG(mode):
            self._file = Entry("file", mode & 0o777, size, offset=self._contents.end)
            self._left, self._digest = size, blob_digest(size)
            self._take_contents(b"")
        elif stat.S_ISLNK(mode):
            self.entries.setdefault(path, self._contents.add("symlink", target))
        elif stat.S_ISDIR(mode):
            self.entries.setdefault(path, Entry("directory", mode & 0o777))
        elif not stat.S_ISCHR(mode):  # which is how the overlay marks a deletion
            self.entries.setdefault(path, Entry("other"))


class UpperFolder:
    """What cannot be read is named in `unread`, and costs nothing of the rest.

    With `is_last`, nothing else runs in the room any more. A closed file may then be opened with
    chmod, and what is over the budget is only left out.
    """

    def __init__(
        self, room: LinuxRoom, mount: Mount, contents: ContentFile, budget: int, is_last: bool
    ) -> None:
        self.unread: dict[str, int] = {}  # path: errno
        self._room = room
        self._mount = mount
        self._upper = changes_folder(room.config, mount)
        self._parser = DumpParser(contents, budget)
        self.metadata = self._parser.metadata
        self._is_last = is_last

    async def listing(self, folder: str) -> list[FileInfo]:
        user = "root" if self._room.enforced.root_user else None
        op = ops.ListFiles(room=self._room.id, path=folder, user=user)
        return await files.list_files(self._room, op)

    async def _dump(self, path: str) -> int:
        """Gives 0, or the errno that stopped it. The host's own errors are raised."""
        parser, failures = self._parser, list[Exception]()

        def feed(number: int, data: bytes) -> None:
            try:
                if number == 1 and not failures:
                    parser.feed(data)
            except (OSError, ValueError, TooLarge) as error:
                failures.append(error)
                stream.signal(9)

        parser.restart()
        user, name = commands.administrator(self._room), f"./{path}" if path else "."
        payload = commands.helper_payload(user, "dump", self._upper + name[1:], name, 0)
        stream = self._room.instance.connection.spawn(payload, feed, end_input=True)
        watchdog = Watchdog(self._room, stream, None if self._is_last else 120)
        try:
            await stream.until()
        except OSError as error:
            raise commands.spawn_failure(error, "/") from None
        finally:
            watchdog.finish()
        for failure in failures:
            if isinstance(failure, TooLarge) and self._is_last:
                return errno.EFBIG
            if isinstance(failure, ValueError):
                raise SandroomError(f"The room sent a malformed list of changes: {failure}.")
            raise failure
        if (stream.exit_code or 0) >= 126:
            commands.check_helper(stream.exit_code or 0, self._mount.target)
        return stream.exit_code or (0 if parser.is_between_entries else errno.EIO)

    async def _make_readable(self, path: str) -> bool:
        """Runs chmod on a path, since an account with no range of ids has no root to read it."""
        command = ["/bin/chmod", "u+rX", "--", f"{self._mount.target}/{path}"]
        op = ops.Exec(room=self._room.id, command=command, cwd="/", timeout=120)
        return (await commands.execute(self._room, op)).ok

    async def read(self) -> dict[str, Entry]:
        """Dumps the whole folder in one stream.

        If that fails, its children are dumped one by one.
        """
        entries, pending = self._parser.entries, [""]
        while pending:
            error = await self._dump(path := pending.pop())
            if error == errno.EACCES and self._is_last and await self._make_readable(path):
                error = await self._dump(path)
            if not error or (path and error == errno.ENOENT):  # it has been removed meanwhile
                continue
            if path and not (path in entries and entries[path].type == "directory"):
                self.unread[path] = error
                continue
            try:
                listing = await self.listing(f"{self._upper}/{path}")
            except FileError as failure:
                self.unread[path] = failure.errno or errno.EIO
                continue
            for info in listing:
                self._parser.charge(0)
                child = os.path.join(path, info.name)
                if child not in entries or f"{self._parser.latest}/".startswith(f"{child}/"):
                    pending.append(child)
                if info.type == "directory":  # a stream that fails may not even have named it
                    entries.setdefault(child, Entry("directory", info.mode & 0o777))
        return entries
