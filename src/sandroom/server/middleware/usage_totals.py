"""All that tenants have ever used, for the metrics, without summing all history at each scrape."""

import operator
import time
from collections.abc import Awaitable, Callable, Iterable

from sandroom.api.metering import AMOUNTS, PERIODS, UsageRow
from sandroom.api.operations.logs import ListUsage

Totals = dict[tuple[str, str], list[float]]  # the AMOUNTS of each tenant and wall
_DAY = PERIODS["day"]
_NOTHING = [0.0] * len(AMOUNTS)


def _added(totals: Totals, rows: Iterable[UsageRow]) -> Totals:
    totals = dict(totals)
    for row in rows:
        key, amounts = (row.tenant, row.wall), operator.attrgetter(*AMOUNTS)(row)
        totals[key] = [*map(operator.add, totals.get(key, _NOTHING), amounts)]
    return totals


class UsageTotals:
    """Sums each past day once. Yesterday is still read anew, since a journal can be stored late."""

    def __init__(self) -> None:
        self._settled: dict[str | None, tuple[float, Totals]] = {}  # with the time that they reach
        self._shown: Totals = {}

    async def read(
        self, tenant: str | None, call: Callable[[ListUsage], Awaitable[list[UsageRow]]]
    ) -> Totals:
        """Gives the totals of the tenant that `call` acts for, or with None those of all."""
        all_tenants = tenant is None
        since, settled = self._settled.get(tenant, (0, {}))
        if (yesterday := (time.time() // _DAY - 1) * _DAY) > since:
            rows = await call(ListUsage(since=since, until=yesterday, all_tenants=all_tenants))
            since, settled = self._settled[tenant] = yesterday, _added(settled, rows)
        totals = _added(settled, await call(ListUsage(since=since, all_tenants=all_tenants)))
        # Adding in another order can round a sum down, and Prometheus takes any fall for a reset.
        for key, amounts in totals.items():
            totals[key] = self._shown[key] = [*map(max, amounts, self._shown.get(key, _NOTHING))]
        return totals
