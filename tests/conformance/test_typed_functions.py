"""Typed values cross to a host function and back, and `describe()` says what the code sees."""

from datetime import date, datetime, timedelta
from decimal import Decimal
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest
from support.shop import FUNCTIONS

from sandroom import Isolate, Room

PRICE = "0.1000000000000000000000000000001"
ORDER = {
    "id": UUID(int=7),
    "at": datetime(2024, 2, 29, 1, 2, 3, 456789, ZoneInfo("UTC")),
    "wait": -timedelta(days=1, microseconds=1),
    "status": "paid",
    "customer": {"fullName": "Ann", "born": date(2000, 1, 2), "credit": Decimal("1.10")},
    "lines": [{"price": Decimal(PRICE)}],
    "by_day": {date(2024, 2, 29): 2**70},
    "tags": {"a"},
    "place": [1, 2.5],
    "parts": [],
}
IN_JAVASCRIPT = ORDER | {
    "id": str(UUID(int=7)),
    "at": "2024-02-29T01:02:03.456789+00:00",
    "wait": "-P1DT0.000001S",
    "customer": {"fullName": "Ann", "born": "2000-01-02", "credit": "1.10"},
    "lines": [{"price": PRICE}],
    "by_day": {"2024-02-29": 2**70},
    "tags": ["a"],
}


def declared(language):
    with Isolate(functions=FUNCTIONS) as isolate:
        return isolate.describe(language)


def test_from_python():
    with Room(functions=FUNCTIONS) as room:
        order = ORDER | {"parts": [ORDER]}
        assert room.run(room.describe()).ok
        assert room.run("host.orders.echo(order)", inputs={"order": order}).value == order
        refused = room.run("host.orders.echo({**order, 'customer': {'fullName': ' '}})").error
        assert (
            "'order'" in refused.message and "blank - at `$.customer.fullName`" in refused.message
        )
        own = "import enum; host.orders.refund(7, enum.Enum('Why', {'A': 'broken'}).A)['raw']"
        assert room.run(own).value == b"broken None"
        assert "class Order(TypedDict):" in room.describe()


@pytest.mark.backends("container", "remote")
@pytest.mark.family("isolate")
def test_from_javascript():
    with Room(wall="isolate", functions=FUNCTIONS) as room:
        assert room.run("host.orders.echo(order)", inputs={"order": ORDER}).value == IN_JAVASCRIPT
        call = "host.orders.refund({ order: 7, amount: '1.10' }).then((receipt) => receipt)"
        assert room.run(call).value == {"type": "Receipt", "orderId": 7, "raw": b"late 1.10"}
        assert room.run("host.orders.list(new Date(), { limit: 3 })").value == [{"type": 3}]
        assert (
            "argument 'order'" in room.run("await host.orders.refund({ order: 0 })").error.message
        )
        assert "['ordre']" in room.run("await host.orders.refund({ ordre: 7 })").error.message
        assert room.describe() == declared("typescript")
        assert room.describe("python") == declared("python")
