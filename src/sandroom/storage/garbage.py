"""Removes the layers that no record names and no room uses, and what killed processes left."""

import fcntl
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

from sandroom.api.diagnostics import logging_failure
from sandroom.linux.locks import try_lock
from sandroom.linux.programs import guest_file
from sandroom.linux.removal import remove_tree
from sandroom.storage import cache, manifests, package_users
from sandroom.storage.blob_store import BlobStore
from sandroom.storage.catalog import Catalog, Record
from sandroom.storage.uploads import Uploads

_CACHED_FOR = 7 * 86400


def _try_lock_path(path: Path, held: ExitStack) -> bool:
    fd = os.open(path, os.O_RDONLY)
    held.callback(os.close, fd)
    return try_lock(fd, fcntl.LOCK_EX)


def _recorded_blobs(blob_store: BlobStore, pruning: str | None) -> tuple[set[str], set[str]]:
    """Returns the blobs that any record names, and those named by tenants other than `pruning`.

    Expired records are deleted on the way.
    """
    catalog = Catalog(blob_store)
    blobs: set[str] = set()
    of_others: set[str] = set()
    record_stores = (catalog.images, catalog.steps, catalog.snapshots, *catalog.copies)
    own_folder = cache.digest(pruning)
    for path, record in (entry for record_store in record_stores for entry in record_store.scan()):
        if not isinstance(record, Record):  # a damaged record could name any blob
            with logging_failure("Removing unused layers"):
                raise record
            every = set(os.listdir(blob_store.blobs))
            return every, every
        if record.has_expired:
            path.unlink(missing_ok=True)
            continue
        blobs.update(record.blobs)
        if not (pruning and path.parent.name == own_folder):
            of_others.update(record.blobs)
    return blobs, of_others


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
            with suppress(FileNotFoundError):
                size = blob_store.size_of(set(record.blobs) - kept)
                if size <= space or not kept:
                    space = max(space - size, 0)
                    kept.update(record.blobs)
                    continue
        path.unlink(missing_ok=True)


def _garbage(blob_store: BlobStore, pruning: str | None) -> Iterator[Path]:
    yield from list(blob_store.scratch.iterdir())
    recorded, wanted = _recorded_blobs(blob_store, pruning)
    in_rooms = set[str]()
    for tree in list(blob_store.trees.iterdir()):
        blobs = []
        with ExitStack() as held:
            with suppress(FileNotFoundError):
                blobs = (tree / "blobs").read_text(errors="replace").split()
                if not _try_lock_path(tree / "root", held):
                    in_rooms.update(blobs)
                    continue
            is_empty_base = not blobs  # which no record names
            is_outdated = not manifests.path_of(tree / "root").exists()
            if is_outdated or not wanted.issuperset(blobs) or (pruning and is_empty_base):
                yield tree
    for name in set(os.listdir(blob_store.blobs)) - recorded - in_rooms:
        yield blob_store.blobs / name


def collect(blob_store: BlobStore, *, timeout: float = 0, pruning: str | None = None) -> bool:
    """Collects garbage. Returns False if the blob store stayed in use for `timeout`. Blocks.

    Other users of the store wait only while the garbage is moved aside. A tenant that is `pruning`
    also loses the idle unpacked layers that no other tenant has.
    """
    deadline = time.monotonic() + timeout
    trash = blob_store.folder / "trash"
    trash.mkdir(exist_ok=True)
    Uploads(blob_store).sweep()
    with ExitStack() as held:
        lock = os.open(blob_store.folder, os.O_RDONLY)
        held.callback(os.close, lock)
        while not try_lock(lock, fcntl.LOCK_EX):
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.02)
        for path in _garbage(blob_store, pruning):
            path.rename(trash / os.urandom(8).hex())
    for path in trash.iterdir():
        discard(path)
    return True


def collect_package_layers(blob_store: BlobStore, folder: Path, tenant: str) -> int:
    """Removes the idle package layers that only this tenant uses, and counts them. Blocks."""
    count = 0
    for layer in package_users.release(folder, tenant):
        with ExitStack() as held, suppress(FileNotFoundError):
            if _try_lock_path(layer, held):
                package_users.remove(layer, tenant)
                manifests.path_of(layer).unlink(missing_ok=True)
                discard(layer.rename(blob_store.folder / "trash" / os.urandom(8).hex()))
                count += 1
    return count


def discard(path: Path, what: str = "an unused layer") -> None:
    """Removes a tree. A failure is logged, and the next collection tries again. Blocks."""
    with logging_failure(f"Removing {what} at {path}"):
        remove_tree(path, lambda: guest_file("launcher"))
