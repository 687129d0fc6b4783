import asyncio
import base64
import json
import os
import sys

import httpx2
import pytest
from mcp import Client, StdioServerParameters
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client
from support import PROJECT, eventually, host_processes, unique_seconds

from sandroom import Room, pending_calls

CHART = "import matplotlib.pyplot as plt; plt.plot([1, 4, 2]); plt.show()"


async def text_of(client, tool, fails=False, **arguments):
    result = await client.call_tool(tool, arguments)
    assert result.is_error == fails, result
    return result.content[0].text


def test_on_stdio_under_the_operators_policy(servers):
    allowed, other = servers.start(), servers.start()
    flags = ["--package", "matplotlib", "--package", "pandas"]  # the layer that other tests use
    flags += ["--allow", allowed.rule, "--timeout", "200"]
    command = StdioServerParameters(
        command=sys.executable, args=["-m", "sandroom", "mcp", *flags], env=dict(os.environ)
    )

    async def main():
        async with Client(stdio_client(command)) as client:
            tools = (await client.list_tools()).tools
            assert len(tools) == 7 and all(len(tool.description) > 40 for tool in tools)
            await text_of(client, "write_file", path="d/a.txt", content="é")
            assert await text_of(client, "run_code", code="x = open('d/a.txt').read(); x") == "'é'"
            assert "NameError" in await text_of(client, "run_code", True, code="x, y")
            assert await text_of(client, "run_code", code="7 as number", language="ts") == "7"
            assert "a.txt" in await text_of(client, "list_files", path="d")
            _, chart = (await client.call_tool("run_code", {"code": CHART})).content
            assert chart.mime_type == "image/png" and base64.b64decode(chart.data)[1:4] == b"PNG"
            await text_of(client, "run_code", code="plt.plot([1]); plt.savefig('c.png')")
            assert (await client.call_tool("read_file", {"path": "c.png"})).content[
                0
            ].type == "image"
            await text_of(client, "run_command", command="cd /tmp")
            assert await text_of(client, "run_command", command="pwd") == "/tmp"
            assert "shell restarted" in await text_of(client, "run_command", command="exit")
            assert len(await text_of(client, "run_command", command="seq 1000000")) < 31_000
            assert await text_of(client, "run_command", command=f"curl -s {allowed.url}") == "hello"
            fetch = {"command": f"curl -f {other.url}"}
            denied = await text_of(client, "run_command", True, **fetch)
            assert "[exit code 22]" in denied and f"missing rule is '{other.rule}'" in denied
            widened = await text_of(client, "run_command", True, **fetch, network={"allow": ["*"]})
            assert "unknown field" in widened and not other.requests
            assert "timeout" in await text_of(
                client, "run_command", True, command="sleep 9", timeout=0.1
            )
            await text_of(client, "reset")
            assert "No such file" in await text_of(client, "read_file", True, path="d/a.txt")

    asyncio.run(main())


def test_on_stdio_with_no_flags():
    arguments = {"args": ["-m", "sandroom", "mcp"], "env": dict(os.environ)}
    command = StdioServerParameters(command=sys.executable, **arguments)

    async def main():
        async with Client(stdio_client(command)) as client:
            return await text_of(client, "run_code", code="6 * 7")

    assert asyncio.run(main()) == "42"


@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_over_http(served, mode):
    async def use(token, work, query=""):
        headers = {"Authorization": f"Bearer {token}"}
        async with httpx2.AsyncClient(headers=headers, trust_env=False, timeout=60) as http:
            transport = streamable_http_client(f"{served.url}/mcp{query}", http_client=http)
            async with Client(transport, mode=mode) as client:
                return await work(client)

    async def fill(client):
        await text_of(client, "run_command", command="touch mine")
        await text_of(client, "run_sql", sql="CREATE TABLE t (n); INSERT INTO t VALUES (7)")
        assert "SQLSTATE" in await text_of(client, "run_sql", True, sql="SELEC")
        await text_of(client, "write_file", path="days.csv", content="born\n01/02/2024\n")
        load = {"sql": "SELECT born FROM days", "seed": {"path": "days.csv"}}
        assert "date_order=" in await text_of(client, "run_sql", True, **load)
        load["seed"]["date_order"] = "dmy"
        assert json.loads(await text_of(client, "run_sql", **load))["rows"] == [["2024-02-01"]]
        return json.loads(await text_of(client, "run_sql", sql="SELECT n * ? FROM t", params=[6]))

    async def look(client):
        listing = await text_of(client, "list_files")
        await text_of(client, "reset")
        return listing

    token = served.token()
    assert asyncio.run(use(token, fill))["rows"] == [[42]]
    assert asyncio.run(use(served.token(), look)) == "[empty]"
    assert asyncio.run(use(token, look, "?workbench=second")) == "[empty]"
    assert "mine" in asyncio.run(use(token, look)) and served.client(token).rooms() == []
    refused = use(
        served.token(walls=("isolate",)), lambda c: text_of(c, "run_code", True, code="1")
    )
    assert "may not use the container wall" in asyncio.run(refused)
    assert served.http("").post("/mcp", json={}).status_code == 401
    assert "wrokbench" in served.http(token).post("/mcp?wrokbench=a", json={}).text


