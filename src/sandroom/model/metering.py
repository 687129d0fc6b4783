"""What tenants have used, and what it costs."""

import os
from pathlib import Path
from typing import Annotated, Literal, Self

from msgspec import Meta, Struct
from msgspec.structs import replace

from sandroom.model.toml_files import read_table, reading_toml

GIB = 1 << 30
PERIODS = {"minute": 60, "hour": 3600, "day": 86400}
Period = Literal["minute", "hour", "day", "total"]
Price = Annotated[float, Meta(ge=0, le=1e12)]
# In the order of the journal's usage records and of the store's columns.
AMOUNTS = (
    *("rooms", "awake_seconds", "cpu_seconds"),
    *("memory_seconds", "network_sent", "network_received"),
)


class UsageRow(Struct, frozen=True, kw_only=True):
    tenant: str
    wall: str
    time: float  # when the period began, or the first use in it for a total
    rooms: int  # that started
    awake_seconds: float
    cpu_seconds: float
    memory_seconds: float  # bytes times seconds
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

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        with reading_toml(Path(path)) as table:
            return read_table(table, cls, "the rate card")

    def priced(self, rows: list[UsageRow]) -> list[UsageRow]:
        return [replace(row, cost=self.cost(row), currency=self.currency) for row in rows]

    def cost(self, row: UsageRow) -> float:
        by_time = row.awake_seconds * self.awake_hour + row.cpu_seconds * self.cpu_hour
        by_time += row.memory_seconds / GIB * self.memory_gib_hour
        network = (row.network_sent + row.network_received) / GIB * self.network_gib
        return round(row.rooms * self.room + by_time / 3600 + network, 9)
