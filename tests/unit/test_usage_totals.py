"""The metrics' totals of usage."""

import asyncio
from types import SimpleNamespace

import pytest

from sandroom.api.settings import Settings
from sandroom.server.middleware import usage_totals
from sandroom.store import usage
from sandroom.store.backends import open_store

DAY = 86400


def test_a_scrape_reads_only_recent_days_and_no_total_falls(tmp_path, monkeypatch):
    store, totals = open_store(Settings(home=str(tmp_path))), usage_totals.UsageTotals()
    asked = []

    def use(day, seconds, tenant="a"):
        with store.transaction() as sql:
            usage.add(sql, [(tenant, day * DAY, {"container": [1, seconds, 0, 0, 0, 0]})])

    def scrape(day, tenant="a"):
        async def call(op):
            asked.append(op.since / DAY)
            return usage.report(store, None if op.all_tenants else tenant, op)

        monkeypatch.setattr(usage_totals, "time", SimpleNamespace(time=lambda: day * DAY))
        found = asyncio.run(totals.read(tenant, call))
        return {owner: amounts[:2] for (owner, _), amounts in found.items()}

    use(1, 0.3)
    use(99, 0.2)
    use(1, 5, "b")
    assert scrape(100, None) == {"a": [2, 0.5], "b": [1, 5]}
    assert scrape(100) == {"a": [2, 0.5]}
    asked.clear()
    use(100, 0.1)
    before = scrape(100.9)
    assert before == {"a": [3, pytest.approx(0.6)]}
    assert scrape(101) == scrape(200) == before  # though 0.3 + 0.2 + 0.1 < 0.3 + (0.2 + 0.1)
    assert asked == [99, 99, 100, 100, 199]
