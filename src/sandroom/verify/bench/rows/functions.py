"""The contenders of the row of typed host functions. Each takes and gives the same data."""

import dataclasses
import enum
from collections.abc import Callable
from datetime import date
from decimal import Decimal
from typing import Any

from sandroom import Isolate
from sandroom.verify.bench.rows.work import Work, expect

_CALLS = """{
  let last;
  const refund = { order: 7, amount: "9.90", day: "2030-01-02", reason: "late" };
  for (let i = 0; i < 20; i++) last = host.refund(refund);
  last.amount
}"""


class _Reason(enum.Enum):
    LATE = "late"


@dataclasses.dataclass
class _Refund:
    order: int
    amount: Decimal
    day: date
    reason: _Reason


def _calling(function: Callable[..., Any]) -> Work:
    with Isolate(functions={"refund": function}) as isolate:
        yield lambda: expect(isolate.run(_CALLS).value == "9.90")


def typed() -> Work:
    def refund(refund: _Refund) -> _Refund:
        return refund

    yield from _calling(refund)


def untyped() -> Work:
    yield from _calling(lambda refund: refund)
