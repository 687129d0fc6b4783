"""Calls that need approval in rooms, and retries of calls whose outcome is unknown."""

import threading
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest
from support import eventually

from sandroom import ConflictError, Function, NotFoundError, Room, call_key


@pytest.fixture
def ran():
    return []


@pytest.fixture
def functions(ran):
    def refund(order: int, amount: Decimal = Decimal(1)):
        ran.append((order, amount, call_key()))
        return f"refunded {order}"

    return {"refund": Function(refund, approval=True)}


def ledger(room):
    return [(action.kind, action.outcome) for action in room.actions()]


def test_a_call_waits_for_its_answer(functions, ran):
    with Room(functions=functions) as room, ThreadPoolExecutor() as pool:
        assert "must be int" in room.run("host.refund('x')").error.message
        cell = pool.submit(room.run, "host.refund(7, amount='2.50')")
        (call,) = eventually(room.pending)
        assert (call.room, call.arguments) == (room.id, {"order": 7, "amount": "2.50"})
        assert not ran
        for _ in range(2):
            room.approve(call.id, by="Ada")
        assert cell.result().value == "refunded 7" and ran == [(7, Decimal("2.50"), call.id)]
        with pytest.raises(ConflictError):
            room.deny(call.id)

        denied = room.exec("host refund 8", on_approval=lambda call: f"not {call.arguments}")
        assert "refund was denied: not {'order': 8}" in denied.stderr and len(ran) == 1
        assert ledger(room) == [
            ("function", "refused"),
            ("approval", "completed"),
            ("function", "completed"),
            ("approval", "refused"),
        ]
        assert '(Ada): {"order": 7, "amount": "2.50"}' in room.actions()[1].note

        # The shell's own words take the place of a rounded number, so those must be shown.
        shown = []
        code = "from _sandroom.host import _call; _call('refund', [9, 1.0], {}, words={'1': '900'})"
        assert room.run(code, on_approval=lambda call: not shown.append(call.arguments)).ok
        assert shown == [{"order": 9, "amount": "900"}] and ran[1][:2] == (9, 900)

        cell = pool.submit(room.run, "host.refund(10)")
        (call,) = eventually(room.pending)
        room.interrupt()
        assert cell.result().error.name == "KeyboardInterrupt"
        eventually(lambda: not room.pending())
        with pytest.raises(NotFoundError):
            room.approve(call.id)
        assert len(ran) == 2


def test_a_retry_after_the_deadline_gets_the_first_calls_result():
    keys, release = [], threading.Event()

    def refund(order):
        keys.append(call_key())
        return release.wait() and order

    retrying = (
        "while True:\n  try: result = host.refund(7); break\n  except host.Error: pass\nresult"
    )
    with Room(functions={"refund": Function(refund, timeout=0.05)}) as room:
        for _ in range(2):
            assert "outcome is unknown" in room.run("host.refund(7)").error.message
        assert ledger(room) == [("function", "unknown")]
        release.set()
        assert room.run(retrying).value == 7 and len(keys) == 1
        assert ledger(room) == [("function", "completed")]
