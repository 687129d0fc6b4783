"""A host that runs out of memory. The host is a small cgroup, whose limit is confirmed first.

EVERY_CASE=1 adds the cases in which the server races the kernel, which it can lose on a busy
machine. tests/unit has the same decisions on a simulated host.
"""

import os
import subprocess
import sys
from contextlib import ExitStack

import pytest
from support import eventually
from support.small_host import MIB, check_limits_follow_the_headroom, small_host, small_server

import sandroom
from sandroom import Limits, Room

# The processes start together, so that they are faster than any polling.
THREE_AT_ONCE = """import os, sys, time
if {lowers_score}:
    open("/proc/self/oom_score_adj", "w").write(open("/proc/1/oom_score_adj").read())
for _ in range(3):
    if not os.fork():
        kept = b"1" * (120 << 20)
        time.sleep(600)
os.wait()
os.kill(0, 9)"""


def new_room(stack, client, **options):
    return stack.enter_context(Room(client=client, **options))


def check_the_newcomer_gives_way(server, *, lowers_score):
    with ExitStack() as stack:
        token = server.token()
        a, b = new_room(stack, server.client(token)), new_room(stack, server.client())
        assert b.run("kept = b'1' * (250 << 20)").ok
        score = "int(open('/proc/self/oom_score_adj').read())"
        eventually(lambda: b.run(score).value < 640, 60)

        done = a.exec(["python3", "-c", THREE_AT_ONCE.format(lowers_score=lowers_score)])
        assert done.stopped_by == "host_memory"
        assert b.run("len(kept) >> 20").value == 250
        assert a.exec("true").ok
        events = server.http(token).get("/api/events", params={"room": a.id})
        assert "memory.reclaimed" in events.text
        assert "sandroom_memory_reclaims_total{" in server.http(token).get("/metrics").text


def check_an_isolate_gives_way(server):
    with ExitStack() as stack:
        b = new_room(stack, server.client())
        assert b.run("kept = b'1' * (250 << 20)").ok
        limits = Limits(memory="1GiB", gas="unlimited", timeout=600)
        a = new_room(stack, server.client(), wall="isolate", limits=limits)
        a.write_file("/workspace/note", "kept")
        grow = "const all = []; for (const a = new Uint8Array(4 << 20).fill(1); ; ) "
        cell = a.run(grow + "all.push(a.slice())")
        assert (cell.stopped_by, cell.state_lost) == ("host_memory", True)
        assert a.run("fs.readFileSync('/workspace/note', 'utf8')").value == "kept"
        assert b.run("len(kept) >> 20").value == 250


def check_files_give_way_only_when_needed(host, server):
    with ExitStack() as stack:
        client = server.client(server.token(queue_seconds=0.1))
        a = new_room(stack, client, limits=Limits(memory="1GiB"))
        eventually(lambda: host.read().headroom > 400 * MIB, 60)
        size = (host.read().headroom - 48 * MIB) // MIB
        assert a.exec(f"dd if=/dev/zero of=/tmp/large bs=1M count={size}").ok
        with pytest.raises(sandroom.TooManyRoomsError, match="too little free memory"):
            Room(client=client)

        b = new_room(stack, server.client())
        assert b.run("kept = []").ok and a.exec("test -s /tmp/large").ok
        while a.state != "closed" and (now := host.read()).headroom > now.reserve // 2 - 3 * MIB:
            assert b.run("kept.append(b'1' * (1 << 20))").ok
        eventually(lambda: a.state == "closed", 60)
        with pytest.raises(sandroom.RoomLostError, match="the host ran out of memory"):
            a.exec("true")
        eventually(lambda: host.read().headroom > 300 * MIB, 60)
        assert b.run("kept.append(b'1' * (100 << 20))").ok


def test_the_tenant_over_its_share_gives_way(needs_cgroups):
    with small_server() as (host, server):
        check_limits_follow_the_headroom(host, server)


def test_a_program_is_told_that_its_host_has_run_out(needs_cgroups):
    program = """import sandroom
from sandroom.rooms import isolate_room
isolate_room._MEMORY_WAIT = 0
with sandroom.Room() as room:
    print(room.exec(["python3", "-c", "b'1' * (400 << 20)"]).stopped_by, room.exec("true").ok)
with sandroom.Room(wall="isolate", limits=sandroom.Limits(memory="1GiB", gas="unlimited")) as room:
    print(room.run("new Uint8Array(400 << 20).length").stopped_by, room.run("1").ok)"""
    with Room(wall="isolate") as room:  # so that it is not compiled in the small cgroup
        assert room.run("1").ok
    with small_host(300 * MIB) as host:
        printed = subprocess.check_output([*host.prefix, sys.executable, "-c", program], text=True)
    assert printed.split() == ["host_memory", "True"] * 2


if os.environ.get("EVERY_CASE"):

    def test_the_server_keeps_up_with_fast_growth_isolates_and_files(needs_cgroups):
        with small_server() as (host, server):
            check_the_newcomer_gives_way(server, lowers_score=True)
            check_an_isolate_gives_way(server)
            check_files_give_way_only_when_needed(host, server)

    def test_it_does_so_too_if_the_server_may_make_no_cgroups(needs_cgroups):
        with small_server(SANDROOM_CGROUP="off") as (_, server):
            check_the_newcomer_gives_way(server, lowers_score=False)
