"""What an eval runner needs: one build for many trials, a wait at the cap, and no leftovers."""

import asyncio
import os
import runpy
import subprocess
import sys
import threading
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest
from support import PROGRAMS, eventually, host_processes, make_home, unique_seconds
from support.images import Blobs, busybox_layer, entry, tar
from support.restarts import SAVING
from support.server import Served

import sandroom
from sandroom import Image, ImageError, Room

pytestmark = pytest.mark.family("image")
RUNNER = PROGRAMS / "runner.py"
trial = runpy.run_path(str(RUNNER))["trial"]


class Task:
    """A Dockerfile whose base is at a registry, and whose RUN waits for the test's answer."""

    def __init__(self, servers, folder):
        self.folder, self.may_answer, self.answer = folder, threading.Event(), b"ok"
        blobs = Blobs()
        self.base = blobs.image(busybox_layer(), tar(entry("unique", os.urandom(8))))
        blobs["1"] = blobs[self.base["digest"]]
        self.registry = servers.start(lambda asked: blobs.get(asked.path.split("/")[-1], b""))
        self.gate = servers.start(lambda _: self.may_answer.wait(200) and self.answer)
        servers.callback(self.may_answer.set)
        (folder / "context").write_text("copied")
        (folder / "Dockerfile").write_text(
            f"FROM 127.0.0.1:{self.registry.server_port}/base:1\n"
            f"RUN wget -qO /built {self.gate.url}\n"
            "COPY context /\n"
        )

    @property
    def pulls(self):
        """The most that the manifest, the configuration or a layer was fetched."""
        asked = Counter((r.method, r.path) for r in self.registry.requests if "/base/" in r.path)
        return max(asked.values())

    def until_waiting(self, count, *pids):
        """Returns once the RUN has begun, and that many builds have its lock open."""

        def most_on_one_lock():
            files = Counter()
            for pid in pids:
                for path in Path(f"/proc/{pid}/fd").iterdir():
                    with suppress(OSError):
                        files[os.readlink(path)] += 1
            return max((n for name, n in files.items() if "/depot/locks/" in name), default=0)

        eventually(lambda: self.gate.requests and most_on_one_lock() == count, 200)


@pytest.fixture
def task(servers, tmp_path):
    return Task(servers, tmp_path)


@contextmanager
def runner(*arguments, **env):
    command = [sys.executable, RUNNER, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | env) as ran:
        try:
            yield ran
        finally:
            ran.kill()


@pytest.mark.parametrize("through_server", [False, True])
def test_64_trials_pull_and_build_once_and_wait_at_the_cap(task, restart, request, through_server):
    restart(max_rooms=16)
    client, pid = None, os.getpid()
    if through_server:
        served = request.getfixturevalue("served")
        client = served.client(served.token(host_access=True, max_rooms=16, queue=0))
        pid = served.process.pid

    async def main():
        trials = [asyncio.create_task(trial(task.folder, task.gate.rule, client))]
        await asyncio.to_thread(task.until_waiting, 1, pid)
        trials += [
            asyncio.create_task(trial(task.folder, task.gate.rule, client)) for _ in range(65)
        ]
        await asyncio.to_thread(task.until_waiting, 66, pid)
        for waiter in (trials.pop(), trials.pop()):  # as each leaves, it removes the upload
            waiter.cancel()
            await asyncio.wait([waiter])
        task.may_answer.set()
        return await asyncio.gather(*trials)

    assert asyncio.run(main()) == ["ok"] * 64
    assert (task.pulls, len(task.gate.requests)) == (1, 1)


def test_a_failed_build_fails_all_who_waited_and_a_cancelled_one_passes_on(task):
    task.answer = 503, {}, b""

    async def main():
        first = asyncio.create_task(trial(task.folder, task.gate.rule))
        await asyncio.to_thread(task.until_waiting, 1, os.getpid())
        others = [asyncio.create_task(trial(task.folder, task.gate.rule)) for _ in range(8)]
        await asyncio.to_thread(task.until_waiting, 9, os.getpid())
        first.cancel()
        await asyncio.to_thread(eventually, lambda: len(task.gate.requests) == 2, 200)
        await asyncio.to_thread(task.until_waiting, 8, os.getpid())
        task.may_answer.set()
        return await asyncio.gather(*others, return_exceptions=True)

    for error in asyncio.run(main()):
        assert isinstance(error, ImageError) and "line 2" in str(error) and "503" in str(error)
    assert len(task.gate.requests) == 2
    task.answer = b"mended"  # a failure is not cached
    assert asyncio.run(trial(task.folder, task.gate.rule)) == "mended"


