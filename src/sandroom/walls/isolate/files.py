"""Where an isolate's files are kept: a flat map with a quota, which outlasts a lost guest.

The rules of a file system are in guest/isolate/prelude/files.js.
"""

import base64
import re
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from sandroom.walls.isolate.forks import fork_safe_lock

_ENTRY_COST = 256
_FOLDERS = ("/", "/tmp", "/workspace")
_PATH = re.compile(r"/|(?:/(?!\.\.?(?:/|\Z))[^/\0\ud800-\udfff]+)+")
_LONGEST_PATH = 4096
_lock = fork_safe_lock()  # one for all stores costs little: their work holds the GIL
OnChange = Callable[[Literal["created", "modified", "deleted"], str], None]


class Entry(NamedTuple):
    data: bytearray | None  # None for a folder
    modified: int  # milliseconds, by the isolate's clock

    @property
    def size(self) -> int | None:
        return None if self.data is None else len(self.data)


def is_well_formed(path: object, modified: int = 0) -> bool:
    """Checks an entry, so that a compromised guest cannot get a name like `../x` into a listing."""
    fits = isinstance(path, str) and len(path) <= _LONGEST_PATH and _PATH.fullmatch(path)
    return bool(fits) and abs(modified) <= 2**53


def initial_folders(modified: int) -> dict[str, Entry]:
    return dict.fromkeys(_FOLDERS, Entry(None, modified))


def _cost(path: str, entry: Entry | None) -> int:
    return _ENTRY_COST + len(path.encode()) + len(entry.data or b"") if entry else 0


class FileStore:
    """One isolate's files. It is thread-safe, so the host need not wait for a running cell."""

    def __init__(self, quota: int | None, entries: dict[str, Entry]) -> None:
        self.on_change: OnChange = lambda *_: None
        self._entries = entries
        self._quota = quota
        self.used = sum(_cost(*item) for item in self._entries.items())

    def copy(self) -> dict[str, Entry]:
        with _lock:
            return {
                path: Entry(None if data is None else data.copy(), modified)
                for path, (data, modified) in self._entries.items()
            }

    def entry(self, path: str) -> Entry | None:
        return self._entries.get(path)

    def contents(self, path: str) -> bytearray | None:
        return self._entries.get(path, Entry(None, 0)).data

    def _reserve(self, growth: int) -> bool:
        """Charges `growth` bytes to the quota, or returns False if they do not fit."""
        if growth > 0 and self._quota is not None and self.used + growth > self._quota:
            return False
        self.used += growth
        return True

    def _write(self, path: str, new: Entry, append: bool) -> bool:
        old = self._entries.get(path)
        if append and old and old.data is not None and new.data is not None:
            if not self._reserve(len(new.data)):
                return False
            old.data.extend(new.data)
            new = Entry(old.data, new.modified)
        elif not self._reserve(_cost(path, new) - _cost(path, old)):
            return False
        self._entries[path] = new
        self.on_change("modified" if old else "created", path)
        return True

    def _move(self, pairs: list[list[str]]) -> bool:
        moves = {source: target for source, target in pairs if source in self._entries}
        growth = sum(len(new.encode()) - len(old.encode()) for old, new in moves.items())
        if not self._reserve(growth):
            return False
        for source, target in moves.items():
            entry = self._entries.pop(source)
            self.used -= _cost(target, self._entries.get(target))
            self._entries[target] = entry
            self.on_change("deleted", source)
            self.on_change("created", target)
        return True

    def answer(self, message: list[Any], contents: bytes | bytearray = b"") -> object:
        """Answers a guest's message. If there is `contents`, a write stores it as its data."""
        with _lock:
            match message:
                case ["store.list", str(prefix)]:
                    return [path for path in self._entries if path.startswith(prefix)]
                case ["store.write", str(path), str() | None as text, bool(append), int(modified)]:
                    if not is_well_formed(path, modified):
                        raise ValueError("it sent a malformed file")
                    data = None if text is None else bytearray(contents or base64.b64decode(text))
                    return self._write(path, Entry(data, modified), append)
                case ["store.move", list(pairs)] if all(
                    is_well_formed(path) for pair in pairs for path in pair
                ):
                    return self._move(pairs)
                case ["store.remove", str(path)]:
                    if entry := self._entries.pop(path, None):
                        self.used -= _cost(path, entry)
                        self.on_change("deleted", path)
                    return None
        raise ValueError("it sent an unknown message")


class FileView:
    """One run's view of the store. A read gets one version of a file, even if the host replaces it.

    The guest reads a file by asking for its size, and then for each chunk, with a further stat
    before each. So the chunks come from the version that the first of those stats described.
    """

    def __init__(self, store: FileStore, contents: bytes | bytearray = b"") -> None:
        self._store = store
        self._contents = contents
        self._described: list[tuple[str, Entry | None]] = []  # by the last two stats
        self._reading: tuple[str, Entry | None] = ("", None)

    def answer(self, message: list[Any]) -> object:
        match message:
            case ["store.stat", str(path)]:
                entry = self._store.entry(path)
                self._described = [*self._described[-1:], (path, entry)]
                return [entry.size, entry.modified] if entry else None
            case ["store.read", str(path), int(offset), int(length)]:
                if not offset or self._reading[0] != path:
                    described = (each for each in self._described if each[0] == path)
                    self._reading = next(described, (path, self._store.entry(path)))
                self._described = []
                _, entry = self._reading
                data = entry.data if entry and entry.data else b""
                return base64.b64encode(data[offset : offset + length]).decode()
        self._described, self._reading = [], ("", None)
        return self._store.answer(message, self._contents)
