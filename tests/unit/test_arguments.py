"""A host function's arguments are checked against its annotations. No room starts here."""

import enum
import functools
from collections.abc import Callable, Iterable, Sequence
from datetime import date
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal, TypedDict

import msgspec
import pytest

from sandroom.api.calls import BadArguments
from sandroom.sdk.functions import adapt


class Order(TypedDict):
    id: int


class Colour(enum.Enum):
    RED = "red"


def taking(annotation):
    def take(n):
        return n

    take.__annotations__["n"] = annotation
    return adapt(take, None).function


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        *((int, value) for value in ("50", True, 1.5, None, [1])),
        *((str, 5), (bool, 1), (float, "1.5"), (bytes, "aGk="), (date, "soon"), (Path, 1)),
        *((list[int], [1, "2"]), (dict[str, int], {"a": "1"}), (Sequence[str], "ab")),
        *((Order, {"id": "1"}), (Order, {}), (Order, {"id": 1, "other": 2})),
        *((Literal["a", "b"], "c"), (Colour, "blue"), (int | None, "1"), (str | bytes, 1)),
        (Annotated[int, msgspec.Meta(gt=0)], 0),
        ("list[Order]", [{"id": None}]),
        ("dict[str, OnlyForTheTypeChecker]", []),
        (Iterable[int], ["1"]),
        (Callable[[], int], "print"),
    ],
    ids=str,
)
def test_a_wrong_argument_is_named_with_its_type(annotation, value):
    with pytest.raises(BadArguments, match="argument 'n' must be "):
        taking(annotation)(value)


@pytest.mark.parametrize(
    ("annotation", "value", "received"),
    [
        *((int, 2**80, 2**80), (float, 2, 2.0), (int | str, "1", "1"), (bytes, b"a", b"a")),
        *((str | bytes, b"a", b"a"), (tuple[int, str], [1, "a"], (1, "a")), (set[int], [1], {1})),
        *((date, "2024-02-29", date(2024, 2, 29)), (date, date.min, date.min)),
        *((Decimal, "1.10", Decimal("1.10")), (Colour, "red", Colour.RED), (Path, "a", Path("a"))),
        *((dict[int, str], {"1": "a"}, {1: "a"}), (Iterable[int], [1], [1])),
        *((Any, {1}, {1}), (object, [1], [1]), ("OnlyForTheTypeChecker", 1, 1)),
        (float, float("inf"), float("inf")),
    ],
    ids=str,
)
def test_a_right_argument_arrives_as_its_type(annotation, value, received):
    assert repr(taking(annotation)(value)) == repr(received)


def test_every_kind_of_parameter_and_callable_is_checked_before_the_call():
    calls = []

    def every(a: int, /, b: int = None, *rest: int, c: int = 0, **more: int):  # noqa: RUF013
        calls.append((a, b, rest, c, more))

    @functools.wraps(every)
    def decorated(*args, **kwargs):
        return every(*args, **kwargs)

    class Service:
        def __call__(self, a: "int", /, b: int = None, *rest: int, c: int = 0, **more: int):  # noqa: RUF013
            every(a, b, *rest, c=c, **more)

    wrong = [(["1"], {}), ([1, "2"], {}), ([1, 2, "3"], {}), ([1], {"c": "4"}), ([1], {"d": "5"})]
    for function in (every, decorated, functools.partial(every), Service(), Service().__call__):
        call = adapt(function, None).function
        for args, kwargs in wrong:
            with pytest.raises(BadArguments, match="must be int"):
                call(*args, **kwargs)
        assert not calls
        call(1, None, 3, c=4, a=5)
        assert calls.pop() == (1, None, (3,), 4, {"a": 5})
