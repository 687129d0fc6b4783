"""Inspect's own checks of a provider, and real evals. test_inspect.py runs this."""

import pytest
from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import includes
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash, python
from inspect_ai.util import OutputLimitExceededError, SandboxUnavailableError
from inspect_ai.util._sandbox.registry import registry_find_sandboxenv
from inspect_ai.util._sandbox.self_check import *  # noqa: F403

from sandroom.model.operations import ListRooms
from sandroom.sdk.link import call_now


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


def evaluated(samples, sandbox, folder):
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
    task = Task(dataset=samples, solver=solver, scorer=includes(), sandbox=sandbox)
    model = get_model("mockllm/model", custom_outputs=respond)
    (log,) = eval(task, model=model, log_dir=str(folder), display="none")
    assert log.status == "success", log.error
    assert call_now(None, ListRooms()) == []
    return {sample.id: sample.scores["includes"].value for sample in log.samples}


def test_ours_eval(tmp_path):
    samples = [
        Sample("bash: wc -l < data.txt", target="3", files={"data.txt": "a\nb\nc\n"}),
        Sample("python: print(open('made').read() * 2)", target="abab", setup="printf ab > made"),
        Sample("bash: ls data.txt made 2>&1 | grep -c 'No such'", target="2"),
        Sample("python: print(6 * 7)", target="43"),
    ]
    assert evaluated(samples, "sandroom", tmp_path) == {1: "C", 2: "C", 3: "C", 4: "I"}


def test_ours_policy_and_dockerfile(tmp_path):
    (policy := tmp_path / "policy.toml").write_text('env = {WORD = "plum"}\n[limits]\ntimeout = 1')
    samples = [
        Sample("bash: echo $WORD", target="plum"),
        Sample("bash: sleep 30", target="timeout"),
    ]
    assert evaluated(samples, ("sandroom", str(policy)), tmp_path) == {1: "C", 2: "C"}
    (recipe := tmp_path / "Dockerfile").write_text("FROM host\nRUN echo pear > /etc/fruit")
    samples = [Sample("bash: cat /etc/fruit", target="pear")]
    assert evaluated(samples, ("sandroom", str(recipe)), tmp_path) == {1: "C"}
