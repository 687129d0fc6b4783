"""Merging keeps a chain of any length shallow, at a cost that follows what was written."""

import random

import pytest

from sandroom.rooms.snapshots.merging import next_merge, weight

SMALL, LARGE = weight(100, 4), weight(200 << 20, 10_000)
CHAINS = {
    "equal": lambda rng, step: SMALL,
    "random": lambda rng, step: weight(int(2 ** rng.uniform(0, 28))),
    "growing": lambda rng, step: weight(step << 14),
    "shrinking": lambda rng, step: weight(int(2 ** (40 - step % 400 / 10))),
}


@pytest.mark.parametrize("kind", CHAINS)
def test_a_long_chain_stays_shallow_and_is_copied_a_few_times(kind):
    rng, stack, written, copied = random.Random(0), [], 0, 0
    for step in range(1100):
        stack.append(CHAINS[kind](rng, step))
        written += stack[-1]
        while pile := next_merge(stack, 0):
            copied += sum(stack[pile])
            stack[pile] = [sum(stack[pile])]  # the worst case, in which nothing is overwritten
        assert len(stack) <= (30 if kind == "equal" else 96)
    assert copied < 8 * written


def test_a_small_change_never_pays_for_large_layers():
    assert next_merge([LARGE] * 7 + [SMALL], 0) is None
    assert next_merge([SMALL, LARGE] + [SMALL] * 8, 0) == slice(2, 10)
    assert next_merge([LARGE] * 8, 0) == slice(0, 8)


def test_shared_layers_are_merged_only_when_the_stack_is_too_deep():
    assert next_merge([SMALL] * 96, 95) is None
    assert next_merge([LARGE] * 10 + [SMALL] * 87, 96) == slice(10, 44)
