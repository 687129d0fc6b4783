"""What has to work on macOS and Windows. It needs only Sandroom, so it also runs on a real one.

Run it in an empty folder, with a server: echo typed | python other_system_checks.py URL TOKEN
"""

import asyncio
import os
import re
import signal
import sys
import tempfile
import warnings
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import sandroom
from sandroom import AsyncRoom, Isolate, Network, Room, cli
from sandroom.api import errors
from sandroom.linux import locks

IS_WINDOWS = cli.sys.platform == "win32"


@contextmanager
def raises(kind, text=""):
    caught = []
    try:
        yield caught
    except kind as error:
        assert text in str(error), error
        caught.append(error)
    assert caught, f"no {kind.__name__}"


def command(*arguments, status=0):
    """Runs the command line in this process, which is quicker, and returns all that it printed."""
    sys.argv[1:] = arguments
    saved = {fd: os.dup(fd) for fd in (1, 2)}
    with tempfile.TemporaryFile() as output:
        try:
            for fd in saved:
                os.dup2(output.fileno(), fd)
            exit_code = cli.invoke()
        finally:
            sys.stdout.flush()
            for fd, copy in saved.items():
                os.dup2(copy, fd)
        output.seek(0)
        printed = output.read().decode(errors="replace")
    assert exit_code == status, (arguments, printed)
    return printed


def check_help():
    listed = command("--help")
    for name in cli.sandroom.list_commands(None):
        assert name in listed and "Usage:" in command(name, "--help")


def check_what_needs_linux_says_so():
    Path("compose.yaml").write_text("services: {web: {image: web}}")
    for words in ("exec true", "exec --wall gvisor true", "start", "image ls", "compose up -d"):
        printed = command(*words.split(), status=125)
        assert all(part in printed for part in ("needs Linux", "WSL 2", "SANDROOM_URL")), printed
    for words in ("wrap --review true", "review ls", "serve", "doctor"):
        assert "WSL 2" in command(*words.split(), status=125)
    for make in (Room, sandroom.Database, lambda: Room(packages=["six"]), sandroom.share_rooms):
        with raises(sandroom.WallUnavailableError, "needs Linux"):
            make()


def check_isolates():
    with Isolate(functions={"double": lambda n: 2 * n}) as isolate:
        isolate.run("globalThis.n = await host.double(21)")
        with Isolate(snapshot=isolate.snapshot(with_guest=False)) as copy:
            assert copy.run("n").value == 42
    with Room(wall="isolate", functions={"double": lambda n: 2 * n}) as room:
        room.run("globalThis.n = await host.double(4)")
        room.write_file(Path("a", "b.txt"), "kept")
        snapshot = room.snapshot()
        with room.fork() as fork:
            assert fork.run("n").value == 8
    sandroom.shutdown()
    sandroom.export_snapshot(snapshot.id, "isolate.snapshot")
    sandroom.remove_snapshot(snapshot.id)
    with Room(snapshot=sandroom.import_snapshot("isolate.snapshot")) as again:
        assert again.run("n").value == 8 and again.read_file("a/b.txt") == b"kept"
    assert [(it.target, it.outcome) for it in sandroom.actions(room=room.id)] == [
        ("double", "completed")
    ]
    assert "room.closed" in command("logs", room.id)
    Path("a.js").write_bytes("require('fs').writeFileSync('o', 'é'); console.log('é')".encode())
    assert "é\n" in command("run", "--out", "saved", "a.js")
    assert Path("saved/o").read_bytes() == "é".encode()
    for name in ("ls", "usage"):
        command(name)


def check_fetch(url):
    """The server is on this machine in the tests, where only a rule for the host reaches it."""
    target = re.sub(r"127\.0\.0\.1|localhost", "host.sandroom.internal", url)
    with Room(wall="isolate", network=Network(allow=[urlsplit(target).netloc])) as room:
        cell = room.run(f"(await fetch('{target}/absent')).status")
        assert cell.value >= 400, cell
        assert "fetch failed" in room.run("await fetch('http://other.invalid')").error.message


def check_locks():
    Path("folder").mkdir()
    with locks.opened("folder") as first, locks.opened("folder") as second:
        assert locks.try_lock(first, shared=True) and not locks.try_lock(second)
        assert locks.try_lock(second, shared=True)
    with locks.opened("folder") as first:
        locks.lock(first)
        Path("folder").rename("moved")
        with locks.opened("moved") as second:
            assert not locks.try_lock(second, shared=True)


def check_the_client():
    Path("up/deep").mkdir(parents=True)
    Path("up/deep/data").write_bytes(data := b"\r\n\x1a\n\0")
    with Room() as room:
        room.upload("up")
        assert room.read_file(Path("up", "deep", "data")) == data
        for _ in range(2):  # the second replaces the files
            room.download("up", "down")
        room.download("up/deep/data", "down")
        assert Path("down/deep/data").read_bytes() == Path("down/data").read_bytes() == data
        with raises(sandroom.FileError) as failed:
            room.move("up/deep", "up")
        assert failed[0].errno == errors.errno.ENOTEMPTY
        (process := room.spawn("sleep 600")).kill(signal.SIGTERM)
        assert process.wait().exit_code == 143

        Path("outside").mkdir()
        Path("target").mkdir()
        for name in ("..\\outside\\file", "C:file", "nul.txt", "file.") if IS_WINDOWS else ():
            room.write_file(f"odd/{name}", "")
            room.write_file("odd/plain", name)
            with raises(sandroom.FileError, "Windows can hold"):
                room.download("odd", "target")
            assert Path("target/plain").read_text() == name
            room.remove("odd")
        if os.name == "posix":  # on Windows, making a symlink takes a privilege
            Path("target/deep").symlink_to("../outside")
            with raises(sandroom.FileError):
                room.download("up", "target")
        assert not os.listdir("outside")
        if Path("OUTSIDE").exists():  # the disk ignores case
            room.exec("mkdir twins; echo 1 > twins/A; echo 2 > twins/a")
            with raises(FileExistsError, "takes it for 'A'"):
                room.download("twins", "twins")
            assert Path("twins/A").read_bytes() == b"1\n"
            room.remove("twins")

        async def use_async():
            async with await AsyncRoom.connect(room.id) as same:
                assert (await same.exec("ls")).stdout == "up\n"
                await same.download("up", "async")

        asyncio.run(use_async())
        assert Path("async/deep/data").read_bytes() == data


def check_the_command_line_with_a_server():
    script = "cat; mkdir -p .git/hooks; touch .git/hooks/pre-commit; echo new > up/deep/data"
    printed = command("exec", "-f", "up", "--out", ".", "sh", "-c", f"{script}; exit 3", status=3)
    assert "typed\n" in printed and Path("up/deep/data").read_bytes() == b"new\n"
    assert not Path(".git/hooks").exists()
    Path("b.py").write_text("print(6 * 7)")
    assert "42" in command("run", "b.py")
    command("compose", "ps")


url, token = sys.argv[1:]
warnings.simplefilter("error", sandroom.SandroomWarning)
check_help()
check_what_needs_linux_says_so()
check_isolates()
check_fetch(url)
check_locks()
os.environ |= {"SANDROOM_URL": url, "SANDROOM_TOKEN": token}
check_the_client()
check_the_command_line_with_a_server()
print("passed")
