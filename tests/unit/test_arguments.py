"""A host function's arguments are checked against its annotations. No room starts here."""

import dataclasses
import enum
import functools
import sys
from collections.abc import Callable, Iterable, Sequence
from datetime import date
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, Literal, TypedDict

import msgspec
import pydantic
import pytest
from support.shop import Customer, Event, Point

from sandroom.api.calls import BadArguments, is_async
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


def test_annotations_that_are_evaluated_late_are_checked():
    """Python 3.14 defers them by itself, and an older one when a module asks."""
    source = "" if sys.version_info >= (3, 14) else "from __future__ import annotations"
    source += """
from collections.abc import Awaitable
def take(n: Later, context: OnlyForTypeCheckers = None): return n
def fetch(context: OnlyForTypeCheckers) -> Awaitable[int]: ...
"""
    source += "type Later = list[int]" if sys.version_info >= (3, 12) else "Later = list[int]"
    exec(source, module := {})
    take = adapt(module["take"], None).function
    assert take([1], "anything") == [1]
    with pytest.raises(BadArguments):
        take(["1"])
    assert is_async(module["fetch"]) and not is_async(module["take"])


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


@dataclasses.dataclass
class Basket:
    owner: "Customer | int"
    orders: list[Order]
    size: int = dataclasses.field(init=False, default=0)


@pydantic.dataclasses.dataclass
class Age:
    years: int = pydantic.Field(ge=0)


class Strict(pydantic.BaseModel, strict=True):
    day: date


class Cat(pydantic.BaseModel):
    name: str


class Dog(Cat):
    tricks: int


@pytest.mark.parametrize(
    ("annotation", "value", "received"),
    [
        (Basket, {"owner": {"fullName": " A "}, "orders": []}, Basket(Customer(fullName="A"), [])),
        (Basket, {"owner": 1, "orders": [], "size": 9}, Basket(1, [])),
        (Event[date], {"type": "2024-02-29T00:00:00.000Z"}, Event(date(2024, 2, 29))),
        (Strict, {"day": "2024-02-29"}, Strict(day=date(2024, 2, 29))),
        (Cat | Dog, {"name": "a", "tricks": 1}, Dog(name="a", tricks=1)),
        (Literal[Colour.RED], "red", Colour.RED),
        (Point, [1, 2], Point(1, 2.0)),
        (Fraction, "1/3", Fraction(1, 3)),
    ],
    ids=str,
)
def test_records_are_built_at_any_depth(annotation, value, received):
    assert repr(taking(annotation)(value)) == repr(received)


@pytest.mark.parametrize(
    ("annotation", "value", "problem"),
    [
        (list[Basket], [{"owner": 1, "orders": [{"id": "1"}]}], "at `$[0].orders[0].id`"),
        (list[Basket], [{"owner": 1, "orders": [{"id": 1, "x": 1}]}], "unknown field `x`"),
        (list[Customer], [{"fullName": " "}], "it is blank - at `$[0].fullName`"),
        (list[Age], [{"years": -1}], "greater than or equal to 0"),
        (Annotated[int, pydantic.Field(gt=0)], 0, "greater than 0"),
        (dict[Decimal, int], {"1": 1, "1.0": 2}, "keys are the same"),
        (date, "2024-02-29T23:00:00.000Z", "Invalid"),
        (Fraction, "1e999999999", "Invalid"),
        (Point, [1], "missing"),
    ],
    ids=str,
)
def test_a_wrong_part_is_named_with_its_place(annotation, value, problem):
    with pytest.raises(BadArguments, match="argument 'n'") as raised:
        taking(annotation)(value)
    assert problem in str(raised.value)


@pytest.mark.parametrize(
    ("parameters", "args", "received"),
    [
        ("a: int, b: int = 0", [{"a": 1}], {"a": 1, "b": 0}),
        ("a: int, b: int = 0", [1, {"b": 2}], {"a": 1, "b": 2}),
        ("a: list[int] | None = None", [{}], {"a": None}),
        ("a, b", [{"a": 1, "b": 2}], {"a": 1, "b": 2}),
        ("a: dict, *, b=0", [{"b": 1}, {"b": 2}], {"a": {"b": 1}, "b": 2}),
        ("**more", [{"a-b": 1}], {"more": {"a-b": 1}}),
        ("", [{}], {}),
        # An object that could be the argument is the argument, whatever its keys.
        ("a", [{"a": 1}], {"a": {"a": 1}}),
        ("a: dict, b: int = 0", [{"a": {}, "b": 1}], {"a": {"a": {}, "b": 1}, "b": 0}),
        ("id: Order | int", [{"id": 1}], {"id": {"id": 1}}),
        ("name: Cat", [{"name": "a"}], {"name": Cat(name="a")}),
        ("*rest, **more", [{"a": 1}], {"rest": ({"a": 1},), "more": {}}),
    ],
    ids=str,
)
def test_a_last_object_fills_keywords_unless_it_could_be_the_argument(parameters, args, received):
    names = dict(globals())
    exec(f"def function({parameters}): return locals()", names)
    assert adapt(names["function"], None).function(*args) == received


def named_like_its_function(function, *args, **keywords):
    return functools.update_wrapper(functools.partial(function, *args, **keywords), function)


@pytest.mark.parametrize("bind", [functools.partial, named_like_its_function])
def test_an_approver_sees_the_names_that_partial_has_left(bind):
    def pay(account: str, cents: int = 0, **more):
        pass

    call = adapt(bind(pay, "ann"), None).function
    assert call.show_arguments([5], {}) == {"cents": 5}


@pytest.mark.parametrize("bind", [functools.partial, named_like_its_function])
def test_a_keyword_that_partial_has_bound_cannot_be_replaced(bind):
    def orders(limit: int, user: str):
        return user

    call = adapt(bind(orders, user="ann"), None).function
    assert call({"limit": 1}) == "ann"
    for args, kwargs in (([{"limit": 1, "user": "bob"}], {}), ([1], {"user": "bob"})):
        with pytest.raises(BadArguments, match="unexpected keyword argument 'user'"):
            call(*args, **kwargs)


@dataclasses.dataclass
class Sum:
    of: "Sum | Product | None"


@dataclasses.dataclass
class Product:
    of: "Sum | Product | None"


def test_a_union_that_holds_itself_is_refused_without_trying_every_path():
    value = "wrong"
    for _ in range(60):
        value = {"of": value}
    with pytest.raises(BadArguments, match="fits no member"):
        taking(Sum)(value)
