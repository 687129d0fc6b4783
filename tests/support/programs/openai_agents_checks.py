"""RoomSandboxClient under the real OpenAI Agents SDK. test_openai_agents.py runs this."""

import asyncio
import io
import json
import os
import re
import subprocess
import sys
import tarfile
import urllib.request
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
from agents import RunConfig, Runner, RunState, function_tool
from agents.sandbox import Manifest, SandboxAgent, SandboxPathGrant, SandboxRunConfig, errors
from agents.sandbox.entries import Dir, File, LocalDir
from agents.sandbox.manifest import Environment
from agents.sandbox.session import pty_types
from agents.sandbox.snapshot import LocalSnapshotSpec
from agents.sandbox.types import Group, User
from agents.testing import ScriptedModel, assistant_message, function_call

import sandroom
from sandroom import ConflictError, Limits, Mount, Network, Room, Secret
from sandroom.integrations.openai_agents import RoomSandboxClient, RoomSandboxClientOptions

sys.path.insert(0, str(Path(__file__).parents[2]))
from support import PROJECT
from support.images import entry, symlink, tar
from support.manual import blocks
from support.server import Served

pytestmark = pytest.mark.anyio
SMALL = Limits(disk="64MiB")  # in memory, which starts faster
SERVE = "python -u -m http.server 8000 --bind 127.0.0.1"


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def short_polls(monkeypatch):
    monkeypatch.setattr(pty_types, "PTY_EMPTY_YIELD_TIME_MS_MIN", 250)


@asynccontextmanager
async def started(client=None, **options):
    client = client or RoomSandboxClient(limits=SMALL)
    session = await client.create(**options)
    try:
        await session.start()
        yield session
    finally:
        await client.delete(session)


@asynccontextmanager
async def resumed(client, saved):
    session = await client.resume(client.deserialize_session_state(json.loads(saved)))
    try:
        assert not await session.running()  # or a runner would use it without starting it
        await session.start()
        yield session
    finally:
        await client.delete(session)


def save(client, session):
    return json.dumps(client.serialize_session_state(session.state))


async def sh(session, code, **options):
    result = await session.exec(code, **options)
    assert result.ok(), result.stderr
    return result.stdout.decode()


async def until(session, update, text=None):
    """Polls a process until it has printed the text, or else until it ends."""
    number, output = update.process_id, update.output.decode()
    while update.exit_code is None and not (text and text in output):
        update = await session.pty_write_stdin(session_id=number, chars="")
        output += update.output.decode()
    return output, update.exit_code


def fetch(url):
    with urllib.request.urlopen(url) as reply:
        return reply.read()


async def test_an_agent_is_paused_for_approval_and_goes_on_from_its_saved_state():
    @function_tool(needs_approval=True)
    def publish() -> str:
        return "published"

    def agent(*calls):
        steps = [[function_call(name, arguments, call_id=key)] for key, name, arguments in calls]
        model = ScriptedModel([*steps, [assistant_message("done")]])
        manifest = Manifest(entries={"n.txt": File(content=b"6\n")})
        return SandboxAgent(name="a", model=model, tools=[publish], default_manifest=manifest)

    def config():
        sandbox = SandboxRunConfig(client=RoomSandboxClient())
        return RunConfig(sandbox=sandbox, tracing_disabled=True)

    def run(code):
        return {"cmd": code, "yield_time_ms": 30_000}

    first = agent(
        ("1", "exec_command", run("echo $(($(cat n.txt) * 7)) > n.txt")), ("2", "publish", {})
    )
    paused = await Runner.run(first, "go", run_config=config())
    second = agent(("3", "exec_command", run("cat n.txt; getent ahosts index.example")))
    state = await RunState.from_string(second, paused.to_state().to_string())
    state.approve(state.get_interruptions()[0])
    result = await Runner.run(second, state, run_config=config())
    shown = json.dumps(second.model.calls[-1].input)
    assert result.final_output == "done"
    assert "Output:\\n42\\n" in shown and "missing rule is 'index.example'" in shown


