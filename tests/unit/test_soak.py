"""The soak's verdicts, which must be able to fail."""

import time
from random import Random

import pytest
from support.soak import faults, holdings
from support.soak.excuses import FULL_DISK, KILL, RESTART, Excuses, codes_of
from support.soak.run import Run  # noqa: F401 (so that CI notices a name that it has lost)
from support.soak.writers import check

from sandroom import ConnectionLostError


@pytest.mark.parametrize(
    ("struck", "promises", "may_be_lost"),
    [
        ({RESTART}, {}, False),
        ({FULL_DISK}, {}, False),
        ({KILL}, {}, True),
        ({RESTART, FULL_DISK}, {}, True),
        ({RESTART}, {"is_saved": False}, True),
        ({RESTART, KILL, FULL_DISK}, {"is_kept": True}, False),
    ],
)
def test_a_fault_excuses_a_lost_room_only_where_the_manual_does(struck, promises, may_be_lost):
    window = (excuses := Excuses()).open(struck)
    window.began = window.ended = time.time() - 100
    allowed = excuses.allowed_since(window.began - 1, **promises)
    assert ("room_lost" in allowed) == may_be_lost and "wrong_result" not in allowed
    assert not excuses.allowed_since(window.ended + 1, **promises)


def test_a_failed_close_hides_no_wrong_result():
    error = ConnectionLostError("It may or may not have run.")
    error.__context__ = AssertionError()
    assert codes_of(error) == {"connection_lost", "wrong_result"}


@pytest.mark.parametrize("found", [[1], [1, 3, 3], [3, 1], [1, 3, 4]])
def test_a_write_that_is_lost_repeated_or_invented_is_found(found):
    check([1, 3], {1, 3}, 3)
    check([1, 2, 3], {1, 3}, 3)
    with pytest.raises(AssertionError):
        check(found, {1, 3}, 3)


def test_growth_is_a_leak_and_names_what_is_new():
    before = {"processes": ["a"], "mounts": ["b"], holdings.MEMORY: 100}
    after = {"processes": ["a", "c"], "mounts": [], holdings.MEMORY: 120}
    assert holdings.grown(before, after, judges_memory=False).keys() == {"processes"}
    leaks = holdings.grown(before, after, judges_memory=True)
    assert "'c'" in leaks["processes"] and holdings.MEMORY in leaks


def test_a_seed_gives_every_fault_in_the_same_order():
    chosen = faults.schedule(Random(1), len(faults.FAULTS))
    assert set(chosen) == set(faults.FAULTS) and chosen == faults.schedule(Random(1), len(chosen))
