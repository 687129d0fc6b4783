import asyncio
import threading
from datetime import date

import pytest

from sandroom import AsyncRoom, Function, FunctionError, Room


async def double(value):
    await asyncio.sleep(0)
    return value * 2


def crash():
    raise KeyError("private detail")


def refuse():
    raise FunctionError("no such post")


@pytest.fixture
def room():
    functions = {
        "posts.read": lambda number, draft=False: {"number": number, "draft": draft},
        "double": double,
        "crash": crash,
        "refuse": refuse,
        "leak": lambda: open,
        "twice": Function(lambda: "ok", max_calls=2),
    }
    with Room(functions=functions) as room:
        yield room


@pytest.mark.vm_sample
def test_from_a_cell_a_script_and_the_shell(room):
    assert room.run("host.posts.read(7, draft=True)").value == {"number": 7, "draft": True}
    assert room.run("host.double([1])").value == [1, 1]
    assert (
        room.exec("python -c 'from sandroom_host import host; print(host.double(4))'").stdout
        == "8\n"
    )
    assert (
        room.exec("host posts.read abc draft=true").stdout == '{"number": "abc", "draft": true}\n'
    )
    assert "not granted" in room.exec("host nope").stderr


def test_errors_show_only_what_the_host_meant_to(room):
    crashed = room.run("host.crash()").error
    assert crashed.message == "crash raised KeyError on the host."
    assert "private" not in crashed.traceback and "test_functions" not in crashed.traceback
    assert room.run("host.refuse()").error.message == "no such post"
    assert "missing a required argument" in room.run("host.posts.read()").error.message
    assert "plain data" in room.run("host.leak()").error.message


def test_arguments_are_checked_against_annotations():
    def double(n: int):
        return n * 2

    def label(code: str, day: date):
        return {day: code}

    functions = {"double": Function(double, max_calls=1), "label": label}
    with Room(functions=functions) as room:
        assert "argument 'n' must be int" in room.run("host.double('50')").error.message
        assert room.run("host.double(50)").value == 100
        assert [action.outcome for action in room.actions()] == ["refused", "completed"]
        code = "import datetime; host.label('a', datetime.date.min)"
        assert room.run(code).value == {date.min: "a"}
        assert '"1.50"' in room.exec("host label 1.50 day=2024-02-29").stdout
        assert "argument 'day' must be" in room.exec("host label a soon").stderr


def test_nothing_else_is_reachable(room):
    room.run("from _sandroom.host import _call")
    for name in ("posts", "posts.write", "double.__globals__"):
        assert "not granted" in room.run(f"_call({name!r}, [], {{}})").error.message
    assert "malformed" in room.run("_call('double', 5, [])").error.message
    assert "100,000 items" in room.run("host.double([[]] * 200_000)").error.message
    assert "4 MiB" in room.run("host.double('x' * (5 << 20))").error.message
    assert room.run("host.double(1)").value == 2
    with Room() as bare:
        assert "no host functions" in bare.run("host.double(1)").error.message


def test_a_call_budget(room):
    assert room.run("host.twice(), host.twice()").value == ["ok", "ok"]
    assert "max_calls" in room.run("host.twice()").error.message
    assert [action.outcome for action in room.actions()] == ["completed", "completed", "refused"]


def test_a_function_that_hangs_holds_up_nothing_and_its_outcome_is_unknown(timeouts, long_grace):
    called, release = threading.Event(), threading.Event()
    functions = {
        "hang": lambda: called.set() or release.wait(),
        "brief": Function(release.wait, timeout=0.1),
        "one": lambda: 1,
    }
    with Room(functions=functions) as room:
        assert "in time" in room.run("host.brief()").error.message
        assert (
            room.run("host.hang()", timeout=timeouts.after(called.is_set)).stopped_by == "timeout"
        )
        assert room.run("host.one()").value == 1
    release.set()
    assert [action.outcome for action in room.actions()] == ["unknown", "unknown", "completed"]


def test_an_async_rooms_function_runs_on_the_callers_loop():
    async def main():
        loop = asyncio.get_running_loop()

        async def on_my_loop():
            return asyncio.get_running_loop() is loop

        async with AsyncRoom(functions={"check": on_my_loop}) as room:
            return (await room.run("host.check()")).value

    assert asyncio.run(main()) is True
