"""Approval where the wall makes no difference: isolate rooms, timeouts, bounds and a server."""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import eventually, must
from support.js import run_node

from sandroom import (
    ConflictError,
    Function,
    NotFoundError,
    Policy,
    Room,
    Secret,
    UnsupportedError,
    pending_calls,
)
from sandroom.api import limits
from sandroom.rooms.features import watchdog


@pytest.fixture
def ran():
    return []


@pytest.fixture
def functions(ran):
    return {"pay": Function(lambda amount: ran.append(amount) or amount, approval=True)}


def ids(calls):
    return [call.id for call in calls]


def test_an_isolate_room_stops_and_each_call_runs_in_one_copy(functions, ran):
    with Room(wall="isolate", functions=functions) as room:
        cell = room.run("await Promise.all([host.pay(1), host.pay(2).catch(String)])")
        first, second = ids(cell.pending)
        assert cell.stopped_by == "approval" and room.pending() == cell.pending
        with pytest.raises(ConflictError, match="waiting for approval"):
            room.run("1")
        with pytest.raises(UnsupportedError):
            room.run("1", on_approval=bool)
        saved = room.snapshot()
        room.approve(first)
        assert not ran and ids(room.pending()) == [second]
        room.sleep(to_disk=True)
        results = room.resume(deny={second: "no"}).value
        assert results == [1, "HostError: pay was denied: no"] and ran == [1]
        kinds = [(action.kind, action.outcome) for action in room.actions()]
        assert kinds == [
            ("approval", "completed"),
            ("approval", "refused"),
            ("function", "completed"),
        ]
        room.restore(saved)
        with Room(snapshot=saved, functions=functions) as other:
            for copy in (room, other):
                with pytest.raises(ConflictError, match="already approved"):
                    copy.resume(approve=[first])
                assert ids(copy.pending()) == [first, second] and ran == [1]
            other.interrupt()
            assert not other.pending() and other.run("1").ok


def test_only_the_default_timeout_leaves_out_the_wait(functions, monkeypatch):
    monkeypatch.setitem(limits._DEFAULTS, "timeout", 0.05)
    extended, answered, time_out = [], [], watchdog.Watchdog._time_out

    def only_while_waiting(own):
        """The timeout runs out neither before the call nor after it, on however slow a machine."""
        if answered or own._room.identity.seconds_for_approval() == own._approval_start:
            return own._after(0.02, own._time_out)
        time_out(own)
        extended.append(not own.stopping)

    monkeypatch.setattr(watchdog.Watchdog, "_time_out", only_while_waiting)
    with Room(functions=functions) as room:
        assert room.exec("host pay 1", timeout=0.05).stopped_by == "timeout"
        eventually(lambda: not room.pending())

        def slowly(call):
            eventually(lambda: len(extended) > 1)
            return not answered.append(call)

        assert room.exec("host pay 2", on_approval=slowly).stdout == "2\n"
        assert extended[:2] == [False, True]


def test_waiting_calls_are_bounded_and_end_with_their_instance(functions, ran):
    code = "for n in range(16): threading.Thread(target=host.pay, args=[n], daemon=True).start()"
    with Room(functions=functions) as room:
        saved = room.snapshot()
        assert "1 MiB" in room.run("host.pay('x' * (1 << 20))").error.message
        room.run(f"import threading\n{code}")
        eventually(lambda: len(room.pending()) == 16)
        assert "Too many" in room.run("host.pay(16)").error.message
        calls = [call for call in pending_calls() if call.room == room.id]
        room.restore(saved)
        eventually(lambda: not room.pending())
        with pytest.raises(NotFoundError):
            room.approve(calls[0].id)
    assert not ran


def test_the_ledger_has_no_secret_and_a_kept_room_still_asks(functions, ran):
    secrets = {"KEY": Secret('made"up', ["example.test"])}
    with Room(functions=functions, secrets=secrets, keep=True) as room:
        room.run("""host.pay({'k': 'made' + '"up'})""", on_approval=lambda call: False)
        assert '{"k": "[redacted]"}' in room.actions()[0].note
    with Room.connect(room.id, functions={"pay": ran.append}) as again:
        assert "denied" in again.exec("host pay 1", on_approval=lambda call: False).stderr
        again.close()
    assert not ran


def test_a_policy_file(tmp_path):
    (tmp_path / "p.toml").write_text('[functions.root]\ncall = "math:sqrt"\napproval = true\n')
    assert Policy.load(tmp_path / "p.toml").options["functions"]["root"].approval


def test_rest_and_the_command_line_answer_within_the_scope_and_the_tenant(served, functions, ran):
    token = served.token("payer")
    http, client = served.http(token), served.client(token)
    with Room(functions=functions, client=client) as room, ThreadPoolExecutor() as pool:
        result = pool.submit(room.exec, "host pay 1; host pay 2")
        (call,) = eventually(lambda: http.get("/api/approvals").json()["items"])
        assert (call["name"], call["arguments"]) == ("pay", {"amount": 1})
        path = f"/api/rooms/{room.id}/approvals/{call['id']}"
        runner = served.http(served.token("payer", ["rooms", "exec", "doors"]))
        assert runner.post(f"{path}/approve").status_code == 403
        resume = {"approve": [call["id"]]}
        assert runner.post(f"/api/rooms/{room.id}/resume", json=resume).status_code == 403
        stranger = served.http()
        assert stranger.post(f"{path}/approve").status_code == 404
        assert not stranger.get("/api/approvals").json()["items"] and not ran
        assert [http.post(f"{path}/approve").status_code for _ in range(2)] == [204, 204]
        assert http.post(f"{path}/deny").status_code == 409
        (second,) = ids(eventually(room.pending))
        approver = served.token("payer", ["approvals"])
        env = os.environ | {"SANDROOM_URL": served.url, "SANDROOM_TOKEN": approver}
        command = "approvals", "--deny", second, "--reason", "enough"
        must(sys.executable, "-m", "sandroom", *command, env=env)
        assert "denied: enough" in result.result().stderr and ran == [1]
        assert "approved by tk-" in room.actions()[0].note


@pytest.mark.family("isolate")
def test_the_javascript_client(served):
    printed = run_node(f"""
        import {{ callKey, connect }} from "sandroom/client";
        import WebSocket from "ws";
        const client = await connect("{served.url}", "{served.token()}", {{ WebSocket }});
        const functions = {{ pay: {{ function: () => callKey(), approval: true }} }};
        const room = await client.createRoom({{ functions }});
        let shown;
        const onApproval = (call) => Boolean((shown = call));
        const cell = await room.run("host.pay(cents=5)", {{ onApproval }});
        const isolate = await client.createRoom({{ wall: "isolate", functions }});
        await isolate.run("await host.pay()");
        await isolate.deny((await isolate.pending())[0].id, "no");
        const {{ error }} = await isolate.resume();
        console.log(JSON.stringify([shown.arguments, cell.value === shown.id, error.message]));
        await Promise.all([room.close(), isolate.close()]);
        await client.close();
    """)
    assert json.loads(printed) == [{"cents": 5}, True, "pay was denied: no"]
