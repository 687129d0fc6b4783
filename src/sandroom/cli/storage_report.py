"""What takes the space in SANDROOM_HOME, for `doctor` and `usage`."""

import shutil
from collections.abc import Sequence
from operator import itemgetter
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from sandroom.api.errors import SandroomError
from sandroom.api.metering import FREED_BY, StorageUsage
from sandroom.api.settings import Settings
from sandroom.api.tenants import TenantPolicy
from sandroom.api.units import format_size
from sandroom.cli.tables import print_table
from sandroom.linux.programs import guest_file
from sandroom.linux.removal import tree_size
from sandroom.storage import garbage, package_users, space
from sandroom.storage.accounting import Accounting
from sandroom.storage.blob_store import BlobStore
from sandroom.storage.index import Index
from sandroom.store.access import Access
from sandroom.store.backends import open_store

_WHILE_IDLE = "removing the folder while Sandroom is not running; it is made again"
# The folders that belong to no tenant, and what frees each.
_OWN_FOLDERS = {
    "store": "a lower SANDROOM_AUDIT_DAYS",
    "runs": "closing the rooms that sleep on disk",
    "reviews": "`sandroom review drop ID`",
    "roots": _WHILE_IDLE,
    "tools": _WHILE_IDLE,
}


def _tenants(settings: Settings) -> dict[str, TenantPolicy | None]:
    return {"local": None, **Access(open_store(settings)).tenants()}


def _accounting(settings: Settings, index: Index) -> Accounting:
    if not settings.bucket:
        return Accounting(settings, index)
    from sandroom.storage.shared_catalog import SharedCatalog

    return Accounting(settings, index, SharedCatalog(settings, index.blob_store))


def _with_projects(settings: Settings, row: StorageUsage) -> StorageUsage:
    """Adds what wrap keeps. That is the local user's, and is under no quota."""
    if row.tenant != "local":
        return row
    projects = Path(settings.home).glob("projects/*/")
    if not (size := sum(tree_size(path, lambda: guest_file("launcher")) for path in projects)):
        return row
    return replace(row, bytes=row.bytes + size, kinds={**row.kinds, "projects": size})


def _report(
    settings: Settings, index: Index, tenants: dict[str, TenantPolicy | None]
) -> list[StorageUsage]:
    return [_with_projects(settings, row) for row in _accounting(settings, index).report(tenants)]


def stored_here(settings: Settings) -> list[StorageUsage]:
    return _report(settings, Index(BlobStore(settings)), _tenants(settings))


def print_storage(rows: Sequence[StorageUsage]) -> None:
    cells = [
        (
            row.tenant,
            format_size(row.bytes),
            format_size(row.quota) if row.quota else "none",
            ", ".join(f"{kind} {format_size(size)}" for kind, size in row.kinds.items()),
        )
        for row in rows
    ]
    print_table(("tenant", "stored", "quota", "of which"), cells)


def examine(settings: Settings) -> dict[str, Any]:
    """Collects garbage, and gives the storage part of the doctor's report."""
    uses: list[dict[str, Any]] = []
    problems = [f"{space.FULL} {space.FREE_SPACE}"] if space.tend_ballast(settings.home) else []
    tenants: dict[str, TenantPolicy | None] = {"local": None}
    try:
        tenants = _tenants(settings)
    except SandroomError as error:
        problems.append(f"{error.message} {error.hint}")
    try:
        garbage.collect(index := Index(BlobStore(settings)))
        problems += [root.cause for root in index.problems.values()]
        problems += [
            f"The record {index.blob_store.folder / path} is damaged, and was set aside."
            for path, root in index.roots.items()
            if root.kind == "damaged" and not root.problem
        ]
        for row in _report(settings, index, tenants | {"": None}):
            for kind, size in filter(itemgetter(1), row.kinds.items()):
                remedy = FREED_BY[kind] if row.tenant else "nothing: all tenants use it"
                uses.append({"tenant": row.tenant, "kind": kind, "bytes": size, "freed_by": remedy})
        for name, remedy in _OWN_FOLDERS.items():
            if size := tree_size(Path(settings.home, name), lambda: guest_file("launcher")):
                uses.append({"tenant": "", "kind": name, "bytes": size, "freed_by": remedy})
        layers = filter(package_users.is_system_layer, Path(settings.home).glob("layers/*/"))
        if size := sum(tree_size(layer, lambda: guest_file("launcher")) for layer in layers):
            remedy = FREED_BY["packages"]
            uses.append({"tenant": "", "kind": "apt", "bytes": size, "freed_by": remedy})
    except (SandroomError, OSError) as error:
        problems.append(f"The space in use cannot be counted: {error}")
    free = shutil.disk_usage(settings.home).free if Path(settings.home).is_dir() else 0
    return {"free": free, "uses": sorted(uses, key=lambda use: -use["bytes"]), "problems": problems}


def doctor_lines(report: dict[str, Any]) -> list[str]:
    lines = [f"{'storage':12} {format_size(report['free'])} free"]
    lines += [f"  {'problem':10} {problem}" for problem in report["problems"]]
    for use in report["uses"]:
        owner = f"tenant {use['tenant']}" if use["tenant"] else "shared"
        size = format_size(use["bytes"])
        lines.append(f"  {use['kind']:10} {size:>10}  {owner:16} freed by {use['freed_by']}")
    if {use["tenant"] for use in report["uses"]} - {"", "local"}:
        lines.append("  For a server's tenant, run these with SANDROOM_URL and its SANDROOM_TOKEN.")
    return lines
