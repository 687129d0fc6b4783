"""Works through a long list a slice at a time, so that the event loop serves others meanwhile.

A thread would not help: it holds the GIL for 5 ms at a time, and for the whole of a sort.
"""

import asyncio
import heapq
import itertools
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Any, TypeVar

T = TypeVar("T")
SLICE = 128  # items, each of which takes a few microseconds
_SORTED_SLICE = 1024


async def in_slices(items: Iterable[T], size: int = SLICE) -> AsyncIterator[list[T]]:
    """Yields the items in short lists. A generator does its work between the pauses."""
    remaining = iter(items)
    while some := list(itertools.islice(remaining, size)):
        yield some
        if len(some) == size:
            await asyncio.sleep(0)


async def list_in_slices(items: Iterable[T]) -> list[T]:
    return [item async for some in in_slices(items) for item in some]


async def sorted_in_slices(items: list[T], key: Callable[[T], Any]) -> list[T]:
    """Like `sorted`. A list that is in order already needs no merging."""
    runs: list[list[T]] = []
    async for some in in_slices(items, _SORTED_SLICE):
        some.sort(key=key)
        if runs and key(runs[-1][-1]) <= key(some[0]):
            runs[-1] += some
        else:
            runs.append(some)
    return runs[0] if len(runs) == 1 else await list_in_slices(heapq.merge(*runs, key=key))
