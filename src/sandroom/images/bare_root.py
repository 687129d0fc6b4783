"""The files that Sandroom adds to every room, and all that it adds to an OCI image."""

import asyncio
import functools
import hashlib
import os
import shutil
from pathlib import Path

from sandroom.api.settings import Settings
from sandroom.api.specs import PRIVATE_FOLDER
from sandroom.linux.programs import (
    NODE_BUNDLES,
    NODE_SOURCES,
    PYTHON_SOURCES,
    R_SOURCES,
    guest_file,
)
from sandroom.storage import cache, ctimes

ROOMD = f"{PRIVATE_FOLDER}/roomd"
SUDO = f"{PRIVATE_FOLDER}/sudo"
GIT_SSH = f"{PRIVATE_FOLDER}/ssh"  # git knows by this name which options it takes
NODE_PROXY = f"{PRIVATE_FOLDER}/proxy.cjs"
EMPTY_FOLDER = f"{PRIVATE_FOLDER}/empty"
CELL_RUNNER = f"{PRIVATE_FOLDER}/python"
NODE_RUNNER = f"{PRIVATE_FOLDER}/node"
R_RUNNER = f"{PRIVATE_FOLDER}/r"
UPPER = f"{PRIVATE_FOLDER}/upper"  # what the room has changed, for the host to take a snapshot of
UPPER_USR = f"{PRIVATE_FOLDER}/upper-usr"
_PROGRAMS = {"roomd": ROOMD, "sudo": SUDO, "ssh": GIT_SSH}


def _files_in(top: Path, suffix: str = "") -> list[str]:
    """Every start runs this, and pathlib would take twice as long."""
    paths = (f"{folder}/{name}" for folder, _, names in os.walk(top) for name in names)
    return sorted(path for path in paths if path.endswith(suffix))


def _hash_of(path: Path | str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return hashlib.sha256(file.readall()).digest()


@functools.cache
def sources_digest() -> str:
    """Sums up the files that `provision` depends on, for cache keys."""
    files: list[Path | str] = [*map(guest_file, (*_PROGRAMS, "reseed.node", "fork.so"))]
    files += [*NODE_BUNDLES, __file__]
    files += [*_files_in(NODE_SOURCES), *_files_in(R_SOURCES), *_files_in(PYTHON_SOURCES, ".py")]
    return cache.digest([*map(_hash_of, files)])


def provision(root: Path) -> None:
    """Puts our programs, the cell runners and the mount points into a root."""
    for folder in (EMPTY_FOLDER, UPPER, UPPER_USR, "/dev", "/proc", "/sys"):
        (root / folder[1:]).mkdir(parents=True, exist_ok=True)
    for name, path in _PROGRAMS.items():
        shutil.copyfile(guest_file(name), root / path[1:])
        (root / path[1:]).chmod(0o755)
    shutil.copy(guest_file("fork.so"), root / PRIVATE_FOLDER[1:])
    shutil.copytree(R_SOURCES, root / R_RUNNER[1:])
    node = shutil.copytree(NODE_SOURCES, root / NODE_RUNNER[1:])
    (node / "proxy.cjs").rename(root / NODE_PROXY[1:])
    shutil.copy(guest_file("reseed.node"), node)
    (node / "bundles").mkdir()
    for bundle in NODE_BUNDLES:
        shutil.copy(bundle, node / "bundles")
    unused = shutil.ignore_patterns("__pycache__", "packer")
    shutil.copytree(PYTHON_SOURCES, root / CELL_RUNNER[1:], ignore=unused)


async def bare_root(settings: Settings, owner: tuple[int, int]) -> Path:
    """Returns a cached layer that has only what `provision` adds."""

    def build(root: Path) -> None:
        provision(root)
        cache.chown_tree(root, owner)

    key = cache.digest(owner, sources_digest())
    return await ctimes.build_once(
        settings.folder("roots") / f"bare-{key}", lambda root: asyncio.to_thread(build, root)
    )
