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
from support.e2b import CLASSES, public_calls, tenant  # noqa: F401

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
    cat = commands.run("cat", background=True, stdin=True, envs={"A": "1"}, cwd="/tmp")
    cat.disconnect()
    assert [(p.pid, p.cmd, p.args[-1]) for p in commands.list()] == [(cat.pid, "/bin/bash", "cat")]
    assert [(p.envs, p.cwd) for p in commands.list()] == [({"A": "1"}, "/tmp")]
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
    assert files.get_info("link").symlink_target == "/home/user/new" and len(files.list("")) == 6
    with pytest.raises(e2b.FileNotFoundException):
        files.read("absent")
    with pytest.raises(e2b.SandboxException, match="Permission denied"):
        files.write("/etc/mine", "x")
    assert files.get_info(files.write("mine", "x", user="root").path, user="root").owner == "root"


def test_symlinks_and_owners(sandbox, needs_root_user):
    sandbox.commands.run(
        "mkdir -m 1750 d; cd d; touch f n; ln -s f one; ln -s one two; ln -s . up; ln -s no lost;"
        "echo ann:x:1234:1234::/:/bin/sh >>/etc/passwd; echo team:x:4321: >>/etc/group;"
        "chown ann:team f; chown 2222:3333 n",
        user="root",
    )
    found = {entry.name: entry for entry in sandbox.files.list("d", user="root")}
    assert found["two"] == sandbox.files.get_info("d/two", user="root")
    assert {(it.type, it.permissions) for it in found.values() if it.symlink_target} == {
        (FileType.SYMLINK, "Lrwxrwxrwx")
    }
    ends = [(it.symlink_target, it.symlink_target_type, it.mode) for it in found.values()]
    assert ends[1] == ("no", None, 0o777) and ends[3:] == [
        *[("/root/d/f", FileType.FILE, 0o644)] * 2,
        ("/root/d", FileType.DIR, 0o750),
    ]
    assert [(found[n].owner, found[n].group) for n in "fn"] == [("ann", "team"), ("2222", "3333")]
    assert sandbox.files.get_info("d", user="root").permissions == "dtrwxr-x---"
    with pytest.raises(e2b.SandboxException, match="Permission denied"):
        sandbox.files.get_info("/root/d/f")


def test_metadata_is_in_extended_attributes_and_a_write_replaces_it(sandbox):
    files, stored = sandbox.files, {"author": "a=b c", "empty": ""}
    assert files.write("f", "1", metadata={"Author": "a=b c", "empty": ""}).metadata == stored
    assert files.rename("f", "g").metadata == stored
    sandbox.files.write(
        "set.py",
        "import os\nassert os.getxattr('g', 'user.e2b.author') == b'a=b c'\nos.link('g', 'twin')\n"
        "for n, v in {'e2b.in': b'x', 'e2b.odd': b'\\xff', 'own': b'y'}.items():"
        " os.setxattr('g', 'user.' + n, v)",
    )
    sandbox.commands.run("python3 -S set.py")
    assert {it.name: it.metadata for it in files.list(".")}["g"] == stored | {"in": "x"}
    files.write("g", io.BytesIO(b"2"), metadata={"new": "1"})  # in place, since it has two names
    assert files.get_info("twin").metadata == {"new": "1"}
    files.remove("twin")
    assert files.write("g", "3").metadata is None and files.get_info("g").metadata is None
    listed = sandbox.commands.run("python3 -Sc \"import os; print(os.listxattr('g'))\"")
    assert listed.stdout == "['user.own']\n"
    with pytest.raises(e2b.InvalidArgumentException, match="4096"):
        files.write("g", "4", metadata={"a": "x" * 4096})
    with pytest.raises(e2b.SandboxException, match="extended attributes"):
        files.write("/dev/null", "4", metadata={"a": "1"})


def test_watch_events_and_their_entries(sandbox):
    watch, seen = sandbox.files.watch_dir(".", include_entry=True, allow_network_mounts=True), []
    for _ in range(2):
        sandbox.files.write("f", "abc", metadata={"a": "1"})
    sandbox.commands.run("mv f g; chmod 600 g; mkdir f")
    eventually(lambda: seen.extend(watch.get_new_events()) or len(seen) >= 7)
    assert [f"{event.type.value} {event.name}" for event in seen] == [
        *("create f", "write f", "write f", "rename f", "create g", "chmod g", "create f")
    ]
    assert seen[3].entry is None and seen[6].entry.type == FileType.DIR
    assert (seen[5].entry.mode, seen[5].entry.metadata) == (0o600, {"a": "1"})
    watch.stop()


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
            watch = await sandbox.files.watch_dir(".", events.put_nowait, include_entry=True)
            await sandbox.files.write("f", "x")
            assert (await asyncio.wait_for(events.get(), 20)).entry.path == "/home/user/f"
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

    # test_e2b_calls.py walks Python's calls. These SDKs have no others, but under older names.
    types = "".join(path.read_text() for path in tmp_path.glob("node_modules/**/dist/index.d.ts"))
    calls = {
        f"{title}.{re.sub('[A-Z]', lambda letter: '_' + letter[0].lower(), name)}"
        for title, body in re.findall(
            r"(?ms)^(?:export )?declare class (\w+?)(?:Api)?\b(.*?)^}", types
        )
        for name in re.findall(r"(?m)^  (?:static )?(?!constructor)(\w+)[(<]", body)
        if title in CLASSES
    }
    local, renamed = (
        {"Secret.fill", "Secret.iam_token"},
        {"Pty.send_input", "Sandbox.get_full_info"},
    )
    assert calls - public_calls() == local | renamed and "Sandbox.run_code" in calls


def test_the_manuals_example():
    (example,) = re.findall(
        r"```py\n(.*?)```", (PROJECT / "docs/reference/e2b.md").read_text(), re.DOTALL
    )
    exec(example, {})