def test_a_refused_login_does_not_fail_a_pull_with_another(task):
    serve = task.registry.respond

    def respond(asked):
        if "/base/" not in asked.path or asked.headers["Authorization"] == "Basic Ym90Omdvb2Q=":
            return serve(asked)
        task.gate.requests.append(asked)
        task.may_answer.wait(200)
        return 401, {"WWW-Authenticate": "Basic"}, b""

    def pull(password):
        reference = f"127.0.0.1:{task.registry.server_port}/base:1"
        image = Image.from_registry(reference, username="bot", password=password)
        return asyncio.create_task(asyncio.to_thread(image.build))

    async def main():
        bad = pull("bad")
        await asyncio.to_thread(task.until_waiting, 1, os.getpid())
        good = pull("good")
        await asyncio.to_thread(task.until_waiting, 2, os.getpid())
        task.may_answer.set()
        return await asyncio.gather(bad, good, return_exceptions=True)

    task.registry.respond = respond
    bad, good = asyncio.run(main())
    assert isinstance(bad, sandroom.ForbiddenError) and good.base == "own"


def test_processes_on_one_home_pull_and_build_once(task):
    with ExitStack() as stack:
        arguments = "trials", 4, task.folder, task.gate.rule
        runners = [stack.enter_context(runner(*arguments)) for _ in range(3)]
        task.until_waiting(12, *(each.pid for each in runners))
        task.may_answer.set()
        assert [each.stdout.read().split() for each in runners] == [["ok"] * 4] * 3
    assert (task.pulls, len(task.gate.requests)) == (1, 1)


def test_a_killed_runner_leaves_nothing_on_its_machine(new_home):
    with runner("hold", 1, marker := unique_seconds()) as running:
        assert len(running.stdout.readline().split()) == 2
        eventually(lambda: len({*host_processes(marker)} - {running.pid}) == 2)
    eventually(lambda: not host_processes(marker))
    Room().close()  # the next use of the home sweeps it
    eventually(lambda: not [*new_home.glob("disks/*/disk.json")])


def test_a_killed_runners_rooms_close_on_a_server_even_after_its_restart(tmp_path):
    env, lease = {"SANDROOM_HOME": make_home(tmp_path / "home"), "SANDROOM_POOL": 0}, 8
    with Served(*SAVING, env=env) as server:
        remote = {"SANDROOM_URL": server.url, "SANDROOM_TOKEN": (token := server.token())}
        client, marker = server.client(token), unique_seconds()
        plain = Room(client=client).id

        def renewed():
            calls = (call for call in server.logged("call") if call["operation"] == "renew_lease")
            return {call["room"] for call in calls if call["outcome"] == "ok"}

        def left():
            return {room.id for room in client.rooms()}

        with runner("hold", lease, marker, **remote) as first:
            ids = set(first.stdout.readline().split())
            eventually(lambda: renewed() == ids, 100)
        eventually(lambda: left() == {plain} and not host_processes(marker), 100)
        with pytest.raises(sandroom.RoomClosedError, match="lease was not renewed for 8 s"):
            Room.connect(ids.pop(), client=client)

        with sandroom.connect(server.url, token) as leaving:
            Room(client=leaving, lease=lease)
        server.process.terminate()
        assert server.process.wait(200) == 0
        with Served(port=server.port, env=env) as again:
            client = again.client(token)
            eventually(lambda: left() == {plain}, 100)


def test_a_lease_is_checked():
    for options in ({"lease": "soon"}, {"lease": 0.1}, {"lease": 60, "keep": True}):
        with pytest.raises(sandroom.InvalidRequestError, match="lease"):
            Room(**options)
