"""An MCP server's tools as host functions."""

import asyncio
import os
import sys

import pytest
from mcp import Client
from support import eventually
from support.programs import mcp_shop

from sandroom import AsyncIsolate, AsyncRoom, InvalidRequestError, Isolate, McpTools, SandroomError
from sandroom.sdk.mcp_tools import function_names


def test_a_command_lives_as_long_as_its_block():
    with McpTools([sys.executable, mcp_shop.__file__], prefix="shop") as tools:
        isolate = Isolate(functions=tools)
        assert (
            "get_price(args: { item: string }): Promise<{ cents: number }>;" in isolate.describe()
        )
        assert isolate.run("await host.shop.get_price({ item: 'tea' })").value == {"cents": 3}
        assert isolate.run("await host.shop.fail()").error.message == "Sold out."
        assert isolate.run("(await host.shop.picture({}))[0].mimeType").value == "a/b"
        pid = int(isolate.run("await host.shop.pid()").value)
        assert os.path.exists(f"/proc/{pid}")
    eventually(lambda: not os.path.exists(f"/proc/{pid}"))
    with isolate:
        assert "is closed" in isolate.run("await host.shop.pid()").error.message


def test_a_server_that_dies_or_never_starts_is_an_error():
    with (
        McpTools([sys.executable, mcp_shop.__file__]) as tools,
        Isolate(functions=tools) as isolate,
    ):
        assert "closed" in isolate.run("await host.exit()").error.message
    for command, timeout, cause in [
        ("/nonexistent", 60, "No such file"),
        ("cat >/dev/null", 0.1, "within"),
    ]:
        words = ["sh", "-c", command] if " " in command else [command]
        with pytest.raises(SandroomError, match=cause), McpTools(words, timeout=timeout):
            pass


def test_an_open_client_with_chosen_tools_and_approval():
    async def main():
        async with Client(mcp_shop.server) as client:
            chosen = McpTools(client, only=["get-price", "fail"], approval=["fail"])
            async with chosen as tools, AsyncRoom(functions=tools) as room:
                assert {name: each.approval for name, each in tools.items()} == {
                    "get_price": False,
                    "fail": True,
                }
                assert (await room.run("host.get_price(item='pear')")).value == {"cents": 4}
                assert (await room.describe()).count("Needs approval") == 1
            with pytest.raises(InvalidRequestError, match="no tool 'get_price'"):
                await McpTools(client.session, approval=["get_price"]).__aenter__()
            assert not (await client.call_tool("pid")).is_error

    asyncio.run(main())


def test_a_marked_tool_waits_for_approval():
    async def main():
        async with (
            Client(mcp_shop.server) as client,
            McpTools(client, approval=True) as tools,
            AsyncIsolate(functions=tools) as isolate,
        ):
            (call,) = (await isolate.run("await host.get_price({ item: 'tea' })")).pending
            assert (await isolate.resume(approve=[call.id])).value == {"cents": 3}

    asyncio.run(main())


def test_a_url_with_headers(served):
    async def main():
        headers = {"Authorization": f"Bearer {served.token()}"}
        async with (
            McpTools(f"{served.url}/mcp", headers=headers) as tools,
            AsyncIsolate(functions=tools) as isolate,
        ):
            assert (await isolate.run("await host.reset()")).value == "Done."

    asyncio.run(main())


def test_each_tool_gets_a_name_of_its_own():
    wanted = {"a_b": "a_b", "a-b": "a_b_3", "a b": "a_b_2", "x.import": "x.import_"}
    wanted |= {"2fa": "tool_2fa", "_own": "own", "é": "tool_", "then": "then_"}
    assert function_names(wanted) == wanted
