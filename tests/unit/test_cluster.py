"""Finding a cluster's nodes, and remembering tokens while its store is down."""

import asyncio
import json
from types import SimpleNamespace

import pytest
from support import FORMATS

import sandroom
from sandroom.api.errors import StoreError
from sandroom.api.specs import RoomSpec
from sandroom.cluster import discovery
from sandroom.cluster.departures import groups_of
from sandroom.server.mcp.workbench import LABEL
from sandroom.server.middleware import ttl_cache
from sandroom.storage.handovers import Waiting, cipher_for, open_parcel


def test_a_token_outlasts_an_outage_only_for_the_grace(monkeypatch):
    now, answers = [1000.0], {"good": ("who", None), "short": ("who", 1100)}
    monkeypatch.setattr(ttl_cache, "time", SimpleNamespace(time=lambda: now[0]))

    def look_up(key):
        if now[0] > 1000:
            raise sandroom.StoreError("It is down.")
        return answers.get(key)

    async def known_at(*times):
        known, found = ttl_cache.TtlCache(look_up, grace=900), []
        for now[0] in times:
            got = await asyncio.gather(*map(known.get, [*answers, "new"]), return_exceptions=True)
            found.append([each == "who" for each in got])
        return found

    assert asyncio.run(known_at(1000, 1050, 1500, 2000)) == [
        [True, True, False],
        [True, True, False],
        [True, False, False],
        [False, False, False],
    ]


def test_a_pod_that_is_leaving_is_reached_but_gets_no_rooms():
    def pod(address, ready="True", phase="Running", **metadata):
        conditions = [{"type": "Ready", "status": ready}]
        ports = [{"name": "health", "containerPort": 2}, {"name": "node", "containerPort": 1}]
        status = {"phase": phase, "podIP": address, "conditions": conditions}
        return {"metadata": metadata, "spec": {"containers": [{"ports": ports}]}, "status": status}

    pods = [pod("a"), pod("::1", "False"), pod("c", deletionTimestamp=""), pod("d", phase="Failed")]
    assert discovery.addresses([*pods, pod(None)]) == {"a:1": True, "[::1]:1": False, "c:1": False}


def test_a_handed_over_room_opens_only_with_its_key_and_under_its_id():
    room = json.loads((FORMATS / "room-v1.json").read_text())["name"]
    waiting = Waiting(room, (FORMATS / "handover-v1.json").read_text())
    assert open_parcel(cipher_for("made up"), waiting).tenant == "acme"
    for key, name in (("another", room), ("made up", "rm-other")):
        with pytest.raises(StoreError, match="another key"):
            open_parcel(cipher_for(key), waiting._replace(room=name))


def test_rooms_move_together_with_their_databases_and_workbenches():
    def room(name, *databases, tenant="acme", **labels):
        spec = RoomSpec(databases={db.upper(): db for db in databases}, labels=labels)
        return SimpleNamespace(id=name, tenant=tenant, spec=spec)

    bench = {LABEL: "one"}
    rooms = [room("a", "x"), room("b", "y"), room("x"), room("y"), room("c", "x", "y"), room("d")]
    rooms += [room("e", **bench), room("f", **bench), room("g", tenant="other", **bench)]
    found = ["".join(sorted(each.id for each in group)) for group in groups_of(rooms)]
    assert sorted(found) == ["abcxy", "d", "ef", "g"]
