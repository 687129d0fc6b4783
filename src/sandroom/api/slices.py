"""Does long work a slice at a time, so that the event loop serves others meanwhile.

A thread seldom helps: it holds the GIL for the whole of a sort, or of any other call into C.
On a server, the work is charged to the tenant that asked for it.
"""

import asyncio
import heapq
import itertools
from collections.abc import AsyncIterator, Callable, Generator, Iterable
from contextvars import ContextVar
from typing import Any, Protocol, TypeVar

T = TypeVar("T")
Steps = Generator[None, None, T]  # work that yields where it may be paused, and returns its result
SLICE = 128  # items, each of which takes a few microseconds
_SORTED_SLICE = 1024


class Hold(Protocol):
    """Memory that counts against a tenant's `max_buffered`. Once closed, it counts nothing."""

    size: int

    def add(self, size: int) -> None:
        """Counts more bytes, or fewer. That may evict any of the tenant's holds, even this one."""

    def close(self) -> None: ...


class Account(Protocol):
    """A tenant's share of a server process. See server/middleware/accounts.py."""

    launches: asyncio.Semaphore  # is held while one of its rooms starts
    quick_launches: asyncio.Semaphore  # in place of that, for a start of a few milliseconds

    @property
    def has_turn(self) -> bool: ...

    async def next_turn(self) -> None: ...

    def call_in_turn(self, callback: Callable[[], object]) -> None: ...

    def hold(self, on_evict: Callable[[], object], *, can_shrink: bool = False) -> Hold:
        """`on_evict` is called when the tenant holds too much. It must shrink or close the hold."""


current_account: ContextVar[Account | None] = ContextVar("current_account", default=None)
current_hold: ContextVar[Hold | None] = ContextVar("current_hold", default=None)  # a call's own


async def give_way() -> None:
    """Lets other work run, unless this tenant's turn has only just begun."""
    if not (account := current_account.get()):
        await asyncio.sleep(0)
    elif not account.has_turn:
        await account.next_turn()


async def run_in_steps(steps: Steps[T]) -> T:
    while True:
        try:
            next(steps)
        except StopIteration as end:
            result: T = end.value
            return result
        await give_way()


def run_at_once(steps: Steps[T]) -> T:
    while True:
        try:
            next(steps)
        except StopIteration as end:
            result: T = end.value
            return result


async def in_slices(items: Iterable[T], size: int = SLICE) -> AsyncIterator[list[T]]:
    """Yields the items in short lists. A generator does its work between the pauses."""
    remaining = iter(items)
    while some := list(itertools.islice(remaining, size)):
        yield some
        if len(some) == size:
            await give_way()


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
