"""What a home stores, who refers to it, and how large it is.

The files are the truth. A process scans them once, and then follows the change log, so that
collecting and counting cost as much as has changed. Everything here blocks.

    root      a record or a hold: a file that keeps what it names from being collected
    layer     a blob (an archive, named by its digest) or a captured layer (a folder)
    tree      a folder unpacked from blobs, which can be made again
    account   all that one tenant's roots refer to. The account `home` has every root's.
"""

import heapq
import os
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace

from sandroom.api.diagnostics import logger
from sandroom.api.errors import ImageError
from sandroom.api.images import CAPTURE
from sandroom.api.metering import STORAGE_KINDS, StorageKind
from sandroom.storage import cache
from sandroom.storage.blob_store import TREE, BlobStore
from sandroom.storage.captures import Captures
from sandroom.storage.catalog import DAMAGED, Catalog
from sandroom.storage.changes import ChangeLog, list_folder
from sandroom.storage.references import Account, References
from sandroom.storage.roots import Root, Roots

_RESCAN_SECONDS = 600  # to notice what was changed by hand


class Index:
    """Use it inside `current` or `measured`. Tenants are named as `cache.digest` gives them."""

    def __init__(self, blob_store: BlobStore) -> None:
        self.blob_store = blob_store
        self._changes = ChangeLog(blob_store.folder)
        self._reader = Roots(blob_store.folder, Catalog(blob_store))
        self._mutex = threading.Lock()
        self._reported: set[str] = set()
        self._shared: dict[str, Mapping[str, int]] = {}  # each tenant's blobs in the bucket
        self._rescan_at = 0.0
        self.is_loaded = False  # the store has been read at least once
        self.owners: dict[str, bool] = {}  # of holds, and whether each lives
        self._clear()

    def _clear(self) -> None:
        self.roots: dict[str, Root] = {}
        self.problems: dict[str, Root] = {}
        self.candidates: set[str] = set()  # names that the next collection has to look at
        self.trees: dict[str, tuple[str, ...]] = {}  # the layers that each is a copy of
        self.trees_of: defaultdict[str, set[str]] = defaultdict(set)
        self.references = References(self.blob_store.needs, self._on_change)
        self.home = self.references.accounts[None]
        self._record_counts: Counter[tuple[str | None, StorageKind]] = Counter()
        self._holds_of: defaultdict[str, set[str]] = defaultdict(set)
        self._expiries: list[tuple[float, str]] = []
        self._stated_sizes: dict[str, int] = {}  # those that are written down, and not measured
        self._captures: dict[str, str] = {}  # the tenant of each
        self._tree_sizes: dict[str, int] = {}
        self._unpacked: defaultdict[Account, dict[str, int]] = defaultdict(dict)
        self._unpacked_bytes: Counter[Account] = Counter()
        self._trees_to_count: set[tuple[Account, str]] = set()

    def _on_change(self, account: Account, name: str) -> None:
        if account is not self.home:
            self._trees_to_count.update((account, tree) for tree in self.trees_of.get(name, ()))
        elif name not in account.counts:
            self.candidates.add(name)
        if not self.references.accounts_of(name):
            self._stated_sizes.pop(name, None)

    def _state_sizes(self, sizes: Mapping[str, int]) -> None:
        for name, size in sizes.items():
            if self._stated_sizes.get(name) != size:
                self._stated_sizes[name] = size
                self.references.unmeasured.add(name)

    def _refer(self, root: Root, *, adding: bool) -> None:
        change = self.references.add if adding else self.references.remove
        change(self.home, root.names)
        if root.tenant is not None:
            change(self.references.accounts[root.tenant], (*root.names, *root.outside))
            if adding:
                self._state_sizes(root.outside)
        self._record_counts[root.tenant, root.kind] += 1 if adding else -1

    def _set_root(self, path: str, root: Root | None) -> None:
        before = self.roots.pop(path, None)
        self.problems.pop(path, None)
        if root:
            self.roots[path] = root
            self._refer(root, adding=True)
            if root.expires is not None:
                heapq.heappush(self._expiries, (root.expires, path))
            if root.problem:
                self.problems[path] = root
        if before:
            self._refer(before, adding=False)
        if path.startswith("holds/"):
            paths = self._holds_of[path.split("/")[1]]
            (paths.add if root else paths.discard)(path)

    def _read_root(self, path: str) -> None:
        try:
            root = self._reader.read(path)
        except OSError as error:
            cause = f"The record {self.blob_store.folder / path} cannot be read: {error.strerror}."
            known = self.roots.get(path) or Root(None, "damaged")
            root = replace(known, expires=None, problem="unreadable", cause=cause)
        self._set_root(path, root)

    def _read_capture(self, name: str) -> None:
        """A captured layer counts while it exists, since a room's lock alone may be keeping it."""
        if tenant := self._captures.pop(name, None):
            self.references.remove(self.references.accounts[tenant], [name])
        with suppress(ImageError, OSError):  # it has gone, or is damaged
            info = Captures(self.blob_store).info(name)
            tenant = self._captures[name] = cache.digest(info.tenant)
            self.references.add(self.references.accounts[tenant], [name])
            self._state_sizes({name: info.size})

    def _read_stored(self, name: str) -> None:
        """Takes note of a layer or a tree that has appeared or gone."""
        self.references.reload(name)
        if name not in self.home.counts or name.startswith(TREE):
            self.candidates.add(name)
        if name.startswith(CAPTURE):
            self._read_capture(name)
        if not name.startswith(TREE):
            return
        self._tree_sizes.pop(name, None)
        layers = self.trees.pop(name, ())
        for layer in layers:
            self.trees_of[layer].discard(name)
            if not self.trees_of[layer]:
                del self.trees_of[layer]
        if (self.blob_store.folder / name).exists():
            layers = self.trees[name] = self.blob_store.needs(name)
            for layer in layers:
                self.trees_of[layer].add(name)
        accounts = self.references.accounts_of(layers[0]) - {self.home} if layers else ()
        self._trees_to_count.update((account, name) for account in accounts)

    def _apply(self, paths: set[str] | None) -> None:
        """Reads the paths that have changed, or with None the whole store."""
        if paths is None or time.monotonic() >= self._rescan_at:
            self._clear()
            for tenant, sizes in self._shared.items():
                self.references.add(self.references.accounts[tenant], sizes)
                self._state_sizes(sizes)
            paths = set(self._reader.paths())
            for folder in self.blob_store.places:
                paths.update(f"{folder.name}/{name}" for name in list_folder(folder))
            self._rescan_at = time.monotonic() + _RESCAN_SECONDS
            self.is_loaded = True
        for path in paths:
            if name := self.blob_store.name_at(path):
                self._read_stored(name)
            else:
                self._read_root(path)

    def _tidy(self) -> None:
        """Removes expired records, sets damaged ones aside, and forgets dead processes' holds."""
        self.owners = self.blob_store.holds.owners()
        for owner in [owner for owner in self._holds_of if not self.owners.get(owner)]:
            for path in list(self._holds_of[owner]):
                self._set_root(path, None)
            del self._holds_of[owner]
        while self._expiries and self._expiries[0][0] <= time.time():
            expires, path = heapq.heappop(self._expiries)
            if path in self.roots and self.roots[path].expires == expires:
                self._changes.note(self.blob_store.folder / path)
                (self.blob_store.folder / path).unlink(missing_ok=True)
                self._set_root(path, None)
        for path in list(self.problems):
            self._read_root(path)
            if root := self.problems.get(path):
                self._report_problem(path, root)

    def _report_problem(self, path: str, root: Root) -> None:
        """Warns of a record that cannot be used, and renames it if it is damaged."""
        file = self.blob_store.folder / path
        if root.problem == "damaged":
            for changed in (file, aside := file.with_suffix(DAMAGED)):
                self._changes.note(changed)
            try:
                file.replace(aside)
            except OSError:  # a full disk may refuse the longer name, and it is harmless here too
                return
            self._read_root(os.path.relpath(aside, self.blob_store.folder))
            self._set_root(path, None)
            logger.warning("%s It is set aside as %s.", root.cause, aside.name)
        elif root.cause not in self._reported:
            self._reported.add(root.cause)
            logger.warning("%s The layers that it may name are kept.", root.cause)

    @property
    def is_complete(self) -> bool:
        """Whether every root could be read. If not, any layer may be in use."""
        return not any(root.problem == "unreadable" for root in self.problems.values())

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        try:
            with self._changes.locked():
                paths = self._changes.read()
            self._apply(paths)  # the slow part, during which other processes go on
            with self._changes.locked():
                self._apply(self._changes.read())
                self._tidy()
                yield
        except BaseException:
            self.rescan()  # it may be half updated
            raise

    def rescan(self) -> None:
        """Has the next use read the whole store again."""
        self._rescan_at = 0

    @contextmanager
    def current(self) -> Iterator[None]:
        """Brings the index up to date. No process can add a reference during the block."""
        with self._mutex, self._exclusive():
            yield

    @contextmanager
    def measured(self) -> Iterator[None]:
        """Brings the index and its sizes up to date. It does not hold other processes back."""
        with self._mutex:
            with self._exclusive():
                pass
            for name in list(self.references.unmeasured):
                size = self._stated_sizes.get(name)
                if size is None:
                    size = 0 if name.startswith(TREE) else self.blob_store.bytes_of(name)
                self.references.set_size(name, size)
            for account, tree in self._trees_to_count:
                self._count_tree(account, tree)
            self._trees_to_count.clear()
            yield

    def _count_tree(self, account: Account, tree: str) -> None:
        """A tree counts against each tenant that has all the layers of which it is a copy."""
        self._unpacked_bytes[account] -= self._unpacked[account].pop(tree, 0)
        layers = self.trees.get(tree)
        if layers and all(layer in account.counts for layer in layers):
            if tree not in self._tree_sizes:
                self._tree_sizes[tree] = self.blob_store.bytes_of(tree)
            self._unpacked[account][tree] = self._tree_sizes[tree]
            self._unpacked_bytes[account] += self._tree_sizes[tree]

    def set_shared(self, tenant: str, sizes: Mapping[str, int]) -> None:
        """States the blobs that a tenant has in a cluster's bucket. They count, here or not."""
        with self._mutex:
            account = self.references.accounts[tenant]
            self.references.add(account, sizes)
            self.references.remove(account, self._shared.get(tenant, ()))
            self._state_sizes(sizes)
            self._shared[tenant] = sizes

    def record_count(self, tenant: str, kind: StorageKind) -> int:
        return self._record_counts[tenant, kind]

    def bytes_of(self, tenant: str) -> int:
        account = self.references.accounts[tenant]
        return account.bytes + self._unpacked_bytes[account]

    def trees_counted_for(self, tenant: str) -> list[str]:
        return list(self._unpacked[self.references.accounts[tenant]])

    def by_kind(self) -> dict[str, Counter[StorageKind]]:
        """Splits each tenant's bytes. What several kinds share counts under the first."""
        names: defaultdict[tuple[str, StorageKind], list[str]] = defaultdict(list)
        for root in self.roots.values():
            if root.tenant is not None:
                names[root.tenant, root.kind] += (*root.names, *root.outside)
        for tenant, sizes in self._shared.items():
            names[tenant, "bucket"] += sizes
        for name, tenant in self._captures.items():
            names[tenant, "rooms"].append(name)
        found: dict[str, Counter[StorageKind]] = {}
        for tenant in {tenant for tenant, _ in names}:
            seen: set[str] = set()
            found[tenant] = Counter()
            for kind in STORAGE_KINDS:
                reached = self.references.reach(names.get((tenant, kind), ()), seen)
                found[tenant][kind] = sum(map(self.references.size, reached))
            found[tenant]["unpacked"] = self._unpacked_bytes[self.references.accounts[tenant]]
        return found
