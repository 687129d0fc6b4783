"""What undo keeps for one project: an SQLite file, so that a crash leaves all of a change or none.

It has the latest snapshot, the steps that can be undone or redone, and the contents that those
name. Contents are kept once, in chunks that are named by their hashes.
"""

import hashlib
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, TypeVar

from msgspec import Struct, msgpack

from sandroom.api.errors import InvalidRequestError, UnsupportedError
from sandroom.cli.undo.entries import Entry, Files

VERSION = 1
FILE_NAME = "history.sqlite"
CHUNK = 1 << 20
_ID_SIZE = 20
_SCHEMA = f"""
PRAGMA auto_vacuum = FULL;
BEGIN;
CREATE TABLE chunks (id BLOB NOT NULL UNIQUE, data BLOB NOT NULL);
CREATE TABLE records (name TEXT PRIMARY KEY, value BLOB NOT NULL);
CREATE TABLE steps (
    id INTEGER PRIMARY KEY AUTOINCREMENT, step BLOB NOT NULL, files BLOB NOT NULL
);
PRAGMA user_version = {VERSION};
COMMIT;
"""
T = TypeVar("T")


class Step(Struct, kw_only=True):
    """What one wrap changed, or several that ran at once, or an undo of that."""

    id: int = 0
    started: float
    commands: list[bytes]
    git_folder: bytes = b""  # if it is outside the project
    is_end_known: bool = True  # or else it may also hold what the user changed afterwards
    moved_over: list[bytes] = []  # paths that now hold a file of which `before` has no copy
    is_undo: bool = False  # reversing it is a redo
    reverse_of: int = 0  # while that step exists too, its reversal has not finished


class PackedFiles(Struct, array_like=True):
    """`Files` as they are stored. A path need not be UTF-8."""

    paths: bytes
    entries: list[Entry]

    @classmethod
    def of(cls, files: Files) -> "PackedFiles":
        return cls(os.fsencode("\0".join(files)), list(files.values()))

    def unpack(self) -> Files:
        paths = os.fsdecode(self.paths).split("\0") if self.paths else []
        return dict(zip(paths, self.entries, strict=True))


def _id_of(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:_ID_SIZE]


def _ids(content: bytes | None) -> list[bytes]:
    content = content or b""
    return [content[at : at + _ID_SIZE] for at in range(0, len(content), _ID_SIZE)]


class Store:
    """Changes last once `commit` is called. The caller keeps other processes out."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._execute, self.commit = connection.execute, connection.commit

    def put(self, chunk: bytes) -> bytes:
        chunk_id = _id_of(chunk)
        self._execute("INSERT OR IGNORE INTO chunks VALUES (?, ?)", (chunk_id, chunk))
        return chunk_id

    def add(self, data: bytes) -> bytes:
        """Stores a whole file's bytes, and gives the `content` of its entry."""
        return b"".join(self.put(data[at : at + CHUNK]) for at in range(0, len(data), CHUNK))

    def chunks(self, entry: Entry) -> Iterator[bytes]:
        for chunk_id in _ids(entry.content):
            row = self._execute("SELECT data FROM chunks WHERE id = ?", (chunk_id,)).fetchone()
            if not row or _id_of(row[0]) != chunk_id:
                raise sqlite3.DatabaseError("the copy of a file is damaged")
            yield row[0]

    def read(self, entry: Entry | None) -> bytes:
        return b"".join(self.chunks(entry)) if entry else b""

    def load(self, name: str, kind: type[T]) -> T | None:
        row = self._execute("SELECT value FROM records WHERE name = ?", (name,)).fetchone()
        return msgpack.decode(row[0], type=kind) if row else None

    def save(self, name: str, value: Any) -> None:
        self._execute("DELETE FROM records WHERE name = ?", (name,))
        if value is not None:
            self._execute("INSERT INTO records VALUES (?, ?)", (name, msgpack.encode(value)))

    def steps(self) -> list[Step]:
        """All the steps, oldest first."""
        steps = []
        for step_id, packed in self._execute("SELECT id, step FROM steps ORDER BY id"):
            steps.append(msgpack.decode(packed, type=Step))
            steps[-1].id = step_id
        return steps

    def add_step(self, step: Step, before: Files, after: Files) -> None:
        files = msgpack.encode((PackedFiles.of(before), PackedFiles.of(after)))
        self._execute("INSERT INTO steps VALUES (NULL, ?, ?)", (msgpack.encode(step), files))

    def files_of(self, step: Step) -> tuple[Files, Files]:
        (packed,) = self._execute("SELECT files FROM steps WHERE id = ?", (step.id,)).fetchone()
        before, after = msgpack.decode(packed, type=tuple[PackedFiles, PackedFiles])
        return before.unpack(), after.unpack()

    def remove_step(self, step: Step) -> None:
        self._execute("DELETE FROM steps WHERE id = ?", (step.id,))

    def size(self) -> int:
        """The bytes in use."""
        names = ("page_count", "freelist_count", "page_size")
        pages, free, size = (self._execute(f"PRAGMA {name}").fetchone()[0] for name in names)
        return int((pages - free) * size)

    def collect(self, latest: Files) -> None:
        """Deletes the chunks that neither these files nor a step needs."""
        contents = {entry.content for entry in latest.values()}
        for step in self.steps():
            contents.update(e.content for files in self.files_of(step) for e in files.values())
        unused = {chunk_id for (chunk_id,) in self._execute("SELECT id FROM chunks")} - contents
        for content in contents:
            if content and len(content) > _ID_SIZE:
                unused.difference_update(_ids(content))
        for chunk_id in unused:
            self._execute("DELETE FROM chunks WHERE id = ?", (chunk_id,))


@contextmanager
def open_store(folder: Path) -> Iterator[Store]:
    """Commits if the block succeeds."""
    path = folder / FILE_NAME
    try:
        with closing(sqlite3.connect(path)) as connection, connection:
            (version,) = connection.execute("PRAGMA user_version").fetchone()
            if version > VERSION:
                raise UnsupportedError(f"{path} is from a later Sandroom.", "Upgrade Sandroom.")
            if not version:
                connection.executescript(_SCHEMA)
            connection.execute("PRAGMA secure_delete = FAST")  # or each deletion is a write
            connection.execute("PRAGMA cache_size = -32768")  # in KiB, to hold the chunks' index
            yield Store(connection)
    except sqlite3.Error as error:
        raise InvalidRequestError(
            f"Undo cannot use {path}: {error}.",
            "Free some space, or delete that file if it is damaged. SANDROOM_UNDO=0 does without.",
        ) from error
