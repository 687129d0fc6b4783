"""Removes the layers that nothing refers to, and what killed processes left. All of it blocks."""

import os
import shutil
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from pathlib import Path

from sandroom.api.diagnostics import logging_failure
from sandroom.linux import locks
from sandroom.linux.programs import guest_file
from sandroom.linux.removal import remove_tree
from sandroom.storage import ctimes, manifests, package_users
from sandroom.storage.blob_store import TREE, BlobStore
from sandroom.storage.catalog import Catalog, Record
from sandroom.storage.changes import OLD_DRAFTS, list_folder
from sandroom.storage.index import Index

_CACHED_FOR = 7 * 86400
Evicting = Callable[[Index], Iterable[str]]  # chooses trees that go too, if they are idle


def trim_cache(blob_store: BlobStore) -> None:
    """On a node of a cluster, evicts the least recently used copies and build steps."""
    catalog, entries = Catalog(blob_store), []
    for record_store in (catalog.steps, *catalog.copies):
        for path, record in record_store.scan():
            with suppress(FileNotFoundError):
                entries.append((path.stat().st_mtime, path, record))
    space = min(blob_store.max_size, shutil.disk_usage(blob_store.folder).total // 5)
    kept: set[str] = set()
    for used, path, record in sorted(entries, reverse=True):
        if isinstance(record, Record) and used > time.time() - _CACHED_FOR:
            size = blob_store.size_of(set(record.blobs) - kept)
            if size <= space or not kept:
                space = max(space - size, 0)
                kept.update(record.blobs)
                continue
        blob_store.unlink(path)


def _unused(index: Index, evicted: Iterable[str]) -> set[str]:
    """Returns the names with no reference, and the trees that are copies of those or outdated."""
    unused = set(evicted)
    for name in index.candidates - index.home.counts.keys():
        if not name.startswith(TREE):
            unused |= {name, *index.trees_of.get(name, ())}
        elif name in index.trees:
            is_outdated = not manifests.path_of(index.blob_store.folder / name / "root").exists()
            if is_outdated or any(layer not in index.home.counts for layer in index.trees[name]):
                unused.add(name)
    return {name for name in unused if name not in index.home.counts}


def _move_to_trash(blob_store: BlobStore, path: Path) -> None:
    with logging_failure(f"Removing {path}"), suppress(FileNotFoundError):
        path.rename(blob_store.trash / os.urandom(8).hex())


def _remove_if_idle(blob_store: BlobStore, path: Path) -> bool:
    """Returns False if a room runs on the layer or tree, or a spare one waits on it.

    The lock is held until it has gone, since a pool starts its spares with nothing pinned.
    """
    with ExitStack() as held:
        with suppress(FileNotFoundError, NotADirectoryError):
            if not locks.try_lock(held.enter_context(locks.opened(path / "root"))):
                return False
        if os.path.lexists(path):
            blob_store.changes.note(path)
            _move_to_trash(blob_store, path)
    return True


def _set_garbage_aside(index: Index, evicting: Evicting | None) -> set[Path]:
    blob_store = index.blob_store
    for folder in (blob_store.drafts, blob_store.holds.folder, blob_store.folder / OLD_DRAFTS):
        for owner in list_folder(folder):
            if not index.owners.get(owner):
                _move_to_trash(blob_store, folder / owner)
    if not index.is_complete:
        return set()
    unused = _unused(index, evicting(index) if evicting else ())
    locked: set[Path] = set()
    needed: set[str] = set()
    # Trees come first: a locked one keeps its layers, and a crash leaves no copy of what is gone.
    for name in sorted(unused, key=lambda name: not name.startswith(TREE)):
        path = blob_store.path_of(name)
        if name not in needed and not _remove_if_idle(blob_store, path):
            locked.add(path / "root")
            needed.update([name], index.trees.get(name, ()))
    index.candidates = unused & needed
    return locked


def collect(index: Index, evicting: Evicting | None = None) -> set[Path]:
    """Collects garbage, and returns the folders that stay only because they are locked.

    Other users of the store wait only while the garbage is moved aside.
    """
    with index.current():
        locked = _set_garbage_aside(index, evicting)
    _empty_trash(index.blob_store)
    return locked


def _empty_trash(blob_store: BlobStore) -> None:
    for name in list_folder(blob_store.trash):
        with ExitStack() as held:
            with suppress(OSError):  # a folder that is closed to us is still removed
                if not locks.try_lock(held.enter_context(locks.opened(blob_store.trash / name))):
                    continue  # another collector is removing it
            discard(blob_store.trash / name)


def collect_package_layers(
    blob_store: BlobStore, folder: Path, tenant: str, *, system: bool = True
) -> int:
    """Removes the idle package layers that only this tenant uses, and counts them."""
    count = 0
    for layer in package_users.release(folder, tenant):
        if not system and package_users.is_system_layer(layer):
            continue
        with suppress(FileNotFoundError), locks.opened(layer) as lock:
            if locks.try_lock(lock):
                package_users.remove(layer, tenant)
                manifests.path_of(layer).unlink(missing_ok=True)
                ctimes.path_of(layer).unlink(missing_ok=True)
                discard(layer.rename(blob_store.trash / os.urandom(8).hex()))
                count += 1
    return count


def discard(path: Path, what: str = "an unused layer") -> None:
    """Removes a tree. A failure is logged, and the next collection tries again."""
    with logging_failure(f"Removing {what} at {path}"):
        remove_tree(path, lambda: guest_file("launcher"))