async def test_commands():
    manifest = Manifest(root="/srv/app", environment=Environment(value={"NAME": "value"}))
    client = RoomSandboxClient(limits=Limits(disk="64MiB", output="4KiB"))
    async with started(client, manifest=manifest) as session:
        result = await session.exec("touch mine; echo $NAME $PWD; echo err >&2; exit 3")
        assert (result.stdout, result.stderr) == (b"value /srv/app\n", b"err\n")
        assert result.exit_code == 3
        assert await sh(session, "id -un", user="root") == "root\n"
        assert (await session.exec("no-such-program", shell=False)).exit_code == 127
        assert (await session.exec("echo \0")).exit_code == 126
        assert (await session.exec("true", user="nobody-here")).exit_code == 126
        assert b"output was cut" in (await session.exec("seq 10000")).stderr
        with pytest.raises(errors.ExecTimeoutError) as stopped:
            await session.exec("sleep 600", timeout=0.05)
        assert stopped.value.timeout_s == 0.05
        # Files and archives are not held to the limit on output.
        await session.write(Path("large"), io.BytesIO(b"x" * 3_000_000))
        assert await session.read_bounded(Path("large"), max_bytes=9000) == b"x" * 9000
        with await session.persist_workspace() as archive:
            await session.rm("large")
            await session.hydrate_workspace(archive)
        assert len((await session.read(Path("large"))).read()) == 3_000_000
        await session._inner.room.close()
        assert not await session.running()
        with pytest.raises(errors.ExecTransportError, match="closed"):
            await session.exec("true")


async def test_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tools").mkdir()
    (tmp_path / "tools/hello").write_text("#!/bin/sh\necho hello\n")
    (tmp_path / "tools/hello").chmod(0o755)
    (shared := tmp_path / "shared").mkdir()
    (shared / "data").write_text("the host's")
    grant = SandboxPathGrant(path="/data", host_path=str(shared), read_only=True)
    manifest = Manifest(entries={"tools": LocalDir(src=Path("tools"))}, extra_path_grants=(grant,))
    async with started(manifest=manifest) as session:
        assert await sh(session, "tools/hello; ln -s /etc out; mkfifo pipe") == "hello\n"
        await session.write(Path("a/b.bin"), io.BytesIO(b"\0\xff"))
        assert (await session.read(Path("/workspace/a/b.bin"))).read() == b"\0\xff"
        assert [(e.path, e.size) for e in await session.ls("a")] == [("/workspace/a/b.bin", 2)]
        await session.apply_patch({"type": "create_file", "path": "new.txt", "diff": "+one\n"})
        await session.apply_patch(
            {"type": "update_file", "path": "new.txt", "diff": "@@\n-one\n+two\n"}
        )
        assert (await sh(session, "cat new.txt")).strip() == "two"
        assert (await session.read(Path("/data/data"))).read() == b"the host's"
        assert not (await session.exec("touch /data/new")).ok()
        for path, error in [
            ("missing", errors.WorkspaceReadNotFoundError),
            ("a", errors.WorkspaceArchiveReadError),
            ("../etc/passwd", errors.InvalidManifestPathError),
            ("out/passwd", errors.InvalidManifestPathError),
        ]:
            with pytest.raises(error):
                await session.read(Path(path))
        with pytest.raises(errors.WorkspaceReadNotFoundError):
            await session.read_bounded(Path("missing"), max_bytes=1)
        with pytest.raises(errors.WorkspaceArchiveReadError):
            await session.read_bounded(Path("pipe"), max_bytes=1)
        with pytest.raises(errors.WorkspaceArchiveWriteError):
            await session.write(Path("a"), io.BytesIO())
        with pytest.raises(errors.WorkspaceWriteTypeError):
            await session.write(Path("text"), io.StringIO("text"))

        await sh(session, "echo kept > canary")
        for archive in [
            tar(entry("../tmp/x", "x")),
            tar(entry("/tmp/x", "x")),
            tar(symlink("link", "/tmp"), entry("link/x", "x")),
            tar(entry("x", type=tarfile.LNKTYPE, linkname="../etc/passwd")),
            tar(entry("x", "x" * 2000))[:1024],
            b"no archive",
        ]:
            with pytest.raises(errors.WorkspaceArchiveWriteError, match=r"outside|damaged"):
                await session._inner.hydrate_workspace(io.BytesIO(archive), clear=True)
        assert await sh(session, "cat canary; test ! -e /tmp/x") == "kept\n"


