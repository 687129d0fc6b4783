"""Commands, terminals and files, through the real Python and npm SDKs."""

import asyncio
import gzip
import io
import os
import random
import re

import e2b
import pytest
from e2b import AsyncSandbox, CommandExitException, FileType, PtySize, Sandbox
from support import PROGRAMS, PROJECT, eventually, must, need
from support.e2b import tenant  # noqa: F401

from sandroom import Limits
from sandroom.server.e2b import connect

pytestmark = pytest.mark.family("e2b")

# ruff: noqa: F811
INHERITED = dict(os.environ)  # with any proxy, which npm may need


@pytest.fixture
def sandbox():
    return Sandbox.create()


def test_commands(sandbox, needs_root_user):
    run, seen = sandbox.commands.run, []
    assert run("whoami; pwd; shopt -q login_shell && cat").stdout == "user\n/home/user\n"
    assert run(f"echo {'x' * 200_000} | wc -c").stdout == "200001\n"
    assert run("whoami; pwd", user="root").stdout == "root\n/root\n"
    assert run("echo $A; pwd", envs={"A": "é"}, cwd="/tmp", on_stdout=seen.append).exit_code == 0
    assert "".join(seen) == "é\n/tmp\n"
    with pytest.raises(CommandExitException) as failed:
        run("echo out; echo err >&2; exit 3")
    assert (failed.value.exit_code, failed.value.stdout, failed.value.stderr) == (
        3,
        "out\n",
        "err\n",
    )
    assert len(run("head -c 20M /dev/zero").stdout) == 20 << 20
    with pytest.raises(e2b.TimeoutException):
        run("sleep 600", timeout=0.5)
    eventually(lambda: not sandbox.commands.list())
    for wrong, text in (({"cwd": "absent"}, "not a folder"), ({"user": "absent"}, "no user")):
        with pytest.raises(e2b.InvalidArgumentException, match=text):
            run("true", **wrong)


def test_output_that_was_dropped_is_an_error(tenant):
    tenant(limits=Limits(output="64KiB"))
    commands = Sandbox.create().commands
    unread = commands.run("head -c 100M /dev/zero", background=True)
    eventually(lambda: not commands.list())
    with pytest.raises(e2b.SandboxException, match="dropped"):
        unread.wait()


def test_sudo(sandbox, needs_root_user):
    run = sandbox.commands.run
    script = "echo in | sudo tee /etc/made; sudo -u nobody id -un; sudo A=1 sh -c 'echo $A; exit 7'"
    assert run(f"{script}; echo $?; stat -c %U /etc/made").stdout == "in\nnobody\n1\n7\nroot\n"
    assert run("sudo -i pwd; /usr/bin/sudo id -u").stdout == "/root\n0\n"
    assert run("timeout 1 sudo sleep 601; echo $?").stdout == "124\n"
    sleeping = run("sudo sh -c 'echo up; exec sleep 602'", background=True)
    next(iter(sleeping))
    sandbox.commands.kill(sleeping.pid)
    eventually(lambda: "sleep" not in run("cat /proc/[0-9]*/comm; true").stdout)


def test_background_processes(sandbox):
    commands = sandbox.commands
    cat = commands.run("cat", background=True, stdin=True)
    cat.disconnect()
    assert [(p.pid, p.cmd, p.args[-1]) for p in commands.list()] == [(cat.pid, "/bin/bash", "cat")]
    again = commands.connect(cat.pid)
    commands.send_stdin(cat.pid, "a")
    commands.stream_input(cat.pid, [b"b", "c"])
    commands.close_stdin(cat.pid)
    assert again.wait().stdout == "abc"
    sleep = commands.run("sleep 600", background=True)
    assert sleep.kill() and commands.list() == [] and not sleep.kill()
    with pytest.raises(e2b.NotFoundException):
        commands.connect(999_999)


def test_terminals(sandbox):
    first, shown = sandbox.pty.create(PtySize(rows=10, cols=50), envs={"A": "plum"}), []
    first.disconnect()
    again = sandbox.pty.connect(first.pid)
    sandbox.pty.resize(first.pid, PtySize(rows=30, cols=90))
    sandbox.pty.send_stdin(first.pid, b"echo $A $(stty size); exit\n")
    assert again.wait(on_pty=shown.append).exit_code == 0
    assert b"plum 30 90" in b"".join(shown) and b"user@sandroom:~$ " in b"".join(shown)


