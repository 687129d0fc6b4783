"""The bound on the calls that a room remembers for their retries."""

import threading

from support import eventually

from sandroom import Function, Room
from sandroom.api import retries


def test_a_full_room_starts_no_call_until_a_retry_gets_its_result(monkeypatch):
    monkeypatch.setattr(retries, "MAX_AWAITED", 2)
    orders, release = [], threading.Event()

    def refund(order):
        orders.append(order)
        return release.wait() and order

    functions = {"refund": Function(refund, timeout=0.02), "other": lambda: "ran"}
    with Room(functions=functions) as room:
        errors = [room.run(f"host.refund({order})").error.message for order in (1, 2, 3, 1)]
        release.set()
        late = retries.overdue("refund")
        assert errors == [late, late, retries.TOO_MANY_UNKNOWN, late]
        assert room.run("host.other()").error.message == retries.TOO_MANY_UNKNOWN
        eventually(lambda: room.run("host.refund(1)").value == 1)
        assert room.run("host.other()").value == "ran"
        eventually(lambda: sorted(orders) == [1, 2])


def test_a_full_room_still_runs_the_retry_of_an_idempotent_call(monkeypatch):
    monkeypatch.setattr(retries, "MAX_AWAITED", 1)
    release = threading.Event()
    wait = Function(lambda: release.wait(), timeout=0.02, idempotent=True)
    with Room(functions={"wait": wait, "other": lambda: "ran"}) as room:
        assert room.run("host.wait()").error.message == retries.overdue("wait")
        release.set()
        assert room.run("host.other()").error.message == retries.TOO_MANY_UNKNOWN
        eventually(lambda: room.run("host.wait()").value)
        assert room.run("host.other()").value == "ran"
