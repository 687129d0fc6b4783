"""Folders that are built once, appear whole or not at all, and are named by their inputs."""

import asyncio
import fcntl
import hashlib
import os
import shutil
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

import msgspec

from sandroom.api.diagnostics import logging_failure
from sandroom.api.images import Contents
from sandroom.storage import manifests


def digest(*inputs: object) -> str:
    return hashlib.sha256(msgspec.json.encode(inputs, enc_hook=str)).hexdigest()[:24]


def fingerprint(path: Path) -> tuple[int, int] | None:
    try:
        info = path.stat()
    except OSError:
        return None
    return info.st_size, info.st_mtime_ns


def try_lock(fd: int, how: int = fcntl.LOCK_EX) -> bool:
    try:
        fcntl.flock(fd, how | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _partial(folder: Path) -> Path:
    return folder.with_name(folder.name + ".partial")


def _remove_partial(partial: Path) -> None:
    with logging_failure(f"Removing {partial}"), suppress(FileNotFoundError):
        shutil.rmtree(partial)


async def _intact_or_free_place(folder: Path) -> Path:
    places = manifests.candidate_paths(folder)
    while (place := next(places)).exists():
        if not manifests.path_of(place).exists():  # an earlier version of Sandroom built it
            if os.access(place.parent, os.W_OK):
                await asyncio.to_thread(manifests.write, place)
            break
        if await manifests.is_intact(place):
            break
    return place


async def build_once(folder: Path, build: Callable[[Path], Awaitable[None]]) -> Path:
    """Gives the built folder, which has another name if the first one was damaged.

    Other threads and processes that want the same folder wait for the first.
    """
    if (place := await _intact_or_free_place(folder)).exists():
        return place
    with open(folder.with_name(folder.name + ".lock"), "w") as lock:
        while not try_lock(lock.fileno()):
            await asyncio.sleep(0.05)
        if not (place := await _intact_or_free_place(folder)).exists():
            _remove_partial(partial := _partial(folder))
            try:
                partial.mkdir()
                await build(partial)
                await asyncio.to_thread(manifests.write, partial, place)
                partial.rename(place)
            finally:
                _remove_partial(partial)
    return place


def sweep_partial(home: Path) -> None:
    """Removes what a killed process was building."""
    for partial in home.glob("*/*.partial"):
        with open(partial.with_suffix(".lock"), "w") as lock:
            if try_lock(lock.fileno()):
                _remove_partial(partial)


def chown_tree(tree: Path, owner: tuple[int, int]) -> None:
    """Gives a tree to a room's user, readable to all whatever our umask is."""
    for folder, folders, files in os.walk(tree):
        for path in (folder, *(os.path.join(folder, name) for name in folders + files)):
            os.lchown(path, *owner)
            if not os.path.islink(path):
                os.chmod(path, 0o755 if os.stat(path).st_mode & 0o100 else 0o644)


def image_id(contents: Contents) -> str:
    return f"im-{digest(contents)}"
