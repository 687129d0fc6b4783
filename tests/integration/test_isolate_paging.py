"""Isolates that were packed away behave as if they had not been."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from sandroom import Isolate, Limits
from sandroom.walls.isolate import paging

pytestmark = pytest.mark.family("isolate")

SETUP = "let n = 0, open; const next = () => ++n; const gate = new Promise((r) => (open = r)); 0"
USE = "open(next()); [await gate, next(), Math.random()]"


@pytest.fixture
def two_are_hot(monkeypatch):
    monkeypatch.setattr(paging, "_capacity", lambda: 2)


def is_packed(isolate):
    return isolate._runtime._paged._packed is not None


def test_state_gas_and_snapshots_are_the_same(two_are_hot):
    hot = Isolate(seed=1)
    hot.run(SETUP)
    expected = hot.run(USE)
    isolates = [Isolate(seed=1) for _ in range(6)]
    for isolate in isolates:
        isolate.run(SETUP)
    assert [is_packed(isolate) for isolate in isolates] == [True] * 4 + [False] * 2
    for isolate in [isolates[0].fork(), Isolate(snapshot=isolates[1].snapshot(), seed=1)]:
        assert isolate.run(USE).value[:2] == [1, 2]
    for cell in (isolate.run(USE) for isolate in isolates):
        assert (cell.value, cell.gas_used) == (expected.value, expected.gas_used)


def test_a_lost_isolate_does_not_get_its_packed_state_back(two_are_hot):
    first = Isolate(limits=Limits(memory="1MiB"))
    first.run("var kept = 1")
    _others = [Isolate(), Isolate()]
    assert is_packed(first) and first.run("new Uint8Array(9e6)").state_lost
    assert first.run("typeof kept").value == "undefined"


def test_threads_pack_each_others_isolates(two_are_hot):
    def count(_):
        with Isolate() as isolate:
            isolate.run(SETUP)
            return [isolate.run("next()").value for _ in range(40)]

    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(count, range(8))) == [list(range(1, 41))] * 8
