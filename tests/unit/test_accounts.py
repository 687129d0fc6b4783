"""How tenants share a server's event loop and its memory."""

import asyncio
import itertools
from types import SimpleNamespace

import pytest

from sandroom.api.capture import Capture
from sandroom.api.slices import current_account, run_at_once
from sandroom.api.tenants import TenantPolicy
from sandroom.rooms.features.processes import OutputBuffer
from sandroom.server.middleware.accounts import TenantAccount
from sandroom.server.middleware.scheduler import Scheduler


@pytest.fixture(autouse=True)
def steady_clock(monkeypatch):
    """A hold's age decides what is evicted, so a pause of this process must not count."""
    ticks = itertools.count()
    clock = SimpleNamespace(monotonic=lambda: next(ticks) / 1e6)
    monkeypatch.setattr("sandroom.server.middleware.accounts.time", clock)


def test_tenants_take_turns_and_other_work_runs_between_them():
    async def main():
        scheduler, order = Scheduler(), []
        busy, quiet = TenantAccount("busy", scheduler), TenantAccount("quiet", scheduler)

        async def work(account, name):
            await account.next_turn()
            order.append(name)

        jobs = [asyncio.create_task(work(busy, number)) for number in range(5)]
        jobs.append(asyncio.create_task(work(quiet, "quiet")))
        await asyncio.sleep(0)
        jobs.pop(2).cancel()
        while not all(job.done() for job in jobs):
            before = len(order)
            await asyncio.sleep(0)
            assert len(order) <= before + 1
        return order

    assert asyncio.run(main()) == [0, "quiet", 1, 3, 4]


def test_a_turn_runs_as_the_tenant_that_asked_for_it():
    async def main():
        scheduler, seen = Scheduler(), asyncio.Queue()
        accounts = [TenantAccount(name, scheduler) for name in "ab"]
        for account in accounts:
            current_account.set(account)
            account.call_in_turn(lambda: seen.put_nowait(current_account.get()))
        assert [await seen.get() for _ in accounts] == accounts

    asyncio.run(main())


def buffers_of(account, count, limit):
    reset = current_account.set(account)
    buffers = [OutputBuffer(limit) for _ in range(count)]
    current_account.reset(reset)
    return buffers


def limited(size):
    account = TenantAccount("acme", Scheduler())
    account.follow(TenantPolicy(max_buffered=size))
    return account


def test_what_has_stalled_is_evicted_before_what_moves():
    account = limited(100)
    holds = {name: account.hold(lambda name=name: holds[name].close()) for name in "abc"}
    holds["a"].add(30)
    holds["b"].add(60)
    holds["a"].last_used -= 1e6
    holds["c"].add(20)
    holds["a"].add(5)  # it is closed
    assert [hold.size for hold in holds.values()] == [0, 60, 20] and account.held == 80


def test_processes_share_the_bound_and_keep_their_latest_output():
    account = limited(10_000)
    buffers = buffers_of(account, 4, 8000)
    for buffer in buffers:
        buffer.append("stdout", b"a" * 7000 + b"end", None)
        assert account.held <= 10_000
    assert all(it.read(0)[0][-1][1].endswith(b"end") for it in buffers)
    assert 0 < sum(it.end - it.start for it in buffers) <= 10_000
    del buffers, buffer
    assert account.held == 0 and not account.holds


def test_the_old_output_of_many_processes_makes_way_for_a_call():
    account = limited(1_000_000)
    buffers = buffers_of(account, 1000, 1000)
    for buffer in buffers:
        buffer.append("stdout", b"a" * 800, None)
    call = account.hold(lambda: call.close())
    call.add(700_000)
    assert call.size == 700_000 and account.held <= 1_000_000
    call.add(200_000)  # which would leave the processes less than their share
    assert call.size == 0 and account.held > 150_000


def test_output_under_backpressure_is_kept_until_it_is_read_or_marked_as_lost():
    account = limited(10_000)
    waiting, chatty, stalled = buffers_of(account, 3, 100_000)
    waiting.append("stdout", b"a" * 1000 + b"b" * 3000, 0)
    waiting.keep_from(1000)
    for _ in range(20):
        chatty.append("stdout", b"c" * 2000, None)
    assert waiting.read(1000)[0] == [("stdout", b"b" * 3000)] and not waiting.lost_until
    stalled.append("stdout", b"d" * 9000, 0)
    assert (stalled.lost_until, waiting.lost_until) == (9000, 0) and account.held <= 10_000


def test_a_result_has_no_gap_if_output_is_evicted_as_it_is_joined():
    account = limited(10_000)
    (buffer,) = buffers_of(account, 1, 10_000)
    for number in range(20):
        buffer.append(("stdout", "stderr")[number % 2], b"%02d" % number * 100, None)
    whole, steps = run_at_once(buffer.joined()), buffer.joined()
    next(steps)
    account.hold(lambda: None).add(7000)
    assert buffer.start and run_at_once(steps) == whole


def test_a_command_counts_only_while_it_runs():
    account = limited(10_000)
    capture = Capture(100, hold=account.hold(lambda: None))
    capture(1, b"a" * 150)
    assert account.held == 100
    capture.release_hold()
    capture(2, b"late")
    assert account.held == 0
