"""Typed host functions, with every kind of annotation that can cross."""

import dataclasses
import enum
from datetime import date, datetime, timedelta
from decimal import Decimal
from typing import Annotated, Generic, Literal, NamedTuple, NotRequired, TypedDict, TypeVar
from uuid import UUID

import msgspec
import pydantic

from sandroom import Function

T = TypeVar("T")
BREAKS_OUT = 'Ends */ here """ or \\N{ here\u2028\r\0 \\"'


class Status(enum.Enum):
    OPEN = "open"
    PAID = "paid"


class Customer(pydantic.BaseModel):
    """Who pays."""

    full_name: str = pydantic.Field(alias="fullName", description=BREAKS_OUT)
    born: date | None = None
    credit: Decimal = Decimal(0)

    @pydantic.field_validator("full_name")
    @classmethod
    def not_blank(cls, name):
        if not name.strip():
            raise ValueError("it is blank")
        return name.strip()


class Line(TypedDict):
    price: Decimal
    note: NotRequired[str]


class Point(NamedTuple):
    x: int
    y: float


@dataclasses.dataclass
class Order:
    """One purchase."""

    id: UUID
    at: datetime
    wait: timedelta
    status: Status
    customer: Customer
    lines: list[Line]
    by_day: dict[date, int]
    tags: set[str]
    place: Point
    parts: list["Order"] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class Event(Generic[T]):
    """Its name is also one of the browser's."""

    type: T


class Receipt(msgspec.Struct, rename="camel", tag=True):
    order_id: int
    raw: bytes


def echo(order: Order) -> Order:
    """Gives the order back.

    Nothing is changed.
    """
    assert isinstance(order.customer, Customer) and isinstance(order.status, Status)
    return order


async def refund(
    order: Annotated[int, msgspec.Meta(gt=0, description="The order's number.")],
    reason: Literal["late", "broken"] = "late",
    *,
    amount: Decimal | None = None,
) -> Receipt:
    return Receipt(order, f"{reason} {amount}".encode())


def events(since: datetime, limit: int = 10) -> list[Event[int]]:
    return [Event(limit)]


events.__doc__ = BREAKS_OUT
SEARCH = {
    "type": "object",
    "properties": {
        "from": {"type": "string", "format": "date", "description": BREAKS_OUT},
        "filter": {"properties": {"a-b": {"enum": [1, BREAKS_OUT]}, "up": {"$ref": "#/$defs/new"}}},
        "limit": {"type": ["integer", "null"], "default": BREAKS_OUT, "minimum": 1},
    },
    "required": ["from"],
    "$defs": {"new": {"type": "array", "items": {"$ref": "#/$defs/new"}}},
}
FUNCTIONS = {
    "orders": lambda: 1,
    "orders.echo": echo,
    "orders.refund": refund,
    "orders.list": events,
    "new": Function(lambda **given: given, max_calls=99, input_schema=SEARCH),
}
