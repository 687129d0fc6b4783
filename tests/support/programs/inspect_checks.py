"""Inspect's own checks of a provider, and real evals. test_inspect.py runs this."""

import asyncio
import os
import re
import shlex
import subprocess

import pytest
from inspect_ai import Task, eval, task_with
from inspect_ai.dataset import Sample
from inspect_ai.log import list_eval_logs, read_eval_log
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import includes
from inspect_ai.solver import generate, solver, use_tools
from inspect_ai.tool import bash, python
from inspect_ai.util import (
    ComposeConfig,
    OutputLimitExceededError,
    SandboxUnavailableError,
    sandbox,
)
from inspect_ai.util import SandboxEnvironmentSpec as Spec
from inspect_ai.util._sandbox.registry import registry_find_sandboxenv
from inspect_ai.util._sandbox.self_check import *  # noqa: F403

from sandroom import Image, NotFoundError, Room, SandroomError
from sandroom.api.operations.images import RemoveImage
from sandroom.api.operations.rooms import ListRooms
from sandroom.integrations import inspect_config
from sandroom.integrations.inspect import RoomEnvironment
from sandroom.sdk.transport.routing import call_now


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def sandbox_env(anyio_backend):
    provider = registry_find_sandboxenv("sandroom")  # through the entry point
    environments = await provider.sample_init("checks", None, {})
    yield environments["default"]
    await provider.sample_cleanup("checks", None, environments, False)


async def test_ours_floods_and_closed_rooms(sandbox_env):
    with pytest.raises(OutputLimitExceededError, match="10 MiB"):
        await sandbox_env.exec(["head", "-c", "11M", "/dev/zero"])
    assert "128 KiB" in (await sandbox_env.exec(["echo", "x" * 200_000])).stderr
    await sandbox_env.room.close()
    with pytest.raises(SandboxUnavailableError):
        await sandbox_env.exec(["true"])


async def test_ours_a_denial_is_explained(sandbox_env):
    result = await sandbox_env.exec(["getent", "ahosts", "index.example"])
    assert "network is shut" in result.stderr and "registries=True" in result.stderr


async def test_ours_a_failed_start_leaves_no_room(anyio_backend, tmp_path):
    too_long = "é" * 70_000  # few enough characters for an image, but too many bytes to run
    (recipe := tmp_path / "Dockerfile").write_text(f'FROM host\nENTRYPOINT ["echo", "{too_long}"]')
    with pytest.raises(SandroomError, match="128 KiB"):
        await RoomEnvironment.sample_init("checks", str(recipe), {})
    assert call_now(None, ListRooms()) == []


def evaluated(task, sandbox, folder, *first, **options):
    """The model runs each input with a tool, and answers with what that printed.

    The solvers in `first` run before it.
    """

    def respond(messages, *_):
        if messages[-1].role == "tool":
            output = ModelOutput.from_content(
                "mockllm", str(messages[-1].error or messages[-1].text)
            )
        else:
            tool, _, text = messages[-1].text.partition(": ")
            argument = {"bash": "command", "python": "code"}[tool]
            output = ModelOutput.for_tool_call("mockllm", tool, {argument: text})
        output.usage = ModelUsage()  # counting tokens would need a download
        return output

    steps = [*first, use_tools(bash(), python()), generate()]
    task = task_with(task, solver=steps, scorer=includes())
    model = get_model("mockllm/model", custom_outputs=respond)
    (log,) = eval(
        task, model=model, log_dir=str(folder), display="none", sandbox=sandbox, **options
    )
    assert log.status == "success", log.error.message
    assert call_now(None, ListRooms()) == []
    return {sample.id: sample.scores["includes"].value for sample in log.samples}


def test_ours_eval(tmp_path):
    samples = [
        Sample("bash: wc -l < data.txt", target="3", files={"data.txt": "a\nb\nc\n"}),
        Sample("python: print(open('made').read() * 2)", target="abab", setup="printf ab > made"),
        Sample("bash: ls data.txt made 2>&1 | grep -c 'No such'", target="2"),
        Sample("python: print(6 * 7)", target="43"),
    ]
    assert evaluated(Task(samples, sandbox="sandroom"), None, tmp_path) == {
        1: "C",
        2: "C",
        3: "C",
        4: "I",
    }


