"""A room's readings over time stay few, and keep their peaks and their CPU time."""

import itertools

import pytest

from sandroom.rooms.usage import UsageHistory


def test_old_readings_are_merged_and_lose_no_peak():
    history, last = UsageHistory(), 10_000
    for second in range(1, last + 1):
        is_busy = second == 100
        history.add(second, 1, 0.5 * is_busy, 900 if is_busy else 1, second)
    samples = history.samples
    ends = [0, *(sample.time for sample in samples)]
    spans = [end - start for start, end in itertools.pairwise(ends)]
    assert len(samples) < 700 and spans[-64:] == [1] * 64
    assert all(span <= max((last - end) / 64, 1) for span, end in zip(spans, ends[1:], strict=True))
    ((peak, span),) = [pair for pair in zip(samples, spans, strict=True) if pair[0].memory > 1]
    assert peak.memory == 900 and peak.cpus * span == pytest.approx(0.5)
    assert peak.time - span < 100 <= peak.time == peak.disk_bytes