async def test_terminals_and_ports(monkeypatch):
    options = RoomSandboxClientOptions(exposed_ports=(8000,))
    async with started(options=options) as session:
        asks = r"read name && stty -echo && printf '\303' && read more && printf '\251 %s' $name"
        update = await session.pty_exec_start(asks, tty=True, yield_time_s=0)
        number = update.process_id
        assert update.exit_code is None
        first = await session.pty_write_stdin(session_id=number, chars="you\n")
        second = await session.pty_write_stdin(session_id=number, chars="\n", yield_time_s=30)
        assert "é you" in (first.output + second.output).decode()
        assert (second.exit_code, second.process_id) == (0, None)
        with pytest.raises(errors.PtySessionNotFoundError):
            await session.pty_write_stdin(session_id=number, chars="")
        update = await session.pty_exec_start(
            "cat; seq 9000", yield_time_s=30, max_output_tokens=20
        )
        assert update.exit_code == 0 and len(update.output) < 300 < update.original_token_count
        assert (await session.pty_exec_start("echo \0")).exit_code == 126

        monkeypatch.setattr(pty_types, "PTY_PROCESSES_MAX", 9)
        starts = [session.pty_exec_start("sleep 600", yield_time_s=0) for _ in range(10)]
        await asyncio.gather(*starts)
        assert sum(p.exit_code is None for p in await session._inner.room.processes()) == 9

        server = await session.pty_exec_start(f"echo hi > page; exec {SERVE}", yield_time_s=0)
        await until(session, server, "Serving")
        with pytest.raises(RuntimeError, match="stdin is not available"):
            await session.pty_write_stdin(session_id=server.process_id, chars="x")
        endpoint = await session.resolve_exposed_port(8000)
        assert endpoint.url_for("ws") == f"ws://{endpoint.host}:{endpoint.port}/"
        assert await asyncio.to_thread(fetch, endpoint.url_for("http") + "page") == b"hi\n"
        with pytest.raises(errors.ExposedPortUnavailableError):
            await session.resolve_exposed_port(8001)
        await session.aclose()
        assert all(p.exit_code is not None for p in await session._inner.room.processes())
        with pytest.raises(OSError):
            await asyncio.to_thread(fetch, endpoint.url_for("http"))


async def test_a_snapshot_brings_back_links_owners_and_accounts_and_leaves_mounts_alone(tmp_path):
    for name in ("host", "overlay"):
        (tmp_path / name).mkdir()
        (tmp_path / name).chmod(0o777)
        (tmp_path / name / "canary").write_text("kept")
    mounts = [
        Mount(tmp_path / "host", "/workspace/sub/host", writable=True),
        Mount(tmp_path / "overlay", "/workspace/overlay", copy_on_write=True),
    ]
    ann = User(name="ann")
    manifest = Manifest(
        users=[ann],
        groups=[Group(name="team", users=[ann])],
        entries={
            "team": Dir(group=Group(name="team", users=[])),
            "t[m]p": File(content=b"new", ephemeral=True),
        },
    )
    client = RoomSandboxClient(limits=SMALL, mounts=mounts)
    snapshot = LocalSnapshotSpec(base_path=tmp_path)
    async with started(client, manifest=manifest, snapshot=snapshot) as session:
        await sh(
            session, "chmod 770 team; echo old > 't[m]p'; echo a > tmp; ln tmp b; ln -s /usr c"
        )
        await sh(session, "echo changed > overlay/new")
        await sh(session, "umask 077; echo hers > team/notes", user=ann)
        await session.aclose()
        saved, first = save(client, session), session.state.room_id
    with tarfile.open(next(tmp_path.glob("*.tar"))) as archive:
        assert not [name for name in archive.getnames() if "host" in name or "[" in name]
    async with resumed(client, saved) as session:
        assert session.state.room_id != first
        shown = await sh(session, "stat -c %h b; readlink c; cat overlay/new 't[m]p' sub/host/*")
        assert shown == "2\n/usr\nchanged\nnewkept"
        assert (await session.read(Path("team/notes"), user=ann)).read() == b"hers\n"
        with pytest.raises(errors.WorkspaceArchiveReadError):
            await session.read(Path("team/notes"))
        await sh(session, "mv sub moved", user="root")
        await session.shutdown()
        with pytest.raises(errors.WorkspaceArchiveWriteError, match="sub/host"):
            await session.start()
        assert (tmp_path / "host/canary").exists()
    next(tmp_path.glob("*.tar")).unlink()
    with pytest.raises(errors.WorkspaceStartError, match="no snapshot"):
        await client.resume(client.deserialize_session_state(json.loads(saved)))


