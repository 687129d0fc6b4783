"""langchain-tests' checks of a backend, and a real agent. test_deepagents.py runs this."""

import pytest
from deepagents import create_deep_agent
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langchain_tests.integration_tests import SandboxIntegrationTests

from sandroom import Limits, Room
from sandroom.integrations.deepagents import RoomBackend


class TestRoomBackend(SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    @classmethod
    def sandbox(cls):
        with Room() as room:
            yield RoomBackend(room)


def test_ours_commands():
    with Room(limits=Limits(output="1KiB")) as room:
        execute = RoomBackend(room).execute
        assert execute("echo a; echo b >&2; echo c; exit 3").output == "a\nb\nc\n"
        assert "syntax error" in execute("if then").output
        assert execute(f"printf {'x' * 200_000} | wc -c; ls -A /tmp").output == "200000\n"
        assert execute("seq 10000").truncated and execute("echo \0").exit_code == 126
        assert "missing rule is 'index.example'" in execute("getent ahosts index.example").output
        stopped = execute("echo begun; sleep 30", timeout=1)
        assert stopped.exit_code == 124 and stopped.output.startswith("begun\n")


class Scripted(GenericFakeChatModel):
    def bind_tools(self, tools, **options):
        return self


def test_ours_agent():
    calls = [
        ("write_file", {"file_path": "/workspace/sum.py", "content": "print(6 * 7)"}),
        ("execute", {"command": "python sum.py | tee answer"}),
    ]
    turns = [AIMessage("", tool_calls=[{"name": n, "args": a, "id": n}]) for n, a in calls]
    with Room() as room:
        model = Scripted(messages=iter([*turns, AIMessage("done")]))
        agent = create_deep_agent(model=model, backend=RoomBackend(room))
        messages = agent.invoke({"messages": [("user", "Multiply.")]})["messages"]
        assert messages[-2].text.startswith("42") and room.read_file("answer") == b"42\n"
