"""How much each tenant stores. Everything here blocks."""

import time
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import TYPE_CHECKING

from sandroom.api.metering import STORAGE_KINDS, StorageKind, StorageUsage
from sandroom.api.settings import Settings
from sandroom.api.tenants import TenantPolicy
from sandroom.linux.programs import guest_file
from sandroom.linux.removal import tree_size
from sandroom.storage import cache, package_users
from sandroom.storage.disk_folders import stored_disks
from sandroom.storage.index import Index
from sandroom.storage.uploads import Uploads

if TYPE_CHECKING:
    from sandroom.storage.shared_catalog import SharedCatalog

_DISKS_STAY = 1  # seconds for which one listing of the disks serves every call


class Accounting:
    """Adds disks, package layers, uploads and a cluster's bucket to what the index counts."""

    def __init__(
        self, settings: Settings, index: Index, shared_catalog: "SharedCatalog | None" = None
    ) -> None:
        self._settings = settings
        self._index = index
        self._shared_catalog = shared_catalog
        self._uploads = Uploads(index.blob_store)
        self._packages = settings.folder("layers")
        self._package_sizes: dict[str, int] = {}  # a layer never changes
        self._ask_bucket_at: dict[str, float] = {}
        self._disks: dict[str, Counter[str]] = {}  # the bytes of each, by tenant and name
        self._list_disks_at = 0.0

    def list_disks(self) -> None:
        """Reads what every disk on this home takes of the host, whichever process has it."""
        started, disks = time.monotonic(), defaultdict[str, Counter[str]](Counter)
        for disk in stored_disks(self._settings):
            disks[disk.tenant][disk.name] = disk.used
        self._disks, self._list_disks_at = disks, started + _DISKS_STAY

    def disks_of(self, tenant: str) -> Counter[str]:
        if time.monotonic() >= self._list_disks_at:
            self.list_disks()
        return self._disks.get(tenant, Counter())

    def _package_bytes(self, tenant: str) -> int:
        size = 0
        for layer in package_users.used_by(self._packages, tenant):
            if layer.name not in self._package_sizes:
                self._package_sizes[layer.name] = tree_size(layer, lambda: guest_file("launcher"))
            size += self._package_sizes[layer.name]
        return size

    def _outside_index(self, tenant: str) -> Counter[StorageKind]:
        packages, uploads = self._package_bytes(tenant), self._uploads.bytes_of(tenant)
        return Counter({"packages": packages, "uploads": uploads})

    def _ask_bucket(self, tenant: str, *, always: bool) -> None:
        """The query grows with the tenant's store, so it gets a twentieth of the time at most."""
        started = time.monotonic()
        if self._shared_catalog and (always or started >= self._ask_bucket_at.get(tenant, 0)):
            self._index.set_shared(cache.digest(tenant), self._shared_catalog.blobs.sizes(tenant))
            self._ask_bucket_at[tenant] = started + 20 * (time.monotonic() - started)

    def bytes_besides_disks(self, tenant: str, *, exact: bool = False) -> int:
        self._ask_bucket(tenant, always=exact)
        with self._index.measured():
            indexed = self._index.bytes_of(cache.digest(tenant))
        return indexed + self._outside_index(tenant).total()

    def stored_bytes(self, tenant: str, *, exact: bool = False) -> int:
        """Unless it is `exact`, it may lack what rooms and other nodes did in the last moments."""
        if exact:
            self.list_disks()
        return self.bytes_besides_disks(tenant, exact=exact) + self.disks_of(tenant).total()

    def snapshot_count(self, tenant: str) -> int:
        if self._shared_catalog:
            return self._shared_catalog.snapshots.count(tenant)
        with self._index.current():
            return self._index.record_count(cache.digest(tenant), "snapshots")

    def report(self, tenants: Mapping[str, TenantPolicy | None]) -> list[StorageUsage]:
        for tenant in tenants:
            self._ask_bucket(tenant, always=True)
        with self._index.measured():
            indexed = self._index.by_kind()
        self.list_disks()
        rows = []
        for tenant, policy in tenants.items():
            sizes = indexed.get(cache.digest(tenant), Counter()) + self._outside_index(tenant)
            sizes["disks"] = self.disks_of(tenant).total()
            rows.append(
                StorageUsage(
                    tenant=tenant,
                    bytes=sizes.total(),
                    quota=policy.storage_quota if policy else None,
                    kinds={kind: sizes[kind] for kind in STORAGE_KINDS if sizes[kind]},
                )
            )
        return rows