async def test_saved_state_holds_no_secret_and_grants_nothing():
    doors = {
        "network": Network(allow=["api.example"]),
        "secrets": {"KEY": Secret("made-up-secret", ["api.example"])},
        "env": {"PLAIN": "made-up-variable"},
    }
    wide, narrow = RoomSandboxClient(limits=SMALL, **doors), RoomSandboxClient(limits=SMALL)
    async with started(wide) as session:
        saved = save(wide, session)
        assert "made-up" not in saved and "api.example" not in saved
        with pytest.raises(ConflictError, match="other limits or doors"):
            await narrow.resume(narrow.deserialize_session_state(json.loads(saved)))
        with Room() as other, pytest.raises(ConflictError, match="not this session's"):
            await wide.resume(
                wide.deserialize_session_state(json.loads(saved) | {"room_id": other.id})
            )
        with pytest.raises(ValueError):
            wide.deserialize_session_state(json.loads(saved) | {"image_id": "registry.example/x"})
        await sh(session, "echo same > /tmp/mark")
        await session.aclose()
        async with resumed(wide, saved) as again:
            assert await sh(again, "cat /tmp/mark") == "same\n"


async def test_the_first_format_of_state_opens(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("sample.tar").write_bytes(tar(entry("notes", "old")))
    sample = PROJECT / "tests/formats/openai-agents-state-v1.json"
    async with resumed(RoomSandboxClient(limits=SMALL), sample.read_text()) as session:
        assert await sh(session, "echo er >> notes; cat notes") == "older\n"


async def test_an_image_with_a_system_of_its_own(tmp_path):
    sandroom.Image.from_oci("busybox").build(name := f"agents-{os.urandom(4).hex()}")
    client, options = RoomSandboxClient(limits=SMALL), RoomSandboxClientOptions(image=name)
    snapshot = LocalSnapshotSpec(base_path=tmp_path)
    async with started(client, options=options, snapshot=snapshot) as session:
        await sh(session, "echo kept > notes")
        await session.aclose()
        saved = save(client, session)
    async with resumed(client, saved) as session:
        assert await sh(session, "cat notes; readlink /bin/sh") == "kept\nbusybox\n"
    sandroom.Image.remove(name)


_KILLED_RUNNER = """
import asyncio, json, os, sandroom
from sandroom import Limits
from sandroom.integrations.openai_agents import RoomSandboxClient, RoomSandboxClientOptions

async def main():
    small, ports = Limits(disk="64MiB"), RoomSandboxClientOptions(exposed_ports=(8000,))
    server = sandroom.connect(os.environ["URL"], os.environ["TOKEN"])
    for options in ({"keep": True}, {"client": server}):
        client = RoomSandboxClient(limits=small, **options)
        await (session := await client.create(options=ports)).start()
        await session.exec("echo unsaved > notes")
        print(json.dumps(client.serialize_session_state(session.state)), flush=True)
    os.kill(os.getpid(), 9)

asyncio.run(main())
"""


async def test_another_process_finds_a_kept_room_and_a_room_on_a_server():
    with Served() as server:
        token = server.token(limits=Limits(memory="1GiB"))  # below the default for evals
        env = os.environ | {"URL": server.url, "TOKEN": token}
        runner = subprocess.run(
            [sys.executable, "-c", _KILLED_RUNNER], env=env, capture_output=True
        )
        assert runner.returncode == -9, runner.stderr
        kept, served = runner.stdout.decode().splitlines()
        assert token not in served
        async with resumed(RoomSandboxClient(limits=SMALL, keep=True), kept) as session:
            assert session.state.room_id == json.loads(kept)["room_id"]
            assert await sh(session, "cat notes") == "unsaved\n"
            await session.aclose()
        client = RoomSandboxClient(limits=SMALL, client=server.client(token))
        async with resumed(client, served) as session:
            assert session.state.room_id == json.loads(served)["room_id"]
            await until(session, await session.pty_exec_start(SERVE, yield_time_s=0), "Serving")
            url = (await session.resolve_exposed_port(8000)).url_for("http")
            assert await asyncio.to_thread(fetch, url + "notes") == b"unsaved\n"
            assert re.search("/~(\\w+)", url)[1] not in save(client, session)


def test_the_manuals_example(capsys):
    (example,) = (
        b
        for b in blocks(PROJECT / "docs/reference/frameworks.md", "py")
        if "RoomSandboxClient" in b
    )
    exec(example, {})
    assert capsys.readouterr().out == "42\n\n"
