"""Names package layers in the cache, and unpacks one from the room that built it."""

import os
import platform
from collections.abc import Sequence
from pathlib import Path
from typing import IO

from sandroom.api.results import FileInfo
from sandroom.images.interpreter import VENV, Interpreter
from sandroom.linux.tree import Tree
from sandroom.storage import cache

FORMAT = 1
_ARCHIVES = (".whl", ".tar.gz", ".zip")
_INDEX_VARIABLES = ("PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL", "PIP_FIND_LINKS", "PIP_NO_INDEX")
_CHUNK = 1 << 20


def is_local(package: str) -> bool:
    """Whether a requirement names a file or folder on the host."""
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


def unpack(
    contents: IO[bytes], files: Sequence[FileInfo], layer: Path, owner: tuple[int, int]
) -> None:
    """Writes a layer from `contents`, which is the files' bytes, one after another.

    There is no archive format here for a package to forge.
    """
    (layer / VENV[1:]).mkdir(parents=True)
    tree = Tree(layer / VENV[1:])
    for info in files:
        with tree.replace(info.name, info.mode) as file:
            for offset in range(0, info.size, _CHUNK):
                file.write(contents.read(min(info.size - offset, _CHUNK)))
            file.flush()
            modified = int(info.modified)  # .pyc files record the time of their source
            os.utime(file.fileno(), (modified, modified))
    cache.chown_tree(layer, owner)
