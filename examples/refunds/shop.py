"""A small shop's five tools. Their annotations and docstrings are all that the model is told."""

import sqlite3
from contextlib import closing
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from pathlib import Path

from sandroom import Function, call_key


@dataclass
class Order:
    id: int
    total: Decimal
    promised: date


ORDERS = {
    1: Order(1, Decimal("19.90"), date(2030, 3, 1)),
    2: Order(2, Decimal("45.00"), date(2030, 3, 4)),
    3: Order(3, Decimal("12.50"), date(2030, 3, 9)),
}
DELIVERED = {1: date(2030, 3, 2), 2: date(2030, 3, 15), 3: date(2030, 3, 17)}


def tools(folder: Path) -> dict[str, Function]:
    def find(email: str) -> int | None:
        """Gives the id of the customer with this address."""
        return {"ada@example.com": 41}.get(email)

    def orders(customer: int) -> list[Order]:
        """Lists a customer's orders."""
        return list(ORDERS.values()) if customer == 41 else []

    async def delivered(order: int) -> date:
        """Asks the carrier when an order arrived."""
        return DELIVERED[order]

    def grace_days() -> int:
        """An order that is later than this many days is refunded in full."""
        return 3

    def refund(order: int, amount: Decimal) -> str:
        """Pays money back, and gives the receipt's number."""
        with closing(sqlite3.connect(folder / "payments.db")) as payments, payments:
            payments.execute("CREATE TABLE IF NOT EXISTS refunds (key PRIMARY KEY, id, amount)")
            # The key makes this safe even if a copy of the cell is resumed on another machine.
            row = call_key(), order, str(amount)
            payments.execute("INSERT OR IGNORE INTO refunds VALUES (?, ?, ?)", row)
        return f"R-{order}"

    return {
        "customers.find": Function(find),
        "orders.list": Function(orders),
        "shipping.delivered": Function(delivered),
        "policy.graceDays": Function(grace_days),
        "orders.refund": Function(refund, approval=True),
    }
