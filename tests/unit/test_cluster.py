"""Finding a cluster's nodes, and remembering tokens while its store is down."""

import asyncio
from types import SimpleNamespace

import sandroom
from sandroom.cluster import discovery
from sandroom.server.middleware import ttl_cache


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
