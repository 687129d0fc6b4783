"""Reads the files that keep layers alive: records and holds."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import msgspec

from sandroom.api.errors import SandroomError
from sandroom.api.metering import StorageKind
from sandroom.storage import cache
from sandroom.storage.blob_store import GUARD_RECORD
from sandroom.storage.catalog import DAMAGED, Catalog
from sandroom.storage.changes import list_folder
from sandroom.storage.holds import HoldRecord

_NAME = re.compile(rb"[0-9a-f]{64}|cap-[0-9a-f]{24}")
_KINDS: dict[str, StorageKind] = {
    "images": "images",
    "snapshots": "snapshots",
    "rooms": "kept",
    "steps": "steps",
    "ids": "steps",
}


@dataclass(frozen=True)
class Root:
    """What one file keeps alive, and whom that counts against."""

    tenant: str | None  # as `cache.digest` gives it
    kind: StorageKind
    names: tuple[str, ...] = ()
    outside: dict[str, int] = field(default_factory=dict)  # bytes that are in no layer, by name
    expires: float | None = None
    problem: Literal["damaged", "newer", "unreadable"] | None = None
    cause: str = ""


class Roots:
    """Finds and reads roots by their paths, which are relative to the blob store's folder."""

    def __init__(self, folder: Path, catalog: Catalog) -> None:
        self._folder = folder
        self._stores = {s.folder.relative_to(folder).as_posix(): s for s in catalog.record_stores()}

    def paths(self) -> list[str]:
        """Lists them all. An unreadable folder is an error, since it could name anything."""
        found = []
        for top in (*self._stores, "holds"):
            for owner in list_folder(self._folder / top):
                found += [
                    f"{top}/{owner}/{name}" for name in list_folder(self._folder / top / owner)
                ]
        return found

    def read(self, path: str) -> Root | None:
        """Returns None if there is no such root. Raises OSError if it cannot be read now."""
        top, owner, name = path.rsplit("/", 2)
        if path == GUARD_RECORD or (top != "holds" and not name.endswith((".json", DAMAGED))):
            return None
        try:
            data = (self._folder / path).read_bytes()
        except FileNotFoundError:
            return None
        if top == "holds":
            return _hold(data)
        own_size = {path: len(data)}
        if name.endswith(DAMAGED):
            return Root(owner, "damaged", _names_in(data), own_size)
        kind = _KINDS[top.rpartition("/")[2]]
        try:
            record = self._stores[top].decode(data, f"in {self._folder / path}")
        except SandroomError as error:
            is_newer = self._stores[top].is_newer(data)
            problem: Literal["damaged", "newer"] = "newer" if is_newer else "damaged"
            return Root(owner, kind, _names_in(data), own_size, None, problem, error.message)
        return Root(owner, kind, record.names, own_size, record.expires)


def _names_in(data: bytes) -> tuple[str, ...]:
    """Finds the layers of a record that cannot be decoded. Every format spells them out."""
    return tuple({name.decode() for name in _NAME.findall(data)})


def _hold(data: bytes) -> Root:
    try:
        hold = msgspec.json.decode(data, type=HoldRecord)
    except msgspec.DecodeError:  # it is being written, and so will be read again
        return Root(None, "rooms", _names_in(data))
    tenant = None if hold.tenant is None else cache.digest(hold.tenant)
    return Root(tenant, "rooms", hold.names, hold.outside)
