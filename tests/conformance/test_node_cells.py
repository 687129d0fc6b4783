"""JavaScript and TypeScript cells on Node. test_node_language.py has the details."""

import asyncio
import datetime
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import eventually, need

from sandroom import Function, Room

pytestmark = pytest.mark.not_in_cluster("its image has no Node")


@pytest.fixture(autouse=True)
def _node():
    need("node")


def test_cells_share_variables_inputs_and_host_functions():
    def day_after(day: datetime.date) -> datetime.date:
        return day + datetime.timedelta(1)

    async def double(number: int) -> int:
        await asyncio.sleep(0)
        return 2 * number

    with Room(functions={"days.after": day_after, "double": double}) as room:
        code = 'import { join } from "node:path"; const n: number = await host.double(given.n)'
        first = room.run(code, language="typescript", inputs={"given": {"n": 21}})
        assert first.ok, first.error
        code = """console.log(join("a", "b"));
            [n, host.days.after("2024-02-28"), await host.double(1).then(String), 2n ** 70n]"""
        cell = room.run(code, language="javascript")
        assert (cell.stdout, cell.value) == ("a/b\n", [42, "2024-02-29", "2", 2**70])
        for call in ("host.other()", 'await host.double("x")'):
            error = room.run(f"\n{call}", language="js").error
            assert error.name == "HostError" and ">:2:" in error.traceback
        assert room.run("'n' in dir()").value is False


def test_a_call_waits_for_approval_and_an_interrupt_withdraws_it(long_grace):
    paid = []

    def pay(cents: int) -> int:
        paid.append(cents)
        return cents

    functions = {"pay": Function(pay, approval=True)}
    with ThreadPoolExecutor() as pool, Room(functions=functions) as room:
        code = "await Promise.all([1, 2].map((cents) => host.pay({ cents }).catch(String)))"
        cell = room.run(
            code, language="js", on_approval=lambda call: call.arguments == {"cents": 1} or "no"
        )
        assert cell.value == [1, "HostError: pay was denied: no"]
        waiting = pool.submit(room.run, "await host.pay(3)", language="js")
        eventually(room.pending)
        room.interrupt()
        assert not waiting.result().ok
        eventually(lambda: not room.pending())
    assert paid == [1]


def test_a_timeout_keeps_the_variables(room, timeouts, long_grace):
    room.run("let kept = 7", language="js")
    for code in ("for (;;);", "await 0; for (;;);", "await new Promise(() => {})"):
        cell = room.run(f"console.log(); {code}", language="js", **timeouts.after_output())
        assert (cell.stopped_by, cell.state_lost) == ("timeout", False)
        assert room.run("await kept", language="js").value == 7


@pytest.mark.backends("container", "gvisor")
def test_a_copy_has_the_variables_and_its_own_randomness_or_says_that_it_has_none():
    draw = """[kept, host.one(), Math.random(), crypto.randomUUID(), crypto.randomBytes(16),
        crypto.createECDH("prime256v1").generateKeys(),
        await require("util").promisify(crypto.randomBytes)(16)]"""
    in_python = "import ssl; ssl.RAND_bytes(16)"
    with Room(functions={"one": lambda: 1}, env={"UV_THREADPOOL_SIZE": "1"}) as room:
        assert room.run(in_python).ok
        assert room.run(f"const kept = 7, crypto = require('crypto'); {draw}", language="js").ok
        snapshot = room.snapshot()
        first, from_python = room.run(draw, language="js"), room.run(in_python).value
        room.restore(snapshot)
        assert room.run(in_python).value != from_python
        again = room.run(draw, language="js")
        assert again.state_lost == ("variables" not in snapshot.captures)
        if not again.state_lost:
            assert again.value[:2] == [7, 1] and not set(again.value[2:]) & set(first.value)
