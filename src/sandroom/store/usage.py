"""What each tenant used, by the minute. It never expires."""

from collections.abc import Iterable, Mapping, Sequence

import msgspec

from sandroom.api.metering import AMOUNTS, PERIODS, Period, UsageRow
from sandroom.store.sql import Sql, Transaction, where

_ADD = (
    f"INSERT INTO usage VALUES (?, ?, ?{', ?' * len(AMOUNTS)}) "
    "ON CONFLICT (tenant, minute, wall) DO UPDATE SET "
    + ", ".join(f"{name} = usage.{name} + excluded.{name}" for name in AMOUNTS)
)


def add(sql: Transaction, used: Iterable[tuple[str, float, Mapping[str, Sequence[float]]]]) -> None:
    """Adds (tenant, time, amounts by wall) entries. Sorting keeps nodes from deadlocking."""
    rows = [
        [tenant, int(at // 60), wall, *amounts]
        for tenant, at, walls in used
        for wall, amounts in walls.items()
    ]
    sql.executemany(_ADD, sorted(rows))


def report(
    store: Sql, tenant: str | None, since: float, until: float, by: Period, first: int = 2**62
) -> list[UsageRow]:
    """Sums the minutes that begin in [`since`, `until`), by periods in UTC."""
    clause, values = where(tenant=tenant)
    minutes = PERIODS.get(by, 60 << 40) // 60
    start = "MIN(minute)" if by == "total" else f"MIN(minute) / {minutes} * {minutes}"
    query = (
        f"SELECT tenant, wall, {start} * 60, {', '.join(f'SUM({name})' for name in AMOUNTS)} "
        f"FROM usage WHERE {clause} AND minute * 60 >= ? AND minute * 60 < ? "
        f"GROUP BY tenant, wall, minute / {minutes} ORDER BY 3, 1, 2 LIMIT ?"
    )
    with store.transaction(writes=False) as sql:
        rows = sql.execute(query, [*values, since, until, first]).fetchall()
    names = ("tenant", "wall", "time", *AMOUNTS)
    return msgspec.convert(
        [dict(zip(names, r, strict=True)) for r in rows], list[UsageRow], strict=False
    )
