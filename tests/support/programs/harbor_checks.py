"""Runs beside Harbor, with only a loopback, in the folder that test_harbor.py has filled."""

import asyncio
import json
import os
import shlex
import subprocess
import sys
import threading
from contextlib import asynccontextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from harbor.cli.main import app
from harbor.models.task.config import EnvironmentConfig, NetworkPolicy
from harbor.models.trial.paths import TrialPaths

import sandroom
from sandroom.api.operations.rooms import ListRooms
from sandroom.integrations.harbor import RoomEnvironment
from sandroom.sdk.transport.routing import call_now

PORT, CANARY = 8099, 8100
IMAGE = f"127.0.0.1:{PORT}/base:1"
MANUAL = Path(__file__).parents[3] / "docs/reference/frameworks.md"
pytestmark = pytest.mark.anyio
requests = {PORT: [], CANARY: []}


class Site(SimpleHTTPRequestHandler):
    def log_request(self, *_):
        requests[self.server.server_port].append(self.requestline.rpartition(" ")[0])

    def log_message(self, *_):
        pass


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session", autouse=True)
def site():
    for port in requests:
        server = ThreadingHTTPServer(("127.0.0.1", port), partial(Site, directory="site"))
        threading.Thread(target=server.serve_forever, daemon=True).start()
    os.environ["PIP_INDEX_URL"] = f"http://127.0.0.1:{PORT}/simple"
    os.environ["HARBOR_TELEMETRY"] = "0"


@pytest.fixture(autouse=True)
def leaves_no_room():
    yield
    assert not call_now(None, ListRooms())


@asynccontextmanager
async def started(folder, config=None, *, force_build=False, **options):
    (definition := folder / "environment").mkdir(exist_ok=True)
    config = EnvironmentConfig(**{"docker_image": IMAGE} | (config or {}))
    environment = RoomEnvironment(definition, "task", "one", TrialPaths(folder), config, **options)
    await environment.start(force_build)
    try:
        yield environment
    finally:
        await environment.stop(delete=True)


async def output(environment, command, **options):
    result = await environment.service_exec(command, **options)
    assert result.return_code == 0, result.stderr
    return result.stdout.strip()


@pytest.mark.parametrize(("agent", "reward"), [("oracle", 1), ("nop", 0)])
def test_the_runner(agent, reward):
    (line,) = (line for line in MANUAL.read_text().splitlines() if line.startswith("harbor run -p"))
    arguments = shlex.split(line.replace("oracle", agent))[1:]
    app([*arguments, "--job-name", agent, "-n", "5", "--quiet"], standalone_mode=False)
    trials = {path.name.split("__")[0]: path for path in Path("jobs", agent).glob("*__*")}
    assert len(trials) == 6
    for name, trial in trials.items():
        result = json.loads((trial / "result.json").read_text())
        logs = "".join(f"\n{path}:\n{path.read_text()}" for path in trial.rglob("*.txt"))
        assert not result["exception_info"], logs
        assert result["verifier_result"]["rewards"] == {"reward": reward}, (name, logs)
    assert (trials["services"] / "artifacts/data/count").read_text() == f"{reward}\n"
    if reward:
        assert (trials["tmux"] / "artifacts/logs/artifacts/answer").read_text() == "42\n"
        assert "may not reach" in (trials["install"] / "agent/canary.txt").read_text()
        assert not requests[CANARY]
    assert requests[PORT].count("GET /v2/base/manifests/1") == 1


async def test_resources_and_the_callers_cap(tmp_path):
    resources = {"cpus": 0.5, "memory_mb": 300, "storage_mb": 2000}
    async with started(tmp_path, resources) as environment:
        got = environment.services["main"].enforced
        assert (got.cpus, got.memory, got.disk) == (0.5, 300 << 20, 2000 << 20)
        assert (got.timeout, got.lifetime) == (None, None)
    (policy := tmp_path / "policy.toml").write_text('[limits]\nmemory = "200MiB"\n[env]\nA = "b"')
    with pytest.warns(sandroom.SandroomWarning, match="more memory"):
        async with started(tmp_path, resources, policy=policy, override_cpus=1) as environment:
            got = environment.services["main"].enforced
            assert (got.cpus, got.memory) == (1, 200 << 20)
            assert await output(environment, "echo $A") == "b"


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        ({"gpus": 1}, {}, "GPU"),
        ({"os": "windows"}, {}, "Windows"),
        ({}, {"wall": "isolate"}, "isolate wall cannot"),
        ({}, {"wal": "gvisor"}, "Unknown option 'wal'"),
        ({}, {"auto_mounting": True}, "automatic host mounts"),
        ({"docker_image": None}, {}, "no environment definition"),
        *(
            ({}, {"phase_network_policies": [policy]}, message)
            for host, message in [("10.0.0.0/8", "CIDR"), ("10.0.0.5", "does not allow")]
            for policy in [NetworkPolicy(network_mode="allowlist", allowed_hosts=[host])]
        ),
    ],
)
async def test_what_cannot_be_honoured_is_an_error(tmp_path, config, options, message):
    with pytest.raises(Exception, match=message):
        async with started(tmp_path, config, **options):
            pass


