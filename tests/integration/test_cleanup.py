"""No clean-up is lost to an error, a cancel or Ctrl-C, and none fails in silence."""

import asyncio
import sys

import pytest
from support import eventually, must

import sandroom
from sandroom import Network, Room
from sandroom.api.operations import rooms as ops
from sandroom.api.operations import snapshots as snapshot_ops
from sandroom.rooms.doors.proxy import ProxyDoor
from sandroom.rooms.pool import Pool
from sandroom.sdk.transport.embedded import embedded


def live(room):
    return embedded().wiring.registry.find("local", room.id)


async def fail(*_):
    raise OSError("made to fail")


@pytest.mark.parametrize("step", ["door", "wall"])
def test_an_error_in_teardown_is_logged_and_the_place_is_given_back(restart, caplog, step):
    restart(max_rooms=1)
    room = Room()
    instance = live(room).opened.room.instance
    if step == "door":
        live(room)._doors.append(fail)
    else:
        destroy = instance.destroy

        async def destroy_and_fail():
            await fail(await destroy())

        instance.destroy = destroy_and_fail
    room.close()
    assert f"{room.id} failed: made to fail" in caplog.text and instance.connection.failure
    assert sandroom.events(room=room.id)[-1].type == "room.closed"
    Room().close()


def test_a_state_listener_that_fails_stops_no_transition(restart, caplog):
    restart(max_rooms=1)
    room = Room()
    inner, heard = live(room), []
    instance = inner.opened.room.instance

    def listen_and_fail(_, state):
        heard.append((state, bool(inner.why_closed)))
        raise OSError("made to fail")

    inner._on_state = listen_and_fail
    room.sleep()
    assert room.exec("true").ok
    room.close()
    assert heard == [("sleeping", False), ("running", False), ("closed", True)]
    assert f"{room.id} failed: made to fail" in caplog.text and instance.connection.failure
    Room().close()


async def let_tasks_run():
    """Counts turns of the loop, since a timer on a busy machine can be due after the first one."""
    for _ in range(20):
        await asyncio.sleep(0)


class SlowWall:
    """Stands in for a wall whose rooms are torn down when the test says so."""

    short_command_seconds = 0

    def __init__(self):
        self.may_finish, self.started, self.destroyed = asyncio.Event(), 0, 0

    async def start(self, _):
        self.started += 1
        return self

    async def wait_in_pool(self):
        pass

    async def destroy(self):
        await self.may_finish.wait()
        self.destroyed += 1


class Request:
    mounts, disk_name, volumes = (), None, ()

    def __init__(self, tenant=""):
        self.cgroup_tenant = tenant


def test_spares_are_bounded_and_one_tenant_cannot_push_out_anothers():
    async def spares_after(tenants):
        pool = Pool(wall := SlowWall(), 1)
        wall.may_finish.set()
        for request in map(Request, tenants):
            await pool.take(request), await pool.take(request)
            await let_tasks_run()
        return wall.started - 2 * len(tenants) - wall.destroyed

    assert asyncio.run(spares_after(["quiet", *["busy"] * 40])) == 1 + 8
    assert asyncio.run(spares_after([str(n) for n in range(40)])) == 32


def test_cancelling_a_drop_of_the_pool_cancels_no_teardown():
    async def scenario():
        pool, request = Pool(wall := SlowWall(), 2), Request()
        await pool.take(request), await pool.take(request)
        await let_tasks_run()
        dropping = asyncio.create_task(pool.drop(lambda _: True))
        await let_tasks_run()
        dropping.cancel()
        await let_tasks_run()
        wall.may_finish.set()
        await let_tasks_run()
        return wall.started, wall.destroyed

    assert asyncio.run(scenario()) == (4, 2)


def test_a_failure_in_the_pool_is_logged(caplog):
    async def scenario():
        pool, request = Pool(wall := SlowWall(), 1), Request()
        wall.wait_in_pool = fail
        wall.may_finish.set()
        await pool.take(request), await pool.take(request)
        await let_tasks_run()
        return wall.destroyed

    assert asyncio.run(scenario()) == 1 and "spare room failed: made to fail" in caplog.text


# Python raises KeyboardInterrupt as a function starts, or once a C function has returned.
# This raises it at each of those points in turn.
INTERRUPTED_STARTS = """
import itertools, sys, time, sandroom
from sandroom.sdk.transport.embedded import embedded

def interrupt_at(number):
    points = itertools.count()
    def profile(frame, event, _):
        if event in ("call", "c_return") and next(points) == number:
            raise KeyboardInterrupt
    return profile

sandroom.Room().close()
for number in itertools.count():
    try:
        sys.setprofile(interrupt_at(number))
        room = sandroom.Room()
    except KeyboardInterrupt:
        continue
    sys.setprofile(None)
    room.close()
    break
deadline = time.monotonic() + 20
while (left := embedded().wiring.registry.rooms(None)) and time.monotonic() < deadline:
    time.sleep(0.05)
print(number, len(left))
"""


def test_ctrl_c_at_any_point_of_a_start_leaves_no_room():
    points, left = map(int, must(sys.executable, "-c", INTERRUPTED_STARTS).split())
    assert points > 30 and left == 0


@pytest.mark.parametrize(
    ("make_operation", "is_left"),
    [
        (
            lambda room: ops.Spawn(room=room.id, command="sleep 600"),
            lambda room: any(process.exit_code is None for process in room.processes()),
        ),
        (
            lambda room: snapshot_ops.TakeSnapshot(room=room.id),
            lambda room: any(each.room == room.id for each in sandroom.snapshots()),
        ),
    ],
    ids=["spawn", "snapshot"],
)
def test_what_a_call_made_is_undone_if_its_reply_comes_too_late(room, make_operation, is_left):
    replies = []
    call = embedded().prepare(make_operation(room), replies.append, False)
    call.start()
    assert eventually(lambda: replies)[0][0] == "result" and is_left(room)
    call.abandon()
    eventually(lambda: not is_left(room))


def test_a_failed_set_network_is_not_recorded(room, servers, monkeypatch):
    rules = Network([servers.start().rule])
    with monkeypatch.context() as patch:
        patch.setattr(ProxyDoor, "_open", fail)
        with pytest.raises(Exception, match="made to fail"):
            room.set_network(rules)
    assert live(room).spec.network is None
    room.set_network(rules)
    assert live(room).spec.network == rules
