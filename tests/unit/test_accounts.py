"""How tenants share a server's event loop and its memory."""

import asyncio

from sandroom.api.slices import current_account
from sandroom.api.tenants import TenantPolicy
from sandroom.rooms.features.processes import OutputBuffer
from sandroom.server.middleware.accounts import TenantAccount
from sandroom.server.middleware.scheduler import Scheduler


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
    reset = current_account.set(account)
    buffers = [OutputBuffer(8000) for _ in range(4)]
    current_account.reset(reset)
    for buffer in buffers:
        buffer.append("stdout", b"a" * 7000 + b"end", None)
        assert account.held <= 10_000
    assert all(it.read(0)[0][-1][1].endswith(b"end") for it in buffers)
    assert 0 < sum(it.end - it.start for it in buffers) <= 10_000
    del buffers, buffer
    assert account.held == 0 and not account.holds