def test_over_http_a_client_cancels_by_hanging_up(served):
    token, seconds = served.token(), unique_seconds()

    async def main():
        headers = {"Authorization": f"Bearer {token}"}
        async with httpx2.AsyncClient(headers=headers, trust_env=False, timeout=60) as http:
            transport = streamable_http_client(f"{served.url}/mcp", http_client=http)
            async with Client(transport) as client:
                sleep = text_of(client, "run_command", command=f"sleep {seconds}", timeout=280)
                call = asyncio.create_task(sleep)
                await asyncio.to_thread(eventually, lambda: host_processes(seconds), 120)
                call.cancel()
                await asyncio.to_thread(eventually, lambda: not host_processes(seconds))
                await text_of(client, "reset")

    asyncio.run(main())
    no_stream = served.http(token).get("/mcp", headers={"Accept": "text/event-stream"})
    assert (no_stream.status_code, no_stream.headers["Allow"]) == (405, "POST")


def test_declarations_inputs_and_sql_on_a_file(tmp_path):
    (tmp_path / "policy.toml").write_text('[functions."orders.refund"]\ncall = "shop:refund"\n')
    command = StdioServerParameters(
        command=sys.executable,
        args=["-m", "sandroom", "mcp", "--policy", str(tmp_path / "policy.toml")],
        env={**os.environ, "PYTHONPATH": str(PROJECT / "tests/support")},
    )

    async def main():
        async with Client(stdio_client(command)) as client:

            async def rows(sql, **more):
                return json.loads(await text_of(client, "run_sql", sql=sql, **more))["rows"]

            tools = {tool.name: tool for tool in (await client.list_tools()).tools}
            assert "def refund(self, order: int, " in tools["run_code"].description
            cell = {"code": "host.orders.refund(n)['orderId']", "inputs": {"n": 7}}
            assert await text_of(client, "run_code", **cell) == "7"

            await text_of(client, "write_file", path="sales.csv", content="n\n1\n2\n")
            assert await rows("SELECT sum(sales.n) FROM 'sales.csv'") == [[3]]
            assert await rows("SELECT n FROM read_csv('sales.csv')", engine="duckdb") == [[1], [2]]
            await text_of(client, "write_file", path="sales.csv", content="n\n5\n")
            assert await rows("SELECT s.n FROM sales s") == [[5]]
            await rows("CREATE TABLE sales AS SELECT n * 2 AS n FROM 'sales.csv'")
            assert await rows("SELECT n FROM sales") == [[10]]  # a table comes before a file
            assert "No such file" in await text_of(client, "run_sql", True, sql="FROM 'no.csv'")

    asyncio.run(main())


@pytest.mark.family("isolate")
def test_an_isolates_cell_waits_for_a_person_and_a_cancel_drops_it(tmp_path):
    policy = 'wall = "isolate"\n[functions.root]\ncall = "math:sqrt"\napproval = true\n'
    (tmp_path / "policy.toml").write_text(policy)
    arguments = ["-m", "sandroom", "mcp", "--policy", str(tmp_path / "policy.toml")]
    command = StdioServerParameters(command=sys.executable, args=arguments, env=dict(os.environ))

    def waiting():
        return [call for call in pending_calls() if call.name == "root"]

    async def main():
        async with Client(stdio_client(command)) as client:
            code = "console.log('before'); await host.root(49)"
            cell = asyncio.create_task(text_of(client, "run_code", code=code))
            (call,) = await asyncio.to_thread(eventually, waiting, 120)
            await asyncio.to_thread(lambda: Room.connect(call.room).approve(call.id))
            assert (await cell).split() == ["before", "7"]

            cell = asyncio.create_task(text_of(client, "run_code", code=code))
            await asyncio.to_thread(eventually, waiting)
            cell.cancel()
            await asyncio.to_thread(eventually, lambda: not waiting())
            assert await text_of(client, "run_code", code="1") == "1"

    asyncio.run(main())
