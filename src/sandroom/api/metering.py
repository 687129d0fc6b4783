"""What tenants have used, and what it costs."""

import os
from pathlib import Path
from typing import Annotated, Literal, Self, get_args

from msgspec import Meta, Struct
from msgspec.structs import replace

from sandroom.api.results import Usage
from sandroom.api.toml_files import read_table, reading_toml

GIB = 1 << 30
PERIODS = {"minute": 60, "hour": 3600, "day": 86400}
Period = Literal["minute", "hour", "day", "total"]
Price = Annotated[float, Meta(ge=0, le=1e12)]
# In the order of the journal's usage records and of the store's columns.
AMOUNTS = (
    *("rooms", "awake_seconds", "cpu_seconds"),
    *("memory_seconds", "network_sent", "network_received"),
)
# A layer that several kinds share counts under the first.
StorageKind = Literal[
    "images",
    "snapshots",
    "kept",
    "bucket",
    "rooms",
    "disks",
    "steps",
    "damaged",
    "unpacked",
    "packages",
    "uploads",
    "projects",
]
STORAGE_KINDS: tuple[StorageKind, ...] = get_args(StorageKind)
_PRUNE = "`sandroom image prune`"
FREED_BY: dict[StorageKind, str] = {
    "images": "`sandroom image rm NAME`",
    "snapshots": "`sandroom snapshot rm ID`",
    "kept": "`sandroom rm ROOM`",
    "bucket": "`sandroom snapshot rm ID` or `sandroom image rm NAME`",
    "rooms": "closing rooms and forks, as with `sandroom rm ROOM`",
    "disks": "closing their rooms, as with `sandroom rm ROOM`",
    "steps": _PRUNE,
    "damaged": _PRUNE,
    "unpacked": _PRUNE,
    "packages": _PRUNE,
    "uploads": "waiting an hour, or DELETE /api/uploads/HASH",
    "projects": "`sandroom project prune` or `sandroom project rm DIR`",
}


class StorageUsage(Struct, frozen=True, kw_only=True):
    """What a tenant stores now. A layer that several things share counts once.

    Attributes:
        tenant: The tenant's name.
        bytes: The total size.
        quota: The most that it may store, in bytes, or `None` for no limit.
        kinds: The bytes of each kind of which it has any, such as `"images"` and `"snapshots"`.
    """

    tenant: str
    bytes: int
    quota: int | None
    kinds: dict[StorageKind, int]


class UsageRow(Struct, frozen=True, kw_only=True):
    """What one tenant's rooms on one wall used in one period.

    Attributes:
        tenant: The tenant's name.
        wall: The rooms' wall.
        time: When the period began, as a Unix time. For a total, it is the time of the first use.
        rooms: The number of rooms that started.
        awake_seconds, cpu_seconds, memory_seconds, network_sent, network_received: As in `Usage`,
            summed over the rooms.
        cost, currency: What that costs, if the server has a rate card.
    """

    tenant: str
    wall: str
    time: float
    rooms: int
    awake_seconds: float
    cpu_seconds: float
    memory_seconds: float
    network_sent: int
    network_received: int
    cost: float | None = None
    currency: str | None = None


class RateCard(Struct, frozen=True, kw_only=True):
    version: Literal[1] = 1
    currency: Annotated[str, Meta(max_length=16)] = "USD"
    room: Price = 0
    awake_hour: Price = 0
    cpu_hour: Price = 0
    memory_gib_hour: Price = 0
    network_gib: Price = 0
    # Shared overhead, which only the benchmark spreads over tasks.
    idle_room_hour: Price = 0
    storage_gib_hour: Price = 0
    control_plane_hour: Price = 0
    maintenance_hour: Price = 0
    tasks_per_hour: Annotated[float, Meta(ge=1e-6, le=1e12)] | None = None
    # What a server holds, which a client cannot see.
    spare_rooms: Annotated[int, Meta(ge=0, le=10**9)] | None = None
    stored_gib: Price | None = None

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        with reading_toml(Path(path)) as table:
            return read_table(table, cls, "the rate card")

    def priced(self, rows: list[UsageRow]) -> list[UsageRow]:
        return [replace(row, cost=self.cost(row), currency=self.currency) for row in rows]

    def for_time(self, used: UsageRow | Usage) -> float:
        amount = used.awake_seconds * self.awake_hour + used.cpu_seconds * self.cpu_hour
        return (amount + used.memory_seconds / GIB * self.memory_gib_hour) / 3600

    def for_network(self, used: UsageRow | Usage) -> float:
        return (used.network_sent + used.network_received) / GIB * self.network_gib

    def cost(self, row: UsageRow) -> float:
        return round(row.rooms * self.room + self.for_time(row) + self.for_network(row), 9)
