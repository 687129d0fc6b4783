import asyncio
import csv
import json
import os
import subprocess
import sys
import threading

import pytest
from support import cli, eventually

import sandroom
from sandroom import Network, Room, Secret
from sandroom.api.errors import ForbiddenError
from sandroom.api.operations import logs as log_ops
from sandroom.api.operations import rooms as ops
from sandroom.sdk.transport.embedded import embedded
from sandroom.service.handler import Caller


def test_the_log_tells_the_story(servers):
    api, tunnel, denied = servers.start(), servers.start(tls=True), servers.start()
    doors = {"network": Network([api.rule, tunnel.rule]), "functions": {"f": int}}
    with Room(**doors, secrets={"T": Secret("real-value", [api.rule])}) as room:
        room.write_file("a", "abc")
        room.exec(f'curl -H "X: $T" "{api.url}/p?$(echo q=hid)den"; curl {denied.url}; exit 3')
        room.run("host.f()")
        room.read_file("a")
        room.exec(["curl", tunnel.url])
        eventually(lambda: room.actions()[-1].outcome != "pending")
    events = room.events()
    assert {(event.tenant, event.room) for event in events} == {("local", room.id)}
    story = "room.created file.write exec network.request network.request.done network.denied "
    story += "exec.done run function.call function.call.done run.done file.read file.read.done"
    assert [event.type for event in events[:13]] == story.split()
    assert events[-1].type == "room.closed" and events[6].detail["exit_code"] == 3
    assert events[3].detail["secrets"] == ["T"] and events[5].detail["rule"] == denied.rule
    assert "hidden" not in repr(events)
    assert [(action.kind, action.target, action.outcome) for action in room.actions()] == [
        ("request", f"GET {api.url}/p", "completed"),
        ("request", f"GET {denied.url}/", "refused"),
        ("function", "f", "completed"),
        ("tunnel", tunnel.rule, "completed"),
    ]
    assert room.events(type="network.tunnel")[0].detail["inspected"] is False


def test_a_long_list_is_whole_or_says_how_much_is_missing():
    rules = [f"host{number}.example" for number in range(150)]
    with Room(network=Network(rules)) as room:
        room.exec(["true"] * 1200)
    assert all(rule in repr(room.events(type="room.created")[0].detail) for rule in rules)
    assert room.events(type="exec")[0].detail["command"][1000:] == ["… and 200 more"]


def test_a_request_without_an_answer_is_unknown(servers):
    server = servers.start(lambda request: None)
    with Room(network=Network([server.rule])) as room:
        room.exec(["curl", "-XPOST", server.url])
        assert [action.outcome for action in room.actions()] == ["unknown"]


def test_after_sigkill_what_was_in_flight_is_unknown_until_reconciled(servers):
    release = threading.Event()
    server = servers.start(lambda request: release.wait(60) and b"")
    program = f"""
import sandroom, time
room = sandroom.Room(
    network=sandroom.Network(["{server.rule}"]),
    functions={{"pay": lambda: print(room.id, flush=True) or time.sleep(60)}},
)
room.exec("curl -XPOST {server.url}/charge & host pay")"""
    with subprocess.Popen([sys.executable, "-c", program], stdout=-1, text=True) as host:
        room_id = host.stdout.readline().strip()
        eventually(lambda: server.requests)
        assert [action.outcome for action in sandroom.actions(room=room_id)] == ["pending"] * 2
        host.kill()
    release.set()
    first, second = sandroom.actions(room=room_id, outcome="unknown", reconciled=False)
    assert sandroom.reconcile(first.id, "it went through").reconciled
    assert [a["id"] for a in json.loads(cli("ledger", room_id, "--unknown", "--json").stdout)] == [
        second.id
    ]
    assert "reconciled" in cli("ledger", "--reconcile", second.id).stdout
    assert sandroom.actions(room=room_id, reconciled=False) == []
    with pytest.raises(sandroom.NotFoundError):
        sandroom.reconcile("nope")


def test_logs_show_a_rooms_text_as_text(room):
    room.exec(["echo", "\x1b[2J\x9b\nforged line"])
    shown = cli("logs", room.id, "--type", "exec").stdout
    assert len(shown.splitlines()) == 2 and not {"\x1b", "\x9b"} & set(shown)
    assert json.loads(cli("logs", room.id, "--json", "-n", "1").stdout)[0]["type"] == "exec.done"


def test_a_denial_is_found_after_its_room_has_closed(servers):
    denied, name = servers.start(), f"=1+{os.urandom(4).hex()}"
    with Room(labels={"name": name}, network=Network(["other.invalid"])) as room:
        room.exec(["curl", f"{denied.url}/100%_sure"])
    (closed,) = sandroom.closed_rooms(text=name)
    assert (closed.id, closed.wall, closed.lost) == (room.id, room.enforced.wall, False)
    assert closed.usage.awake_seconds > 0
    (denial,) = room.events(type="network", text="100%_SURE", since=closed.created)
    assert denial.room_name == name and not room.events(type="network", until=denial.time)
    found = ("logs", "--name", name, "--type", "network", "--text", "%_", "--since", "1d")
    assert f'rule="{denied.rule}"' in cli(*found).stdout
    (row,) = csv.DictReader(cli(*found, "--csv").stdout.splitlines())
    assert (row["room_name"], json.loads(row["detail"])) == (f"'{name}", denial.detail)
    assert name in cli("ls", "--closed").stdout


def test_nothing_leaves_when_it_cannot_be_recorded(servers):
    server = servers.start()
    with Room(network=Network([server.rule])) as room:
        waiting = room.spawn(f"read; curl -s {server.url}")
        journal = embedded().wiring.store.journal
        journal.close()
        journal._fd = os.open("/dev/full", os.O_WRONLY)
        waiting.write("\n")
        assert "audit log" in waiting.wait().stdout and not server.requests


def test_tenants_and_scopes_are_kept_apart(room):
    def as_caller(caller, op):
        engine = embedded()
        return asyncio.run_coroutine_threadsafe(
            engine.dispatcher.dispatch(caller, op), engine._loop
        ).result()

    stranger, true = Caller("stranger"), ops.Exec(room=room.id, command="true")
    assert as_caller(Caller("local"), true).ok
    for op in (true, ops.CloseRoom(room=room.id)):
        with pytest.raises(sandroom.NotFoundError):
            as_caller(stranger, op)
    with pytest.raises(ForbiddenError):
        as_caller(Caller("local", frozenset({"files"})), true)
    assert room.state == "running" and as_caller(stranger, log_ops.ListEvents()) == []
