"""The pace at which a room may write to the audit log."""

import asyncio
from types import SimpleNamespace

from sandroom.api.audit import Throttle


def test_a_flood_is_slowed_after_its_burst(monkeypatch):
    delays = []

    async def sleep(seconds):
        delays.append(round(seconds, 6))

    async def flood(throttle):
        for _ in range(5):
            await throttle.wait()

    monkeypatch.setattr("sandroom.api.audit.asyncio", SimpleNamespace(sleep=sleep))
    monkeypatch.setattr("sandroom.api.audit.time", SimpleNamespace(monotonic=lambda: 100.0))
    asyncio.run(flood(Throttle(burst=3, per_second=2)))
    assert delays == [0.5, 1]
