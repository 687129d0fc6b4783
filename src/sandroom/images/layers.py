"""Package layers: their names in the cache, and taking one in from the room that built it."""

import errno
import os
import platform
import shutil
import tarfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO

from sandroom.images import cache
from sandroom.images.interpreter import VENV, Interpreter
from sandroom.linux.tree import Tree

FORMAT = 1
_ARCHIVES = (".whl", ".tar.gz", ".zip")
_INDEX_VARIABLES = ("PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL", "PIP_FIND_LINKS", "PIP_NO_INDEX")
_MAX_FILES = 500_000


def is_local(package: str) -> bool:
    return "://" not in package and (
        package.startswith((".", "/", "~")) or package.endswith(_ARCHIVES)
    )


def layer_name(packages: Sequence[str], python: Interpreter, owner: tuple[int, int]) -> str:
    contents = [
        (path, cache.fingerprint(path))
        for package in map(Path, filter(is_local, packages))
        for path in (package, *sorted(package.rglob("*")))
    ]
    indexes = [os.environ.get(name) for name in _INDEX_VARIABLES]
    identity = [python.executable, python.version, platform.machine(), owner]
    return f"v{FORMAT}-{cache.digest(sorted(packages), contents, indexes, identity)}"


def unpack(archive: IO[bytes], layer: Path, owner: tuple[int, int], limit: int) -> None:
    """Takes only regular files, and only into the virtual environment."""
    (layer / VENV[1:]).mkdir(parents=True)
    tree = Tree(layer / VENV[1:])
    with tarfile.open(fileobj=archive, mode="r|") as members:
        for count, member in enumerate(members):
            limit -= member.size
            if count > _MAX_FILES or limit < 0:
                raise OSError(errno.EFBIG, "The layer is too large")
            if member.isreg() and (content := members.extractfile(member)):
                with tree.replace(
                    member.name.removeprefix("./"), executable=bool(member.mode & 0o100)
                ) as file:
                    shutil.copyfileobj(content, file)
                    file.flush()
                    os.utime(file.fileno(), (member.mtime, member.mtime))  # .pyc files record it
    cache.hand_over(layer, owner)
