"""The benchmark's arithmetic, and its rate cards."""

import pytest
from msgspec.structs import replace
from support import PROJECT

from sandroom import InvalidRequestError, Usage
from sandroom.api.metering import GIB, RateCard
from sandroom.verify.bench.cost import IdleResources
from sandroom.verify.bench.rows import growth
from sandroom.verify.bench.trial import Attempt, percentile, summarize, with_retries

RATES = PROJECT / "tests/formats/rates-v1.toml"
CARD = RateCard.load(RATES)
# Compute: 1 for the room + 1 h * 2 + 0.5 h * 4 + 2 GiB h * 8 = 21. Network: 0.75 GiB * 16 = 12.
ROOM = Usage(
    awake_seconds=3600,
    cpu_seconds=1800,
    memory_seconds=2 * GIB * 3600,
    peak_memory=3 * GIB,
    disk_bytes=GIB,
    network_sent=GIB // 4,
    network_received=GIB // 2,
)
GOOD = Attempt(ready=3, accepted=4, usage=[ROOM])
BAD = Attempt(ready=1, failure="wrong", queued=0.5, usage=[ROOM])


def test_percentiles_are_by_nearest_rank():
    assert [percentile([50, 15, 40, 20, 35], p) for p in (5, 30, 40, 50, 100)] == [
        15,
        20,
        20,
        35,
        50,
    ]
    assert [percentile(range(1, 101), p) for p in (7, 95)] == [7, 95]
    with pytest.raises(InvalidRequestError):
        percentile([], 50)


def test_each_amount_falls_in_one_part():
    with_database = replace(GOOD, usage=[ROOM, ROOM])
    found = summarize(
        [[with_database], [BAD, GOOD], [BAD, BAD]], 9, CARD, IdleResources(2, 4 * GIB)
    )
    assert found.cost.hours == 2  # 3 tasks, at 1.5 an hour
    assert found.cost.parts == {
        "compute": 63,
        "network": 36,
        "retries": 99,
        "idle_pool": 12,
        "storage": 40,
        "control_plane": 14,
        "maintenance": 22,
    }
    assert (found.cost.total, found.cost.shared, found.cost_per_accepted) == (286, 88, 143)
    assert (found.ready, found.accepted, found.queued) == ([3, 1, 1], [4, 4], [0, 0.5, 1])
    assert found.failures == ["wrong"] * 3


def test_what_cannot_be_measured_comes_from_the_card_or_is_flagged():
    cost = summarize([[GOOD]] * 3, 9, CARD, IdleResources()).cost
    assert (cost.parts["idle_pool"], cost.parts["storage"], cost.notes) == (60, 1000, [])
    silent = replace(CARD, tasks_per_hour=None, spare_rooms=None, stored_gib=None)
    cost = summarize([[GOOD]], 1800, silent, IdleResources()).cost
    assert cost.shared == 9  # half an hour of 7 + 11
    assert all(key in str(cost.notes) for key in ("tasks_per_hour", "spare_rooms", "stored_gib"))


def test_retries_stop_at_the_first_accepted_result():
    outcomes = iter([BAD, GOOD, BAD])
    assert with_retries(lambda _: next(outcomes), 0, 5) == [BAD, GOOD]


@pytest.mark.parametrize(
    "line",
    [
        "cpu_hour = -1",
        'room = "1"',
        "maintenance_hour = nan",
        "tasks_per_hour = 0",
        "cpu_hours = 1",
    ],
)
def test_a_malformed_card_names_the_key(tmp_path, line):
    (tmp_path / "rates.toml").write_text(line)
    with pytest.raises(InvalidRequestError, match=line.split()[0]):
        RateCard.load(tmp_path / "rates.toml")


@pytest.mark.parametrize(
    ("large", "verdict"), [((1, 50), "linear"), ((10, 50), "MISSED"), ((1, 500), "MISSED")]
)
def test_the_growth_row_misses_a_square_in_time_or_memory(large, verdict):
    assert growth.describe("job", 1, growth.Cost(0.1, 5), growth.Cost(*large)).endswith(verdict)
