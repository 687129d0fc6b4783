"""Folders that are built once, appear whole or not at all, and are named by their inputs."""

import asyncio
import hashlib
import os
import shutil
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

import msgspec

from sandroom.api.diagnostics import logging_failure
from sandroom.api.images import Contents
from sandroom.linux import locks
from sandroom.storage import manifests


def digest(*inputs: object) -> str:
    """Returns a short hash of the inputs, for use as a file name."""
    return hashlib.sha256(msgspec.json.encode(inputs, enc_hook=str)).hexdigest()[:24]


def fingerprint(path: Path) -> tuple[int, int] | None:
    """Returns a file's size and modification time, or None if it cannot be found."""
    try:
        info = path.stat()
    except OSError:
        return None
    return info.st_size, info.st_mtime_ns


def _partial(folder: Path) -> Path:
    return folder.with_name(folder.name + ".partial")


def _remove_partial(partial: Path) -> None:
    with logging_failure(f"Removing {partial}"), suppress(FileNotFoundError):
        shutil.rmtree(partial)


async def _intact_or_free_path(folder: Path) -> Path:
    paths = manifests.candidate_paths(folder)
    while (path := next(paths)).exists():
        if not manifests.path_of(path).exists():  # an earlier version of Sandroom built it
            if os.access(path.parent, os.W_OK):
                await asyncio.to_thread(manifests.write, path)
            break
        if await manifests.is_intact(path):
            break
    return path


async def build_once(folder: Path, build: Callable[[Path], Awaitable[None]]) -> Path:
    """Returns the built folder, which has another name if the first one was damaged.

    Other threads and processes that want the same folder wait for the first.
    """
    if (path := await _intact_or_free_path(folder)).exists():
        return path
    with locks.opened(folder.with_name(folder.name + ".lock"), os.O_WRONLY | os.O_CREAT) as lock:
        while not locks.try_lock(lock):
            await asyncio.sleep(0.05)
        if not (path := await _intact_or_free_path(folder)).exists():
            partial = _partial(folder)
            _remove_partial(partial)
            try:
                partial.mkdir()
                await build(partial)
                await asyncio.to_thread(manifests.write, partial, path)
                partial.rename(path)
            finally:
                _remove_partial(partial)
    return path


def sweep_partial(home: Path) -> None:
    """Removes what a killed process was building."""
    for partial in home.glob("*/*.partial"):
        with locks.opened(partial.with_suffix(".lock"), os.O_WRONLY | os.O_CREAT) as lock:
            if locks.try_lock(lock):
                _remove_partial(partial)


def chown_tree(tree: Path, owner: tuple[int, int]) -> None:
    """Sets a tree's owner, and makes it readable to all whatever our umask is."""
    for folder, folders, files in os.walk(tree):
        for path in (folder, *(os.path.join(folder, name) for name in folders + files)):
            os.lchown(path, *owner)
            if not os.path.islink(path):
                os.chmod(path, 0o755 if os.stat(path).st_mode & 0o100 else 0o644)


def image_id(contents: Contents) -> str:
    return f"im-{digest(contents)}"
