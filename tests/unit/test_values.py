"""The tagged JSON in which values leave a room. No room starts here."""

import asyncio
import json
import math
from collections import OrderedDict
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandroom.api import tagged, wire
from sandroom.api.results import Cell

BERLIN = ZoneInfo("Europe/Berlin")
ZONES = st.sampled_from([None, UTC, timezone(timedelta(minutes=-210))])
SCALARS = st.one_of(
    *(st.none(), st.booleans(), st.integers(), st.floats(allow_nan=False), st.binary()),
    *(st.text(st.characters(), max_size=4), st.just(tagged.TAG), st.uuids(), st.fractions()),
    *(st.dates(), st.times(timezones=ZONES), st.datetimes(timezones=ZONES), st.timedeltas()),
    *(st.decimals(allow_nan=False), st.complex_numbers(allow_nan=False)),
)
KEYS = st.recursive(SCALARS, lambda key: st.tuples(key, key) | st.frozensets(key), max_leaves=3)
VALUES = st.recursive(
    SCALARS | st.sets(KEYS, max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)


def crossed(value):
    """As from a room to a server, and from there to a client."""
    sent = json.dumps(tagged.encode({"value": value}), allow_nan=False)
    value = tagged.decode(json.loads(sent))["value"]
    cell = Cell(exit_code=0, stdout_bytes=b"", stderr_bytes=b"", seconds=0, value=value)
    return wire.result_from(
        Cell, *wire.read_message(wire.dumps(asyncio.run(wire.reply_of(cell))))
    ).value


def read(kind, content):
    return tagged.loads(json.dumps(tagged.tag(kind, content)))


@given(VALUES)
def test_a_value_comes_back_equal_and_of_its_type(value):
    back = crossed(value)
    assert back == value and type(back) is type(value)


@pytest.mark.parametrize(
    "value",
    [
        [math.nan, -0.0, -math.inf, 1.0, True, Decimal("1.10"), Decimal("NaN"), Fraction(1, 3)],
        [datetime(2024, 10, 27, 2, 30, tzinfo=BERLIN, fold=fold) for fold in (0, 1)],
        datetime(2024, 3, 31, 2, 30, tzinfo=BERLIN),  # the clocks skipped this hour
        [time(1, tzinfo=BERLIN), timedelta.min, timedelta.max, timedelta(microseconds=-1)],
        {"1": 0, 1: 1, None: 2, (1, ("a",)): 3, date.min: 4, "\ud83d": "\udc00"},
        {tagged.TAG: ["bytes", ""]},
        [{tagged.TAG: ["bytes", ""]}, b""],
    ],
)
def test_what_equality_would_miss_is_kept_too(value):
    assert repr(crossed(value)) == repr(value)


def test_an_integer_may_have_any_length():
    assert crossed([-(7**20_000), 2**4095 - 1]) == [-(7**20_000), 2**4095 - 1]


def test_what_json_holds_gets_no_tags():
    value = OrderedDict(a=(1, 2.5), b=2**80)
    assert tagged.encode({"value": value}) == {"value": {"a": [1, 2.5], "b": 2**80}}


def test_a_value_that_holds_one_part_many_times_is_bounded():
    value = []
    for _ in range(60):
        value = [value, value]
    with pytest.raises(tagged.TooLarge):
        tagged.encode({"value": value}, 1000)


KINDS = """bigint number bytes text complex date time datetime timedelta decimal fraction uuid
    set frozenset map entries pickle"""
TEXTS = st.text('0123456789-+:.TZPDSe/[]j"', max_size=24) | st.text(max_size=4)
FORGED = st.recursive(
    st.none() | st.integers() | TEXTS,
    lambda inner: (
        st.lists(inner, max_size=3) | st.builds(tagged.tag, st.sampled_from(KINDS.split()), inner)
    ),
    max_leaves=6,
)


@given(st.sampled_from(KINDS.split()), FORGED)
def test_a_forged_tag_is_a_value_error_or_a_value_that_can_be_passed_on(kind, content):
    value = None
    with suppress(ValueError):
        value = read(kind, content)
    assert type(crossed(value)) is type(value)


@pytest.mark.parametrize(
    ("kind", "content"),
    [("pickle", ""), ("fraction", "1e999999999"), ("fraction", "1/0"), ("text", "[]"), ("set", 1)],
)
def test_a_malformed_tag_is_refused(kind, content):
    with pytest.raises(ValueError, match="malformed"):
        read(kind, content)


@pytest.mark.parametrize("name", ["Mars/Olympus", "../zoneinfo/UTC", "/usr/share/zoneinfo/UTC"])
def test_a_zone_that_is_not_listed_keeps_only_its_offset(name):
    assert read("datetime", "2024-01-01T00:00+00:00[UTC]").tzinfo == ZoneInfo("UTC")
    assert read("datetime", f"2024-01-01T00:00+00:00[{name}]").tzinfo is UTC


def test_keys_that_collide_cannot_hold_the_host(monkeypatch):
    monkeypatch.setattr(tagged, "_DECODING_SECONDS", 0.05)
    with pytest.raises(tagged.TooLarge):
        read("set", [n * (2**61 - 1) for n in range(50_000)])