def test_ours_policy_and_dockerfile(tmp_path):
    (policy := tmp_path / "policy.toml").write_text('env = {WORD = "plum"}\n[limits]\ntimeout = 1')
    samples = [
        Sample("bash: echo $WORD", target="plum"),
        Sample("bash: sleep 30", target="timeout"),
    ]
    assert evaluated(Task(samples, sandbox=("sandroom", str(policy))), None, tmp_path) == {
        1: "C",
        2: "C",
    }
    (recipe := tmp_path / "Dockerfile").write_text("FROM host\nRUN echo pear > /etc/fruit")
    samples = [Sample("bash: cat /etc/fruit", target="pear")]
    assert evaluated(Task(samples, sandbox=("sandroom", str(recipe))), None, tmp_path) == {1: "C"}


def test_ours_a_docker_task_gets_its_own_image(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    start = """ENTRYPOINT ["sh", "-c", "echo $0 > /tmp/started"]"""
    for name in ("Dockerfile", "other.Dockerfile"):
        (tmp_path / name).write_text(f"FROM host\nENV NAME=[{name}]\n{start}")
    command = (
        "bash: timeout 20 sh -c 'until grep tail /tmp/started; do sleep .1; done' && echo $NAME"
    )
    samples = [
        Sample(command, target="[Dockerfile]"),
        Sample(command, target="[other.Dockerfile]", sandbox=("docker", "other.Dockerfile")),
    ]
    task = Task(dataset=samples, sandbox="docker")
    assert evaluated(task, "sandroom", tmp_path) == {1: "C", 2: "C"}
    task = Task(dataset=[Sample(command, target="[other")], sandbox=("docker", "other.Dockerfile"))
    assert evaluated(task, "sandroom", tmp_path) == {1: "C"}


COMPOSE = """
include: [../shared.yaml]
services:
  setup: {image: host, command: "true"}
  agent:
    image: host
    x-default: true
    environment: {FLAG: "${SAMPLE_METADATA_THE_FLAG}"}
    depends_on:
      setup: {condition: service_completed_successfully}
      victim: {condition: service_healthy}
"""
SHARED = """
services:
  victim:
    image: host
    command: python3 -m http.server 8000 -d /tmp
    ports: ["8000"]
    healthcheck: {test: "curl -fs localhost:8000", interval: 100ms, retries: 600}
"""


def test_ours_a_compose_task_with_a_policy(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "challenge").mkdir()
    (tmp_path / "challenge/any-name.yaml").write_text(COMPOSE)
    (tmp_path / "shared.yaml").write_text(SHARED)
    (tmp_path / "Dockerfile").write_text("FROM the-wrong-one")
    (tmp_path / "policy.toml").write_text('env = {WORD = "plum"}')

    @solver
    def look_around():
        async def solve(state, _):
            with pytest.raises(ValueError, match="setup"):
                sandbox("setup")
            connection = await sandbox("victim").connection(user="root")
            assert [port.container_port for port in connection.ports] == [8000]
            shell = {"input": b"id -un >> /tmp/page", "env": {"PATH": os.defpath}, "check": True}
            subprocess.run(shlex.split(connection.command), **shell)
            return state

        return solve

    command = "bash: getent ahosts index.example; echo $FLAG $WORD $(curl -s victim:8000/page)"
    sample = Sample(
        command,
        target="pear plum from root",
        metadata={"the flag": "pear"},
        files={"victim:/tmp/page": "from\n"},
    )
    task = Task([sample], sandbox=("docker", "challenge/any-name.yaml"))
    assert evaluated(task, ("sandroom", "policy.toml"), tmp_path, look_around()) == {1: "C"}
    (log,) = map(read_eval_log, list_eval_logs(str(tmp_path)))
    told = [event.message.message for event in log.samples[0].events if event.event == "logger"]
    assert any("victim" in text and "the internet" in text for text in told), told
    assert any('allow "index.example"' in text for text in told), told


def test_ours_dockers_default_image_and_a_compose_config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image().env({"NAME": "stand-in"}).build("python:3.12-bookworm")
    config = ComposeConfig(services={"default": {"image": "host", "environment": ["NAME=given"]}})
    samples = [
        Sample("bash: echo [$NAME]", target="[]"),
        Sample("bash: echo [$NAME]", target="[stand-in]", sandbox="docker"),
        Sample("bash: echo [$NAME]", target="[given]", sandbox=Spec("docker", config)),
    ]
    try:
        assert evaluated(Task(samples), "sandroom", tmp_path) == {1: "C", 2: "C", 3: "C"}
    finally:
        call_now(None, RemoveImage(image="python:3.12-bookworm"))


def test_ours_rooms_stay_without_cleanup(tmp_path, capsys):
    task = Task([Sample("bash: echo left | tee note", target="left")], sandbox="sandroom")
    assert evaluated(task, None, tmp_path, sandbox_cleanup=False) == {1: "C"}
    (room_id,) = re.findall(r"cleanup sandroom (\S+)", capsys.readouterr().out)
    with Room.connect(room_id) as room:  # in another process, since this one lists no room
        assert room.read_file("note") == b"left\n"
        with pytest.raises(NotFoundError):
            asyncio.run(RoomEnvironment.cli_cleanup("rm-absent"))
        asyncio.run(RoomEnvironment.cli_cleanup(None))
        assert room.state == "closed"


FILES = {
    "compose.yaml": "services: {default: {image: compose}}",
    "env.yaml": "services: {default: {image: env}}",
    "local.yaml": "services: {default: {image: mine, x-local: true}}",
    "nameless.yaml": "services: {web: {image: web}}",
    "values.yaml": "services: {default: {image: k8s, runtimeClassName: gvisor}}",
    "Dockerfile": "FROM host",
    "sandroom.toml": "wall = 'gvisor'",
    "image.toml": "image = 'stored'",
    "packages.toml": "packages = ['numpy']",
}


def planned(folder, chosen, of_task, of_sample, files):
    """Gives the policy's name, and the default service's image or Dockerfile."""
    for name in files.split():
        (folder / name).write_text(FILES[name])
    specs = [spec and Spec(*spec.split(":")) for spec in (chosen, of_task, of_sample)]
    policy, project = inspect_config.plan_for(inspect_config.Declared(*specs, str(folder)), {})
    service = project and project.services[inspect_config.default_service(project)]
    source = service and (service.image or service.build.dockerfile)
    if service and service.pull_policy == "never":
        source += ", not pulled"
    return tuple(path and os.path.basename(path) for path in (policy, source))


@pytest.mark.parametrize(
    ("chosen", "of_task", "of_sample", "files", "expected"),
    [
        ("sandroom", "sandroom", None, "", (None, None)),
        ("sandroom", "local", None, "", (None, None)),
        ("sandroom", "sandroom", None, "Dockerfile", (None, "Dockerfile")),
        ("sandroom", "docker", None, "", (None, "python:3.12-bookworm")),
        ("sandroom", "docker", None, "compose.yaml Dockerfile", (None, "compose")),
        ("sandroom", "docker:env.yaml", None, "env.yaml compose.yaml", (None, "env")),
        ("sandroom", "docker:local.yaml", None, "local.yaml", (None, "mine, not pulled")),
        ("sandroom", "docker", "docker:env.yaml", "env.yaml compose.yaml", (None, "env")),
        ("sandroom:env.yaml", "docker", None, "env.yaml compose.yaml", (None, "env")),
        (
            "sandroom:sandroom.toml",
            "docker",
            None,
            "sandroom.toml Dockerfile",
            ("sandroom.toml", "Dockerfile"),
        ),
        (
            "sandroom:sandroom.toml",
            "sandroom",
            None,
            "sandroom.toml Dockerfile",
            ("sandroom.toml", None),
        ),
        (
            "sandroom:sandroom.toml",
            None,
            "docker:env.yaml",
            "sandroom.toml env.yaml",
            ("sandroom.toml", "env"),
        ),
        ("sandroom:env.yaml", None, None, "sandroom.toml env.yaml", ("sandroom.toml", "env")),
        (
            "sandroom:image.toml",
            "docker:env.yaml",
            None,
            "image.toml env.yaml",
            ("image.toml", None),
        ),
        ("sandroom:packages.toml", "docker", None, "packages.toml", ("packages.toml", None)),
    ],
)
def test_ours_each_sample_gets_its_own_environment(
    tmp_path, chosen, of_task, of_sample, files, expected
):
    assert planned(tmp_path, chosen, of_task, of_sample, files) == expected


@pytest.mark.parametrize(
    ("of_task", "files", "words"),
    [
        ("docker:gone.Dockerfile", "Dockerfile", "gone.Dockerfile"),
        ("docker:gone.yaml", "compose.yaml", "gone.yaml"),
        ("docker:nameless.yaml", "nameless.yaml", "x-default"),
        ("k8s:values.yaml", "values.yaml compose.yaml", "runtimeClassName"),
    ],
)
def test_ours_an_environment_is_never_dropped(tmp_path, of_task, files, words):
    with pytest.raises(SandroomError, match=words):
        planned(tmp_path, "sandroom", of_task, None, files)


def test_ours_an_eval_that_hides_its_task_is_refused():
    with pytest.raises(SandroomError, match="version of Inspect"):
        inspect_config.declared_for(None, {"__sample_id__": 1})
