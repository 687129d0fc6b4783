"""Inspect's own checks of a provider, and real evals. test_inspect.py runs this."""

import pytest
from inspect_ai import Task, eval, task_with
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import includes
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash, python
from inspect_ai.util import ComposeConfig, OutputLimitExceededError, SandboxUnavailableError
from inspect_ai.util._sandbox.registry import registry_find_sandboxenv
from inspect_ai.util._sandbox.self_check import *  # noqa: F403

from sandroom import InvalidRequestError
from sandroom.api.operations.rooms import ListRooms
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
    with pytest.raises(InvalidRequestError, match="128 KiB"):
        await registry_find_sandboxenv("sandroom").task_init("checks", str(recipe))
    assert call_now(None, ListRooms()) == []


def evaluated(task, sandbox, folder):
    """The model runs each input with a tool, and answers with what that printed."""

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

    solver = [use_tools(bash(), python()), generate()]
    task = task_with(task, solver=solver, scorer=includes())
    model = get_model("mockllm/model", custom_outputs=respond)
    (log,) = eval(task, model=model, log_dir=str(folder), display="none", sandbox=sandbox)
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


@pytest.mark.parametrize(
    ("of_task", "of_sample", "files", "words"),
    [
        (("docker", "compose.yaml"), None, "compose.yaml", "compose.yaml"),
        (("docker", "env.yaml"), None, "env.yaml Dockerfile", "env.yaml"),
        (("docker", ComposeConfig(services={})), None, "", "ComposeConfig"),
        (("docker", "gone.Dockerfile"), None, "", "gone.Dockerfile"),
        ("docker", None, "compose.yml Dockerfile", "compose.yml"),
        ("docker", None, "Dockerfile sandroom.toml", "names no image"),
        ("sandroom", None, "compose.yaml", "compose.yaml"),
        (None, ("docker", "compose.yaml"), "", "compose.yaml"),
        (None, ("docker", "env.yaml"), "", "env.yaml"),
        (None, ("docker", "Dockerfile"), "sandroom.toml", "would replace"),
    ],
)
def test_ours_an_environment_is_never_dropped(
    tmp_path, monkeypatch, of_task, of_sample, files, words
):
    monkeypatch.chdir(tmp_path)
    for name in files.split():
        (tmp_path / name).touch()
    task = Task(dataset=[Sample("bash: true", sandbox=of_sample)], sandbox=of_task)
    # Inspect raises an early error, and logs a later one as the eval's failure.
    with pytest.raises((InvalidRequestError, AssertionError), match=words):
        evaluated(task, "sandroom", tmp_path)
