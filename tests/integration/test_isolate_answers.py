"""An isolate makes up no time, and no answer for a locale."""

import json
import subprocess
import time
from collections import Counter

import pytest
from support import PROGRAMS

from sandroom import Isolate, Limits

pytestmark = pytest.mark.family("isolate")

BUSY = "for (let i = 0; i < 2e6; i++);"


def milliseconds():
    return time.time_ns() // 1_000_000


def test_each_cell_starts_at_the_real_time():
    first = Isolate()
    fixed = Isolate(seed=1)
    assert fixed.run("Date.now()").value == 0
    first.run("Date.now()")
    for isolate in (first, first, first.fork(), Isolate(snapshot=fixed.snapshot(with_guest=False))):
        time.sleep(0.005)
        assert milliseconds() <= isolate.run("Date.now()").value <= milliseconds()


def test_the_default_clock_cannot_time_computing():
    code = f"""{{ const start = performance.now(); {BUSY}
        await new Promise((resolve) => setTimeout(resolve, 3)); performance.now() - start }}"""
    coarse = Isolate().run(code).value
    assert 2 < coarse < 4.2 < Isolate(clock="real").run(code).value


def test_the_default_clock_ends_a_loop_that_watches_it_and_never_goes_back():
    isolate = Isolate()
    assert isolate.run("const end = Date.now() + 3; while (Date.now() < end);").ok
    readings = [isolate.run("performance.now()").value for _ in range(50)]
    assert readings == sorted(set(readings))


def test_files_and_first_folders_have_the_isolates_time():
    before = milliseconds()
    isolate, fixed = Isolate(), Isolate(clock=5)
    isolate.write_file("by-host", "")
    isolate.run("fs.writeFileSync('by-cell', '')")
    times = [round(file.modified * 1000) for file in isolate.list_files("/", recursive=True)]
    assert len(times) == 4 and before <= min(times) <= max(times) <= milliseconds()
    assert {file.modified for file in fixed.list_files("/")} == {5}


def test_copies_draw_their_own_random_numbers():
    original = Isolate()
    original.run("const { random } = Math; random()")
    stored = original.snapshot(with_guest=False)
    copies = [original, original.fork(), Isolate(snapshot=stored), Isolate(snapshot=stored)]
    assert len({isolate.run("random()").value for isolate in copies}) == 4


def test_whatever_takes_a_locale_gives_nodes_answer_or_a_range_error():
    source = (PROGRAMS / "isolate_locales.js").read_text()
    code = f"{source}\nJSON.stringify(localeCalls({(rounds := 172)}))"
    node = subprocess.run(
        ["env", "TZ=UTC", "LC_ALL=en_US.UTF-8", "node", "-p", code], capture_output=True, check=True
    )
    cell = Isolate(limits=Limits(timeout="unlimited")).run(code)
    answered = Counter()
    for ours, nodes in zip(json.loads(cell.value), json.loads(node.stdout), strict=True):
        if ours[-1] != {"threw": "RangeError"}:
            assert ours == nodes
            answered[ours[0]] += 1
    assert len(answered) == 13 and min(answered.values()) > rounds / 5


@pytest.mark.parametrize(
    ("code", "named"),
    [
        ("(1234.5).toLocaleString('th-TH')", "th-TH"),
        ("[1234n].toLocaleString(['fa', 'en'])", "locale fa"),
        ("new Date().toLocaleString('en-US', { timeZone: 'Mars/Olympus' })", "Mars/Olympus"),
        ("new Date().toLocaleString('en', { timeZone: 'constructor' })", "constructor"),
        ("new Date().toLocaleString('en', Object.create({ calendar: 'hebrew' }))", "hebrew"),
        ("new Date(5e12).toLocaleString('en', { timeZone: 'Europe/Paris' })", "2128"),
        ("'i'.toLocaleUpperCase('tr')", "locale tr"),
        ("'語'.localeCompare('本', 'ko')", "語"),
        ("new Intl.DateTimeFormat().formatRange(0, 1)", "ranges"),
    ],
)
def test_the_error_names_what_is_unknown(code, named):
    error = Isolate().run(code).error
    assert error.name == "RangeError" and named in error.message


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("(1234.5).toLocaleString()", "1,234.5"),
        ("(1234.5).toLocaleString('de-DE')", "1.234,5"),
        ("(1234.5).toLocaleString('en-US', { style: 'currency', currency: 'USD' })", "$1,234.50"),
        ("Intl.NumberFormat('en', { notation: 'compact' }).format(1234567)", "1.2M"),
        ("new Date(0).toLocaleString()", "1/1/1970, 12:00:00 AM"),
        ("new Date(0).toLocaleString('ja-JP', { timeZone: 'Asia/Tokyo' })", "1970/1/1 9:00:00"),
        ("new Date(0).toLocaleTimeString('en-US', { hour12: false })", "00:00:00"),
        ("new Date(0).toLocaleTimeString('en-GB', { hour12: true })", "12:00:00 am"),
        ("new Date(0).toLocaleString('default', { month: 'long' })", "January"),
        ("(1234.5).toLocaleString(['default', 'de'])", "1.234,5"),
        ("'i'.toLocaleUpperCase('default')", "I"),
        ("Intl.DateTimeFormat().resolvedOptions().timeZone", "UTC"),
        ("[...'bÉaZ'].sort((a, b) => a.localeCompare(b)).join('')", "abÉZ"),
        ("[...'äza'].sort(new Intl.Collator('sv').compare).join('')", "azä"),
        ("new Intl.RelativeTimeFormat('fr', { numeric: 'auto' }).format(-1, 'day')", "hier"),
        ("const Intl = 1, Map = 2; (0.5).toLocaleString('de', { style: 'percent' })", "50\xa0%"),
    ],
)
def test_the_usual_calls_are_answered(code, expected):
    assert Isolate(limits=Limits(gas=10_000_000, memory="4MiB")).run(code).value == expected
