"""Cleaning up after one thing does not read all the others."""

import json
import time

from support import eventually

import sandroom
from sandroom import Room
from sandroom.api.operations.rooms import ListRooms
from sandroom.api.settings import Settings
from sandroom.rooms import run_store
from sandroom.rooms.keeping.keeper import Keeper
from sandroom.sdk.transport.routing import call_now
from sandroom.store.runs import Run


def test_the_home_is_swept_once_however_many_processes_died(tmp_path, monkeypatch):
    sweeps, settings = [], Settings(home=str(tmp_path))
    monkeypatch.setattr(run_store, "sweep_partial", sweeps.append)
    for _ in range(5):
        (run := Run(settings.folder("runs"))).start()
        run.release()
    store = run_store.RunStore(settings)
    for _ in range(2):
        store.read(lambda database: None)
    store.close()
    assert sweeps.count(tmp_path) == 1 and not [*tmp_path.glob("runs/*")]


def test_a_kept_room_expires_without_a_look_at_the_others(new_home, monkeypatch):
    brief, lasting = Room(keep=True), Room(keep=True)
    sandroom.shutdown()
    Room().close()  # by which the new engine has made its first sweep
    for path in new_home.glob("depot/rooms/*/*"):
        if (record := json.loads(path.read_text()))["name"] == brief.id:
            record["kept"]["expires"] = time.time() + 0.3
            path.write_text(json.dumps(record))
    call_now(None, ListRooms())  # which sets its timer
    looked_at, read = [], Keeper._read
    monkeypatch.setattr(Keeper, "_read", lambda *args: looked_at.append(args[2].id) or read(*args))
    eventually(lambda: not (new_home / "rooms" / brief.id).exists())
    assert lasting.id not in looked_at
    lasting.close()
