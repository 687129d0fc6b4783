"""What each tenant used, by the minute. It never expires."""

import heapq
import math
from collections.abc import Iterable, Mapping, Sequence
from operator import itemgetter
from typing import Any

import msgspec

from sandroom.api.metering import AMOUNTS, PERIODS, UsageRow
from sandroom.api.operations.logs import ListUsage
from sandroom.store.sql import Sql, Transaction, distinct

_MANY_ROWS = 2**31  # more than any page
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


def _sums(sql: Transaction, tenant: str, op: ListUsage) -> list[tuple[Any, ...]]:
    """Returns one tenant's first rows, and reads about as many minutes as those cover."""
    source = "FROM usage WHERE tenant = ? AND minute >= ? AND minute < ?"
    since, until = math.ceil(op.since / 60), math.ceil(op.until / 60)
    start, groups = "MIN(minute)", "tenant, wall"
    if op.by != "total":
        length = PERIODS[op.by] // 60
        shift = -int(op.origin // 60) % length  # it takes a period's start to a multiple
        start = f"(minute + {shift}) / {length} * {length} - {shift}"
        groups += f", {start}"
        if op.first < _MANY_ROWS:
            query = f"SELECT minute {source} ORDER BY minute LIMIT 1 OFFSET ?"
            if far := sql.execute(query, [tenant, since, until, op.first * length]).fetchone():
                until = min(until, far[0] + length - (far[0] + shift) % length)
    return sql.execute(
        f"SELECT tenant, wall, ({start}) * 60, {', '.join(f'SUM({name})' for name in AMOUNTS)} "
        f"{source} GROUP BY {groups} ORDER BY 3, 2 LIMIT ?",
        [tenant, since, until, op.first],
    ).fetchall()


def report(store: Sql, tenant: str | None, op: ListUsage) -> list[UsageRow]:
    """Sums the minutes that begin in [`since`, `until`), of one tenant or else of all."""
    with store.transaction(writes=False) as sql:
        tenants = distinct(sql, "usage", "tenant") if tenant is None else [tenant]
        found = (row for each in tenants for row in _sums(sql, each, op))
        rows = heapq.nsmallest(op.first, found, key=itemgetter(2))  # which is stable
    names = ("tenant", "wall", "time", *AMOUNTS)
    return msgspec.convert(
        [dict(zip(names, r, strict=True)) for r in rows], list[UsageRow], strict=False
    )
