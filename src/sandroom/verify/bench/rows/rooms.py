"""The contenders of the rows for rooms and doors."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sandroom import Network, Room, shutdown
from sandroom.verify.bench.peers import ROOTLESS, SYSTEM, bubblewrap_program, program, srt_path
from sandroom.verify.bench.rows.work import TRUE, Work, expect, run

PANDAS = "import pandas as pd; print(pd.DataFrame({'n': range(100)}).n.sum())"
DOWNLOAD = 256 << 20
REQUESTS = """
import http.client, io, os, sys, time, urllib.parse
proxy = urllib.parse.urlsplit(os.environ.get("HTTP_PROXY", ""))
target, times = sys.argv[1], io.StringIO()
connection = http.client.HTTPConnection(proxy.netloc or target)
for _ in range(200):
    started = time.perf_counter()
    connection.request("GET", f"http://{target}/small" if proxy.netloc else "/small")
    assert connection.getresponse().read() == b"ok"
    print(time.perf_counter() - started, file=times)
os.write(1, times.getvalue().encode())
"""


def no_sandbox() -> Work:
    yield lambda: subprocess.run([TRUE], capture_output=True, check=True)


def no_sandbox_or_pipes() -> Work:
    yield lambda: subprocess.run([TRUE], check=True)


def live_room() -> Work:
    with Room() as room:
        yield lambda: expect(room.exec([TRUE]).ok)


def whole_room() -> Work:
    def work() -> None:
        with Room() as room:
            expect(room.exec([TRUE]).ok)

    yield work


def mean_of_twenty_rooms() -> Work:
    """Some rooms of a run find the pool empty, which the median of single rooms would hide."""
    with contextmanager(whole_room)() as one_room:

        def work() -> list[float]:
            started = time.perf_counter()
            for _ in range(20):
                one_room()
            return [(time.perf_counter() - started) / 20] * 20

        yield work


def whole_room_without_pool() -> Work:
    os.environ["SANDROOM_POOL"] = "0"
    yield from whole_room()


def bubblewrap_command() -> list[object]:
    binds = [word for path in SYSTEM for word in ("--ro-bind", path, path)]
    flags = ["--unshare-all", "--unshare-user", "--proc", "/proc", "--dev", "/dev"]
    return [bubblewrap_program(), *flags, *binds, TRUE]


def bare_bubblewrap() -> Work:
    command = bubblewrap_command()
    yield lambda: run(*command)


def runc() -> Work:
    with tempfile.TemporaryDirectory() as bundle:
        run(program("runc"), "spec", "--bundle", bundle, *ROOTLESS)
        path = Path(bundle, "config.json")
        config = json.loads(path.read_text())
        config["process"] |= {"terminal": False, "args": [TRUE]}
        config["process"].pop("rlimits")
        config["mounts"] += [
            {"destination": p, "source": p, "type": "bind", "options": ["rbind", "ro"]}
            for p in SYSTEM
        ]
        path.write_text(json.dumps(config))
        Path(bundle, "rootfs").mkdir()
        yield lambda: run(
            "runc", "--root", f"{bundle}/state", "run", "-b", bundle, f"b{os.getpid()}"
        )


def pooled_room() -> Work:
    def work() -> float:
        started = time.perf_counter()
        with Room() as room:
            expect(room.exec([TRUE]).ok)
            return time.perf_counter() - started

    yield work


def nono() -> Work:
    import nono_py

    def work() -> None:
        allowed = nono_py.CapabilitySet()
        for path in SYSTEM:
            allowed.allow_path(path, nono_py.AccessMode.READ)
        allowed.block_network()
        expect(nono_py.sandboxed_exec(allowed, [TRUE], cwd="/usr").exit_code == 0)

    yield work


def sandlock() -> Work:
    from sandlock import Sandbox

    yield lambda: expect(Sandbox(fs_readable=SYSTEM).run([TRUE]).success)


def _for_srt(folder: str) -> dict[str, Any]:
    return {"cwd": folder, "env": {"PATH": srt_path(), "HOME": folder}, "text": True}


def srt_library() -> Work:
    script = Path(__file__).with_name("srt_library.mjs")
    command = ["node", str(script), str(Path(program("srt")).resolve().with_name("index.js"))]
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=1, **_for_srt(folder)
        ) as node,
    ):

        def work() -> float:
            assert node.stdin and node.stdout
            node.stdin.write("\n")
            return float(node.stdout.readline())

        yield work


def srt_command() -> Work:
    command = [program("srt"), "true"]
    with tempfile.TemporaryDirectory() as folder:
        options = _for_srt(folder)
        yield lambda: subprocess.run(command, capture_output=True, check=True, **options)


def preloaded_pandas() -> Work:
    def work() -> None:
        with Room(packages=["pandas"], preload=["pandas"]) as room:
            expect(room.run(PANDAS).stdout == "4950\n")

    yield work


def plain_pandas() -> Work:
    """The same interpreter on the same compiled files, with the same one BLAS thread."""
    with tempfile.TemporaryDirectory() as folder:
        with Room(packages=["pandas"]) as room:
            packages = room.run("import site; site.getsitepackages()[0]").value
            room.download(packages, folder)
        shutdown()
        run(sys.executable, "-m", "compileall", "-q", "-j0", "-x", "/tests/", folder)
        os.environ |= {"PYTHONPATH": folder, "OPENBLAS_NUM_THREADS": "1"}
        yield lambda: expect(run(sys.executable, "-S", "-c", PANDAS) == "4950\n")


@contextmanager
def web_server() -> Iterator[int]:
    script = Path(__file__).with_name("web_server.py")
    with subprocess.Popen(
        [sys.executable, "-P", script, str(DOWNLOAD)], stdout=subprocess.PIPE
    ) as server:
        try:
            assert server.stdout
            yield int(server.stdout.readline())
        finally:
            server.kill()


@contextmanager
def client(in_room: bool) -> Iterator[tuple[Callable[..., str], str]]:
    """Yields a function that runs a command, and the web server's address as seen from there."""
    with web_server() as port:
        if not in_room:
            os.environ.pop("HTTP_PROXY", None)
            yield run, f"127.0.0.1:{port}"
            return
        address = f"host.sandroom.internal:{port}"
        with Room(network=Network(allow=[address])) as room:
            yield lambda *command: room.exec(command).stdout, address


def _download(in_room: bool) -> Work:
    program("curl")
    with client(in_room) as (execute, address):

        def work() -> float:
            report = "%{size_download} %{time_total}"
            url = f"http://{address}/large"
            size, seconds = execute("curl", "-sp", "-o", "/dev/null", "-w", report, url).split()
            expect(int(size) == DOWNLOAD)
            return float(seconds)

        yield work


def _requests(in_room: bool) -> Work:
    with client(in_room) as (execute, address):
        python = "python" if in_room else sys.executable
        yield lambda: [float(line) for line in execute(python, "-c", REQUESTS, address).split()]


def tunnel_download() -> Work:
    yield from _download(True)


def direct_download() -> Work:
    yield from _download(False)


def proxied_requests() -> Work:
    yield from _requests(True)


def direct_requests() -> Work:
    yield from _requests(False)


def host_function() -> Work:
    with Room(functions={"add": lambda a, b: a + b}) as room:
        room.run(
            "from time import perf_counter as now\n"
            "def timed():\n"
            "    started = now()\n"
            "    assert host.add(2, 3) == 5\n"
            "    return now() - started"
        )
        yield lambda: room.run("[timed() for _ in range(20)]").value
