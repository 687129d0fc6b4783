import itertools
import time

import pytest
from support import eventually
from support.walls import wall_of

import sandroom
from sandroom import Limits, Room

ALLOCATE = "x = b'1' * (400 << 20)"
HOLD = "; import time; time.sleep(60)"  # without a cgroup, a poller has to see it


@pytest.mark.cgroup_v2(as_root=True)
@pytest.mark.vm_sample
def test_memory_stops_a_command_and_the_room_goes_on():
    with Room() as roomy:
        assert roomy.exec(["python", "-c", ALLOCATE]).ok
    with Room(limits=Limits(memory="128MiB")) as room:
        assert room.enforced.memory == 128 << 20
        assert room.exec(["python", "-c", ALLOCATE + HOLD]).stopped_by == "memory"
        assert room.exec("exit 1").stopped_by is None
        cell = room.run(ALLOCATE + HOLD)
        assert (cell.stopped_by, cell.state_lost) == ("memory", True)
        assert room.run("1").value == 1


@pytest.mark.cgroup_v2
def test_files_do_not_use_up_memory_or_add_to_it():
    too_much = ["python", "-c", "x = b'1' * (200 << 20)" + HOLD]
    with Room(limits=Limits(memory="128MiB", disk="512MiB")) as room:
        assert room.exec("head -c 300M /dev/zero > big").ok
        assert room.exec(["python", "-c", "x = b'1' * (64 << 20)"]).ok
        assert room.exec(too_much).stopped_by == "memory"
        room.exec("rm big; sleep 0.5")
        assert room.exec(too_much).stopped_by == "memory"


@pytest.mark.vm_sample
@pytest.mark.parametrize("folder", ["/workspace", "/tmp", "/dev/shm", "/home/user", "/opt/venv"])
def test_one_disk_limit_covers_every_writable_folder(folder):
    with Room(limits=Limits(disk="8MiB")) as room:
        assert room.exec("head -c 6M /dev/zero > /var/tmp/first").ok
        assert "No space" in room.exec(f"head -c 6M /dev/zero > {folder}/second").stderr
        with pytest.raises(sandroom.DiskFullError):
            room.write_file("more", bytes(1 << 20))
        assert room.exec("rm /var/tmp/first && echo x > small").ok


@pytest.mark.needs("limits_inodes")
def test_inodes_are_limited_and_dev_is_read_only():
    with Room(limits=Limits(disk="1MiB")) as room:
        assert "No space" in room.exec("seq 5000 | xargs touch").stderr
        assert not room.exec("touch /dev/x").ok


@pytest.mark.cgroup_v2(as_root=True)
@pytest.mark.vm_sample
def test_processes_are_limited():
    count = """
import os, time
made = 0
try:
    while made < 50:
        if not os.fork():
            time.sleep(600); os._exit(0)
        made += 1
except BlockingIOError:
    print(made)"""
    with Room(limits=Limits(processes=10)) as room:
        made = 9 if wall_of(room.enforced.wall).counts_first_process else 10
        assert room.exec(["python", "-c", count]).stdout == f"{made}\n"


def test_a_room_full_of_spinners_is_stopped_and_its_neighbour_answers(room, timeouts):
    answers = []
    with Room(limits=Limits(processes=40)) as busy:
        # They spin only once all have started, so that they starve other tests only briefly.
        spinners = "for i in {1..30}; do (read <go; while :; do :; done) & done"
        command = f"mkfifo go; {spinners}; exec 3<>go; printf '\\n%.0s' {{1..30}} >&3; echo; wait"
        spin = busy.spawn(command, timeout=timeouts.after(lambda: answers))
        next(iter(spin))
        answers.append(room.exec("echo here").stdout)
        assert answers == ["here\n"]
        assert spin.wait().stopped_by == "timeout"
        eventually(lambda: busy.exec("ls -d /proc/[0-9]*").stdout.count("\n") == 2)


@pytest.mark.cgroup_v2(as_root=True)
def test_cpu_time_is_limited():
    spin = """
import time
used, end = time.process_time(), time.time() + 2
while time.time() < end: pass
time.process_time() - used"""
    with Room(limits=Limits(cpus=0.1)) as room:
        room.run("1")
        before, inside = room.usage(), room.run(spin).value
        after = room.usage()
    used, awake = after.cpu_seconds - before.cpu_seconds, after.awake_seconds - before.awake_seconds
    assert 0 < used < 0.3 * awake
    assert inside < 0.6 or wall_of(room.enforced.wall).own_kernel  # which cannot tell


def test_the_default_timeout_applies():
    with Room(limits=Limits(timeout=0.2)) as room:
        assert room.exec("sleep 30").stopped_by == "timeout"
        assert room.exec("sleep 0.4", timeout="unlimited").ok


def test_lifetime_closes_the_room_even_during_a_command():
    room = Room(limits=Limits(lifetime=0.5))
    for command in ("sleep 30", "true"):
        with pytest.raises(sandroom.RoomClosedError, match="lifetime"):
            room.exec(command)
    assert room.state == "closed"


def test_an_idle_room_sleeps_and_wakes():
    with Room(limits=Limits(idle=0.3)) as room:
        room.run("kept = 1")
        tick = "while :; do date +%s.%N >> ticks; sleep 0.1; done"
        two_more = ": >> ticks; n=$(wc -l < ticks); until (($(wc -l < ticks) > n + 1))"
        two_more += "; do sleep 0.1; done"
        holder = room.spawn(f"({tick}) & {two_more}; sleep 0.4; echo; read")
        next(iter(holder))
        assert room.state == "running"
        holder.write("\n")
        eventually(lambda: room.state == "sleeping")
        time.sleep(3)  # the processes stop a moment after the state has changed
        room.exec(two_more)
        ticks = [float(line) for line in room.read_file("ticks").split()]
        assert max(b - a for a, b in itertools.pairwise(ticks)) > 1
        assert room.run("kept").value == 1


def test_the_cap_on_live_rooms(restart):
    restart(max_rooms=2)
    first, _second = Room(), Room()
    with pytest.raises(sandroom.TooManyRoomsError, match="SANDROOM_MAX_ROOMS"):
        Room()
    first.close()
    assert Room().exec("true").ok


@pytest.mark.backends("container", "remote")
def test_only_an_isolate_counts_gas():
    with pytest.raises(sandroom.LimitUnenforceableError):
        Room(limits=Limits(gas=100))
