"""What wrap keeps for a project between runs, in a folder of `SANDROOM_HOME/projects`."""

import fcntl
import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sandroom.api.errors import UnsupportedError
from sandroom.api.settings import Settings
from sandroom.linux.programs import guest_file
from sandroom.linux.removal import remove_tree, tree_size

FORMAT = 1
_RECORD = "project.json"


def _launcher() -> Path:
    return guest_file("launcher")


def _read_record(folder: Path) -> tuple[object, str] | None:
    """The format and the project's path, or None if a crash left the folder without them."""
    try:
        record = json.loads((folder / _RECORD).read_bytes())
        return record["format"], str(record["path"])
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
        return None


class ProjectState:
    """The folder of one project, which is known by its real path. No room gets the whole folder."""

    def __init__(self, root: Path) -> None:
        self.root = root
        key = hashlib.sha256(os.fsencode(root)).hexdigest()[:32]
        self.folder = Settings.from_environment().folder("projects") / key
        self.caches = self.folder / "caches"

    @classmethod
    def all(cls) -> list["ProjectState"]:
        records = map(_read_record, Settings.from_environment().folder("projects").iterdir())
        return [cls(Path(path)) for path in sorted(record[1] for record in records if record)]

    @contextmanager
    def _locked(self, kind: int) -> Iterator[None]:
        while True:
            self.folder.mkdir(mode=0o700, exist_ok=True)
            try:
                fd = os.open(self.folder, os.O_RDONLY | os.O_DIRECTORY)
            except FileNotFoundError:
                continue
            try:
                fcntl.flock(fd, kind)
                if os.fstat(fd).st_nlink:  # or it was removed while this waited
                    self._check_record()
                    yield
                    return
            finally:  # closing would leave the lock with a child that another thread is starting
                fcntl.flock(fd, fcntl.LOCK_UN)
                os.close(fd)

    def _check_record(self) -> None:
        if not (record := _read_record(self.folder)):
            partial = self.folder / f"{_RECORD}.{os.urandom(4).hex()}"
            partial.write_text(json.dumps({"format": FORMAT, "path": str(self.root)}))
            partial.replace(self.folder / _RECORD)
        elif record[0] != FORMAT:
            raise UnsupportedError(f"{self.folder} is from a later Sandroom.", "Upgrade Sandroom.")

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Makes the folder, and keeps it from being removed. Many wraps can hold it at once."""
        with self._locked(fcntl.LOCK_SH):
            yield

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Keeps wraps from starting. Raises BlockingIOError if one is running."""
        with self._locked(fcntl.LOCK_EX | fcntl.LOCK_NB):
            yield

    def sizes(self) -> tuple[int, int]:
        """The bytes that the folder takes, and those of them that are caches."""
        return tree_size(self.folder, _launcher), tree_size(self.caches, _launcher)

    def remove_caches(self) -> None:
        with self.alone():
            remove_tree(self.caches, _launcher)

    def remove(self) -> None:
        """The record goes last, so that a removal which is cut short can be found and repeated."""
        with self.alone():
            for path in sorted(self.folder.iterdir(), key=lambda path: path.name == _RECORD):
                remove_tree(path, _launcher)
            self.folder.rmdir()
