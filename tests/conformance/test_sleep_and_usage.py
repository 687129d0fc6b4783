import urllib.request

import pytest
from support import eventually
from support.walls import wall_of

from sandroom import Limits, Network, Room

SPIN = "import time\nend = time.process_time() + 0.3\nwhile time.process_time() < end: pass"
SLOW_SERVER = """
import http.server, time
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        time.sleep(1)  # longer than the room may idle
        self.wfile.write(bytes(50_000))
http.server.HTTPServer(("127.0.0.1", 8000), Handler).serve_forever()"""


@pytest.mark.cgroup_v2
def test_an_idle_room_sleeps_uses_no_cpu_and_wakes_whole():
    with Room(limits=Limits(idle=0.3)) as room:
        room.run("x = 42")
        pid = room.exec("yes > /dev/null & echo $!").stdout.strip()
        eventually(lambda: room.state == "sleeping")

        def is_still():
            before = room.usage()
            with Room() as clock:
                clock.exec("sleep 0.3")
            return room.usage() == before

        eventually(is_still)
        asleep = room.usage()
        assert room.state == "sleeping" and room.run("x").value == 42
        room.spawn("cat")  # or it could be asleep again by the next line
        assert room.state == "running" and room.exec(f"kill -0 {pid}").ok
        eventually(lambda: room.usage().cpu_seconds > asleep.cpu_seconds)


def test_a_room_that_starts_slower_than_it_idles_is_not_metered_asleep():
    with Room(limits=Limits(idle=0.001)) as room:
        eventually(lambda: room.state == "sleeping")
        assert room.usage().awake_seconds == room.usage().awake_seconds


def test_a_running_command_is_not_idle():
    with Room(limits=Limits(idle=0.1)) as room:
        assert room.exec("sleep 0.5").ok and room.run("import time; time.sleep(0.5)").ok
        room.spawn("sleep 0.5")
        eventually(lambda: room.processes()[0].exit_code == 0)
        types = [event.type for event in room.events()]
        for start, end in (("exec", "exec.done"), ("process.spawn", "process.ended")):
            assert "room.slept" not in types[types.index(start) : types.index(end)]


@pytest.mark.not_in_cluster("the server must share the test's loopback")
def test_traffic_to_an_exposed_port_wakes_it():
    with Room(limits=Limits(idle=0.3)) as room:
        room.write_file("slow.py", SLOW_SERVER)
        room.exec("python slow.py & until curl -sI localhost:8000; do sleep .05; done")
        url = room.expose(8000)
        eventually(lambda: room.state == "sleeping")
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(url, timeout=60) as answer:
            assert len(answer.read()) == 50_000
        assert 50_000 < room.usage().network_sent < 51_000
        eventually(lambda: room.state == "sleeping")


@pytest.mark.vm_sample
def test_usage_follows_what_the_room_does(servers):
    server = servers.start(lambda request: bytes(300_000))
    with Room(network=Network(allow=[server.rule])) as room:
        before = room.usage()
        room.exec(["python", "-c", SPIN])
        room.run("kept = bytearray(b'x') * (64 << 20)")
        room.exec(f"head -c 5M /dev/urandom > f; head -c 100000 f | curl -s -T - {server.url}")
        used = room.usage()
    assert 0.25 < used.cpu_seconds - before.cpu_seconds < used.awake_seconds * 2
    assert used.peak_memory - before.peak_memory > 48 << 20 and used.peak_memory > 64 << 20
    assert 0 < used.memory_seconds <= used.peak_memory * used.awake_seconds
    assert used.disk_bytes - before.disk_bytes == pytest.approx(5 << 20, rel=0.01)
    assert used.network_sent == pytest.approx(100_000, rel=0.02)
    assert used.network_received == pytest.approx(300_000, rel=0.02)
    assert room.usage().cpu_seconds >= used.cpu_seconds and room.usage() == room.usage()


@pytest.mark.backends("container", "remote")
def test_an_isolates_usage():
    with Room(wall="isolate") as room:
        room.run("globalThis.kept = new Uint8Array(20 << 20); for (let i = 0; i < 1e6; i++);")
        room.write_file("f", bytes(1 << 20))
        used = room.usage()
    assert used.cpu_seconds > 0 and used.peak_memory > 20 << 20 and used.disk_bytes >= 1 << 20


def pauses(room):
    """Pauses the room in each way that there is. Gives each room that then has its processes."""
    room.sleep()
    yield room
    room.sleep()
    snapshot = room.snapshot()
    yield room
    with room.fork() as fork:
        yield room
        if "processes" in snapshot.captures:
            yield fork


@pytest.mark.backends("container", "gvisor", "microvm")
def test_a_shell_and_its_jobs_cannot_tell_that_the_room_was_paused(room):
    def state(of, name):
        return of.exec(f"cut -d' ' -f3 /proc/$(cat {name})/stat").stdout.strip()

    shell = room.spawn(["bash", "--norc", "-i"], pty=True)
    shell.write("sleep 600 & echo $! > running; sleep 601 & echo $! > held; kill -STOP $!\n")
    shell.write("bash --norc -i\n")  # a shell that is itself a job
    shell.write("sh -c 'echo $$ > foreground; exec cat > typed'; echo $? > status; exit\n")
    eventually(lambda: room.exec("test -e typed").ok and state(room, "held") == "T")
    for each in pauses(room):
        assert state(each, "held") == "T"
        assert {state(each, "running"), state(each, "foreground")} <= {"R", "S"}
    shell.write("still mine\n\x04")
    eventually(lambda: room.exec("test -s status").ok)
    assert room.exec("cat typed status").stdout == "still mine\n0\n"
    shell.write("jobs -r > jobs; kill -CONT $(cat held); echo > continued\n")
    eventually(lambda: room.exec("test -e continued").ok)
    assert "sleep 600" in room.read_file("jobs").decode() and state(room, "held") != "T"


@pytest.mark.backends("container", "gvisor")
def test_a_pause_does_not_hang_up_a_command_that_is_starting_children(room):
    """The `sleep` stops at once, while the loops are still reaping their children."""
    loops = "for i in 1 2 3; do (while :; do (:); done) & done"
    command = room.spawn(f"(sleep 600 &); {loops}; touch started; read line; exit 7")
    eventually(lambda: room.exec("test -e started").ok)
    for _ in range(4):
        room.snapshot(files_only=True)
    with room.fork() as fork:
        assert fork.exec("pgrep -x sleep").ok == (
            "processes" in wall_of(room.enforced.wall).captures
        )
    command.write("\n")
    assert command.wait().exit_code == 7


@pytest.mark.backends("gvisor")
def test_only_roomd_may_trace_any_process(room):
    user = "root" if room.enforced.root_user else "user"
    for line in room.exec("grep ^Cap /proc/self/status", user=user).stdout.splitlines():
        assert not int(line.split()[1], 16) & 1 << 19, line  # CAP_SYS_PTRACE
