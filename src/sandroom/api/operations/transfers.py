"""Operations on a file that takes several calls, and on several files in one call."""

from collections.abc import Iterator
from typing import Annotated, Literal

from msgspec import Meta, Struct

from sandroom.api.errors import InvalidRequestError
from sandroom.api.operations.base import OnRoom, TransferId

MAX_BATCH_ENTRIES = 1000
MAX_BATCH_BYTES = 4 << 20
_BatchSize = Annotated[int, Meta(ge=0, le=MAX_BATCH_BYTES)]


class CancelTransfer(OnRoom[None], frozen=True, kw_only=True):
    """Give up a read or a write that is under way. One that has ended is no error."""

    scope, route = "files", "DELETE /api/rooms/{room}/transfers/{transfer}"
    audit_event = "file.cancel"
    wakes_room = False
    needs_programs = False
    can_be_cancelled = False
    transfer: TransferId


class BatchEntry(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """A file, a folder or a symlink to write."""

    path: str
    type: Literal["file", "directory", "symlink"] = "file"
    size: _BatchSize = 0  # of a file
    mode: Annotated[int, Meta(ge=0, le=0o777)] | None = None  # of a file, as with `keep_mode`
    target: str = ""  # of a symlink, which replaces a file, a symlink or an empty folder


class WriteFiles(OnRoom[None], frozen=True, kw_only=True):
    """Write small files, folders and symlinks in order, each whole, up to the first that fails."""

    scope, route = "files", "POST /api/rooms/{room}/files/write"
    needs_programs = False
    entries: Annotated[list[BatchEntry], Meta(min_length=1, max_length=MAX_BATCH_ENTRIES)]
    data: Annotated[bytes, Meta(max_length=MAX_BATCH_BYTES)] = b""  # each file's, end to end
    user: str | None = None

    def check_entries(self) -> None:
        if sum(entry.size for entry in self.entries) != len(self.data):
            raise InvalidRequestError("The entries' sizes do not add up to that of `data`.")
        for entry in self.entries:
            if entry.type != "file" and (entry.size or entry.mode is not None):
                raise InvalidRequestError("Only a file takes a `size` or a `mode`.")
            if (entry.type == "symlink") != bool(entry.target):
                raise InvalidRequestError("A symlink needs a `target`, and nothing else takes one.")

    def contents(self) -> Iterator[tuple[BatchEntry, bytes]]:
        start = 0
        for entry in self.entries:
            yield entry, self.data[start : start + entry.size]
            start += entry.size


class FileContents(Struct, frozen=True, kw_only=True):
    """Several files, each one whole version."""

    sizes: list[int | None]  # None for a file that is left out
    data: bytes  # each file's, end to end

    def split(self) -> Iterator[bytes | None]:
        start = 0
        for size in self.sizes:
            yield None if size is None else self.data[start : start + size]
            start += size or 0


class ReadFiles(OnRoom[FileContents], frozen=True, kw_only=True):
    """Read small files. Any that fails or does not fit is left out: `read_file` says why."""

    scope, route = "files", "POST /api/rooms/{room}/files/read"
    needs_programs = False
    paths: Annotated[list[str], Meta(min_length=1, max_length=MAX_BATCH_ENTRIES)]
    limit: _BatchSize = MAX_BATCH_BYTES  # for all of them together
    user: str | None = None

    @property
    def runs_on_full_disk(self) -> bool:
        return True
