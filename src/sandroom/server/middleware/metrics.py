"""Prometheus metrics. A tenant's token shows only that tenant's series."""

from collections.abc import Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import NamedTuple

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    Metric,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from sandroom.api.metering import AMOUNTS, StorageUsage
from sandroom.server.middleware.usage_totals import Totals

_BUCKETS = (0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10, 60)
_LAG = "sandroom_event_loop_lag_seconds"
_USAGE = {
    "rooms": ("rooms_started", "Rooms that have started."),
    "awake_seconds": ("awake_seconds", "Time for which rooms were awake."),
    "cpu_seconds": ("cpu_seconds", "CPU time of rooms."),
    "memory_seconds": ("memory_byte_seconds", "Memory of rooms, times seconds awake."),
    "network_sent": ("network_sent_bytes", "Sent by rooms."),
    "network_received": ("network_received_bytes", "Received by rooms."),
}


class RoomCounts(NamedTuple):
    open: Mapping[tuple[str, str, str], int]  # by tenant, wall and state
    queued: Mapping[str, int]  # requests that wait for a room, by tenant
    reclaimed: Mapping[str, int]  # processes and rooms that the host's lack of memory has ended


def _room_gauges(counts: RoomCounts) -> list[Metric]:
    rooms = GaugeMetricFamily("sandroom_rooms", "Open rooms.", labels=["tenant", "wall", "state"])
    for labels, count in counts.open.items():
        rooms.add_metric(labels, count)
    queued = GaugeMetricFamily(
        "sandroom_queued", "Requests that wait for a room.", labels=["tenant"]
    )
    for tenant, count in counts.queued.items():
        queued.add_metric([tenant], count)
    reclaimed = CounterMetricFamily(
        "sandroom_memory_reclaims",
        "Processes and rooms that were ended because the host ran out of memory.",
        labels=["tenant"],
    )
    for tenant, count in counts.reclaimed.items():
        reclaimed.add_metric([tenant], count)
    return [rooms, queued, reclaimed]


def _storage_gauges(storage: Sequence[StorageUsage]) -> list[Metric]:
    stored = GaugeMetricFamily("sandroom_stored_bytes", "Stored now.", labels=["tenant", "kind"])
    quota = GaugeMetricFamily("sandroom_storage_quota_bytes", "The quota.", labels=["tenant"])
    for row in storage:
        for kind, size in row.kinds.items():
            stored.add_metric([row.tenant, kind], size)
        if row.quota:
            quota.add_metric([row.tenant], row.quota)
    return [stored, quota]


class Metrics:
    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)
        labels = ["tenant", "operation"]
        self._calls = Counter(
            "sandroom_calls", "Calls, by outcome.", [*labels, "outcome"], registry=self._registry
        )
        self._seconds = Histogram(
            "sandroom_call_seconds",
            "Time in calls.",
            labels,
            registry=self._registry,
            buckets=_BUCKETS,
        )
        self.loop_lag = Histogram(
            _LAG,
            "How late the event loop ran a timer, ten times a second.",
            registry=self._registry,
            buckets=(0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5),
        )

    def count_call(self, tenant: str, operation: str, outcome: str, seconds: float) -> None:
        self._calls.labels(tenant, operation, outcome).inc()
        self._seconds.labels(tenant, operation).observe(seconds)

    def render(
        self,
        tenant: str | None,
        rooms: RoomCounts,
        usage: Totals,
        storage: Sequence[StorageUsage],
        buffered: Mapping[str, int],
    ) -> bytes:
        """Gives one tenant's series in Prometheus's text format, or all series for None."""
        families = [*self._registry.collect(), *_room_gauges(rooms), *_storage_gauges(storage)]
        held = GaugeMetricFamily("sandroom_buffered_bytes", "Output in memory.", labels=["tenant"])
        for owner, size in buffered.items():
            held.add_metric([owner], size)
        families.append(held)
        for field, (name, text) in _USAGE.items():
            family = CounterMetricFamily(f"sandroom_{name}", text, labels=["tenant", "wall"])
            for labels, amounts in usage.items():
                family.add_metric(labels, amounts[AMOUNTS.index(field)])
            families.append(family)

        def collect() -> Iterator[Metric]:
            for shown in families:
                shown.samples = [
                    s for s in shown.samples if tenant in (None, s.labels.get("tenant"))
                ]
                yield shown

        return generate_latest(SimpleNamespace(collect=collect))
