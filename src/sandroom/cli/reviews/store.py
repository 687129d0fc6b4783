"""Reviews on disk. Each is a folder of `SANDROOM_HOME/reviews`, with `review.json` and `contents`.

`ID.patch` beside the folder is a copy for `git apply`. The first release kept only that.
"""

import fcntl
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
from msgspec import Struct

from sandroom.api.errors import InvalidRequestError, NotFoundError, UnsupportedError
from sandroom.api.settings import Settings
from sandroom.guards.rules import Rules
from sandroom.rooms.features.changes.entries import Change, ContentFile

VERSION = 1


class Folder(Struct, omit_defaults=True):
    """One copy-on-write mount. All the paths in it are relative to `path`."""

    path: str
    changes: list[Change] = []
    ignored: list[str] = []  # the outermost paths that git ignores, of those with changes
    expected: dict[str, str] = {}  # what git's index and refs meant when the command started
    left_out: dict[str, str] = {}  # what could not be saved, and why


class Review(Struct, kw_only=True):
    """The contents of `review.json`."""

    version: int = VERSION
    created: float
    command: list[str]
    folders: list[Folder]  # the project, then any git folders outside it
    patterns: dict[str, list[str]] = {}  # the arguments of Rules
    protected: list[str] = []  # more protected paths, which are absolute
    is_saved: bool = False
    exit_code: int | None = None
    refs: list[str] = []  # a line for each one that moved
    commits: list[str] = []  # the lines of git's log

    @property
    def project(self) -> str:
        return self.folders[0].path

    @property
    def rules(self) -> Rules:
        return Rules(**self.patterns)

    @property
    def is_empty(self) -> bool:
        return self.is_saved and not any(folder.changes for folder in self.folders)


def _home() -> Path:
    return Settings.from_environment().folder("reviews")


class KeptReview:
    """The files of one review.

    wrap locks the folder while its command runs, and so does whoever applies or drops the review.
    The keeper locks `contents` until it has saved them, which can be after wrap was killed.
    """

    def __init__(self, review_id: str) -> None:
        self.id = review_id
        self.folder = _home() / review_id
        self.patch = _home() / f"{review_id}.patch"

    @classmethod
    def create(cls) -> "KeptReview":
        kept = cls(os.urandom(5).hex())
        kept.folder.mkdir(mode=0o700)
        (kept.folder / "contents").touch()
        return kept

    @classmethod
    def all(cls) -> list["KeptReview"]:
        paths = [*(path.parent for path in _home().glob("*/review.json")), *_home().glob("*.patch")]
        return [cls(name) for name in sorted({path.name.removesuffix(".patch") for path in paths})]

    @classmethod
    def find(cls, prefix: str) -> "KeptReview":
        """The one review whose id starts with `prefix`."""
        found = [kept for kept in cls.all() if prefix and kept.id.startswith(prefix)]
        if len(found) == 1:
            return found[0]
        hint = "`sandroom review` lists them."
        if found:
            raise InvalidRequestError(f"Several reviews start with {prefix!r}.", hint)
        raise NotFoundError(f"No review is named {prefix!r}.", hint)

    @property
    def is_only_a_patch(self) -> bool:
        return not self.folder.exists()

    @contextmanager
    def locked(self, *, wait: bool = True, shared: bool = False) -> Iterator[int]:
        """Locks the folder. Without `wait`, it raises BlockingIOError if another process has it."""
        kind = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
        fd = os.open(self.folder, os.O_RDONLY)
        try:
            fcntl.flock(fd, kind | (0 if wait else fcntl.LOCK_NB))
            yield fd
        finally:
            os.close(fd)

    @contextmanager
    def contents(self, *, to_write: bool = False) -> Iterator[ContentFile]:
        with open(self.folder / "contents", "r+b" if to_write else "rb", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_EX if to_write else fcntl.LOCK_SH)
            yield ContentFile(file)

    def _read(self) -> Review:
        path = self.folder / "review.json"
        try:
            fields = json.loads(path.read_bytes())  # msgspec refuses names that are not UTF-8
            if msgspec.convert(fields, dict).get("version") != VERSION:
                raise UnsupportedError(f"{path} is from a later Sandroom.", "Upgrade Sandroom.")
            return msgspec.convert(fields, Review)
        except (ValueError, msgspec.ValidationError) as error:
            raise InvalidRequestError(f"{path} is damaged: {error}.", "Drop the review.") from None

    def is_running(self) -> bool:
        try:
            with self.locked(wait=False, shared=True):
                return False
        except BlockingIOError:
            return not self._read().is_saved

    def load(self) -> Review:
        """Reads the review. If wrap was killed, this waits for the keeper to finish saving."""
        if self.is_running():
            return self._read()
        with self.contents():
            return self._read()

    def store(self, review: Review) -> None:
        partial = self.folder / "review.partial"
        with partial.open("w") as file:
            file.write(json.dumps(msgspec.to_builtins(review)))
            file.flush()
            os.fsync(file.fileno())
        partial.replace(self.folder / "review.json")

    def drop(self) -> None:
        self.patch.unlink(missing_ok=True)
        (self.folder / "review.json").unlink(missing_ok=True)
        shutil.rmtree(self.folder, ignore_errors=True)