async def test_commands(tmp_path):
    heard = []

    async def hear(text, stream):
        heard.append((stream, text))

    async with started(tmp_path, {"env": {"A": "task", "B": "task"}}) as environment:
        with environment.scoped_output_callback(hear), environment.with_default_user(500):
            result = await environment.exec("echo $A $B $UID; exit 3", env={"B": "own"})
        assert (result.return_code, heard) == (3, [("stdout", "task own 500\n")])
        assert (await environment.exec("true", cwd="/absent")).return_code == 126
        with pytest.raises(RuntimeError, match="timed out"):
            await environment.exec("sleep 600", timeout_sec=1)

        await output(environment, "mkfifo /tmp/started /tmp/go /tmp/done")
        agent = asyncio.create_task(
            environment.exec("cd /tmp; echo >started; cat go >done; sleep 600")
        )
        await output(environment, "cat /tmp/started")
        agent.cancel()
        await asyncio.wait([agent])
        assert await output(environment, "echo on >/tmp/go & cat /tmp/done", timeout_sec=60) == "on"


async def test_attach_opens_a_shell_in_main(tmp_path):
    typing, terminal = os.openpty()
    os.write(typing, b"echo attached >/tmp/seen; exit\n")
    before = os.dup(0)
    async with started(tmp_path) as environment:
        os.dup2(terminal, 0)
        try:
            await environment.attach()
        finally:
            os.dup2(before, 0)
        assert await output(environment, "cat /tmp/seen") == "attached"


async def test_tools_keep_their_own_registries_if_a_phase_has_an_allowlist(tmp_path):
    listed = NetworkPolicy(network_mode="allowlist", allowed_hosts=["a.example"])
    for phases, index in (([], os.environ["PIP_INDEX_URL"]), ([listed], "")):
        async with started(tmp_path, phase_network_policies=phases) as environment:
            assert await output(environment, "echo $PIP_INDEX_URL") == index


async def test_force_build_prefers_the_dockerfile(tmp_path):
    (tmp_path / "environment").mkdir()
    (tmp_path / "environment/Dockerfile").write_text(f"FROM {IMAGE}\nENV ORIGIN=built")
    for force_build, origin in ((False, ""), (True, "built")):
        async with started(tmp_path, force_build=force_build) as environment:
            assert await output(environment, "echo $ORIGIN") == origin


async def test_transfers_keep_modes_and_symlinks(tmp_path):
    (source := tmp_path / "source").mkdir()
    (source / "private").mkdir(mode=0o700)
    (canary := tmp_path / "canary").write_text("the host's")
    modes = {"private/key": 0o600, "run": 0o750, "log.txt": 0o666}
    for name, mode in modes.items():
        (source / name).write_text(name)
        (source / name).chmod(mode)
    links = {"private/up": "../run", "here": ".", "outside": str(canary), "chain": "here/../canary"}
    for name, target in links.items():
        (source / name).symlink_to(target)

    async with started(tmp_path) as environment:
        await output(environment, "mkdir /to; ln -s /etc/group /to/run; mkfifo /to/pipe")
        await environment.upload_dir(source, "/to")
        await environment.upload_file(source / "run", "/tmp")
        await environment.upload_file(source / "run", "/new/name")
        listing = "stat -c '%a %U' /to/{private,private/key,run,log.txt} /tmp/run /new/name"
        expected = [f"{mode} root" for mode in (700, 600, 750, 666, 750, 750)]
        assert (await output(environment, listing)).splitlines() == expected
        assert await output(environment, "readlink /to/outside") == str(canary)

        def names(folder):
            return {
                str(path.relative_to(tmp_path / folder)) for path in (tmp_path / folder).rglob("*")
            }

        for _ in range(2):
            await environment.download_dir("/to", back := tmp_path / "back")
        assert names("back") == {*modes, "private", "private/up", "here"}
        assert os.readlink(back / "private/up") == "../run"
        assert [(back / name).stat().st_mode & 0o777 for name in modes] == [0o600, 0o750, 0o644]
        await environment.download_dir_with_exclusions(
            source_dir="/to", target_dir=tmp_path / "some", exclude=["private", "*.txt"]
        )
        assert names("some") == {"run", "here"}
        await environment.download_dir_filtered(
            source_dir="/to", target_dir=tmp_path / "logs", include=["*.txt"], protect=["run"]
        )
        assert names("logs") == {"log.txt", "run"}
        await environment.download_file("/to/private/up", tmp_path / "file")
        assert (tmp_path / "file").read_text() == "run"