def test_files(sandbox, needs_root_user):
    files, large = sandbox.files, random.Random(1).randbytes(5 << 20)
    assert files.write("a/b.txt", "é").path == "/home/user/a/b.txt"
    assert files.read("~/a/b.txt") == "é"
    for how in ({}, {"gzip": True}, {"use_octet_stream": True}):
        files.write("large", io.BytesIO(large), **how)
        assert files.read("large", format="bytes") == large
    odd = {'/tmp/o/q"u;o\\te ü': "1", "/tmp/o/empty": "", "/tmp/o/d/e/f": "\r\n--\r\n"}
    files.write_files([{"path": path, "data": data} for path, data in odd.items()])
    assert {path: files.read(path) for path in odd} == odd
    assert [e.path[7:] for e in files.list("/tmp/o", depth=2)][:3] == ["d", "d/e", "empty"]
    info = files.rename("a/b.txt", "new/c.txt")
    assert (info.name, info.type, info.size, info.owner) == ("c.txt", FileType.FILE, 2, "user")
    assert (info.mode, info.permissions) == (0o644, "-rw-r--r--")
    assert files.make_dir("x/y") and not files.make_dir("x/y")
    files.remove("x"), files.remove("x")
    assert not files.exists("x") and files.exists("new")
    sandbox.commands.run("ln -s new link; touch $'\\xff'; touch -d @99999999999999 far")
    assert files.get_info("link").symlink_target == "new" and len(files.list("")) == 6
    with pytest.raises(e2b.FileNotFoundException):
        files.read("absent")
    with pytest.raises(e2b.SandboxException, match="Permission denied"):
        files.write("/etc/mine", "x")
    assert files.get_info(files.write("mine", "x", user="root").path, user="root").owner == "root"


def test_uploads_stay_within_the_disk_and_bad_ones_are_refused(served, tenant):
    tenant(limits=Limits(disk="8MiB"))
    sandbox, http = Sandbox.create(), served.http("")
    own = {"E2b-Sandbox-Id": sandbox.sandbox_id, "X-Access-Token": sandbox.traffic_access_token}
    zipped, form = {"Content-Encoding": "gzip"}, {"Content-Type": "multipart/form-data; boundary=b"}
    for status, headers, body in [
        (400, zipped, b"plain"),
        (400, zipped, gzip.compress(b"abc")[:-3]),
        (400, form, b"plain"),
        (400, form, b'--b\r\nContent-Disposition: form-data; filename="f"\r\n\r\ncut'),
        (507, zipped, gzip.compress(bytes(32 << 20), 1)),
    ]:
        assert http.post("/files?path=f", headers=own | headers, content=body).status_code == status
    streamed = own | {"Content-Type": connect.STREAM}
    for body in (b"", b"\0\0\0\0\2{}", b"\0\0\0\0\7{", b"\0\xff\0\0\0"):
        reply = http.post("/process.Process/Start", headers=streamed, content=body)
        assert b"invalid_argument" in reply.content


def test_watching_by_polling(sandbox):
    watch, seen = sandbox.files.watch_dir(".", recursive=True), set()
    sandbox.commands.run("echo a > f; rm f")
    eventually(
        lambda: (
            seen.update((e.name, e.type.value) for e in watch.get_new_events()) or len(seen) == 3
        )
    )
    assert seen == {("f", "create"), ("f", "write"), ("f", "remove")}
    watch.stop()
    with pytest.raises(e2b.FileNotFoundException):
        sandbox.files.watch_dir("absent")


def test_the_async_sdk_and_its_watch():
    async def program():
        async with await AsyncSandbox.create() as sandbox:
            events = asyncio.Queue()
            watch = await sandbox.files.watch_dir(".", events.put_nowait)
            await sandbox.files.write("f", "x")
            assert (await asyncio.wait_for(events.get(), 20)).name == "f"
            await watch.stop()
            runs = await asyncio.gather(*(sandbox.commands.run(f"echo {n}") for n in range(10)))
            assert [int(result.stdout) for result in runs] == list(range(10))
            while (
                await sandbox.commands.run("grep -sl roomd /proc/*/comm | wc -l")
            ).stdout != "1\n":
                await asyncio.sleep(0.05)  # until the watcher has gone

    asyncio.run(asyncio.wait_for(program(), 60))


def test_the_npm_sdks(tmp_path):
    need("node", "npm")
    install = ("npm", "install", "--no-audit", "--no-fund", "--ignore-scripts", "--prefix", ".")
    must(*install, "e2b@2.52.0", "@e2b/code-interpreter@2.8.0", cwd=tmp_path, env=INHERITED)
    (tmp_path / "program.mjs").write_text((PROGRAMS / "e2b_program.mjs").read_text())
    env = {name: text for name, text in os.environ.items() if re.match("E2B_|PATH$", name)}
    assert must("node", "program.mjs", cwd=tmp_path, env=env) == "done\n"


def test_the_manuals_example():
    (example,) = re.findall(r"```py\n(.*?)```", (PROJECT / "docs/e2b.md").read_text(), re.DOTALL)
    exec(example, {})