async def test_the_network_follows_each_phase_within_the_callers_policy(tmp_path):
    host = "host.sandroom.internal"
    (policy := tmp_path / "policy.toml").write_text(
        f'[network]\nallow = ["{host}:{CANARY}", "*.example"]'
    )
    shut = NetworkPolicy(network_mode="no-network")
    async with started(tmp_path, policy=policy, network_policy=shut) as environment:
        for phase, is_open in [
            (shut, False),
            (NetworkPolicy(), True),
            (NetworkPolicy(network_mode="allowlist", allowed_hosts=["a.example"]), False),
            (NetworkPolicy(network_mode="allowlist", allowed_hosts=[host]), True),
            (shut, False),
        ]:
            await environment.set_network_policy(phase)
            result = await environment.exec(f"wget -qO- {host}:{CANARY}")
            assert (result.return_code == 0, len(requests[CANARY])) == (is_open, is_open), phase
            requests[CANARY].clear()


async def test_other_services_and_the_callers_mounts(tmp_path):
    (overlay := tmp_path / "overlay.yaml").write_text(
        f"services: {{side: {{image: '{IMAGE}', command: sleep 600, working_dir: /etc}}}}"
    )
    (data := tmp_path / "data").mkdir()
    (out := tmp_path / "out").mkdir(mode=0o777)
    (data / "given").write_text("given")
    mounts = [
        {"type": "bind", "source": str(data), "target": "/data", "read_only": True},
        {"type": "bind", "source": str(out), "target": "/out"},
    ]
    config = {"env": {"ONLY": "main"}}
    async with started(tmp_path, config, extra_docker_compose=[overlay], mounts=mounts) as both:
        assert await output(both, "! touch /data/new && cp /data/given /out; echo $ONLY") == "main"
        assert (out / "given").read_text() == "given"
        assert await output(both, "echo $ONLY $PWD", service="side") == "/etc"
        await output(both, "setsid sleep 601 &>/dev/null &")
        await both.stop_service("main")
        assert "sleep" not in await output(both, "cat /proc/[0-9]*/comm")
        assert await both.service_is_dir("/home", service="side")
        await both.service_download_dir("/etc", tmp_path / "etc", service="side")
        assert "app:" in (tmp_path / "etc/passwd").read_text()


async def test_a_task_gets_no_host_path_or_variable(tmp_path, monkeypatch):
    monkeypatch.setenv("CANARY", "the host's")
    (tmp_path / "environment").mkdir()
    for setting, message in [
        ("volumes: ['..:/host']", "outside"),
        ("environment: ['A=$CANARY']", "CANARY"),
        ("privileged: true", "privileged"),
    ]:
        file = tmp_path / "environment/docker-compose.yaml"
        file.write_text(f"services:\n  main:\n    {setting}")
        with pytest.raises(sandroom.InvalidRequestError, match=message):
            async with started(tmp_path):
                pass


async def test_through_a_server_with_a_tenants_default_terms(tmp_path, monkeypatch):
    cli = [sys.executable, "-m", "sandroom"]
    token = subprocess.check_output([*cli, "token", "create", "--tenant", "harbor"], text=True)
    serve = [*cli, "serve", "--port", "8700", "--save", "0"]
    no_guests = os.environ | {"SANDROOM_QEMU": "absent", "SANDROOM_RUNSC": "absent"}
    with subprocess.Popen(serve, stderr=subprocess.PIPE, text=True, env=no_guests) as server:
        try:
            assert any('"listening"' in line for line in server.stderr)
            with monkeypatch.context() as patch:
                patch.setenv("SANDROOM_URL", "http://127.0.0.1:8700")
                patch.setenv("SANDROOM_TOKEN", token.strip())
                async with started(tmp_path, {"docker_image": "host"}) as environment:
                    (tmp_path / "file").write_text("sent")
                    await environment.upload_file(tmp_path / "file", "/logs/agent")
                    assert await output(environment, "cat /logs/agent/file") == "sent"
                    (room,) = sandroom.connect().rooms()
                    assert (room.lease, room.labels["harbor.task"]) == (120, "task")
                assert not sandroom.connect().rooms()
        finally:
            server.terminate()
