"""Works out the type of a CSV file's column, and writes its values as every engine reads them."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from datetime import date, datetime, time
from decimal import Decimal
from itertools import combinations, filterfalse, islice
from typing import NamedTuple, Self

from _sandroom.database import csv_values as values
from _sandroom.database.csv_layout import Options
from _sandroom.database.session import Failure

_BAD_VALUE, _BAD_DATE = "22P02", "22007"
_FAMILIES = {"integer": "number", "timestamp": "date", "timestamptz": "date"}
_DATE_TYPES = ("date", "timestamp", "timestamptz")  # each can hold those before it
_NOUNS = {"integer": "an integer", "timestamptz": "a timestamp"}
# Most numbers are short, with at most a minus and a point, and need no parsing.
_is_plain = re.compile(r"-?(?=.{1,15}\Z)(0|[1-9]\d*)(\.\d+)?", re.ASCII).fullmatch
_is_plain_integer = re.compile(r"0|-?[1-9]\d{0,14}", re.ASCII).fullmatch
# Nor do timestamps in this form, whose day of the month exists in every month.
_is_plain_timestamp = re.compile(
    r"[1-9]\d{3}-(0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])[T ]([01]\d|2[0-3]):[0-5]\d:[0-5]\d", re.ASCII
).fullmatch
_DIGITS_TO_ONES = str.maketrans("023456789", "111111111")


class Declared(NamedTuple):
    """What a column of an existing table holds."""

    # One of text, integer, number, boolean, date, timestamp and timestamptz; None for anything.
    kind: str | None = None
    native: str = ""  # a pattern for other spellings, which the engine reads without a guess
    has_64_bits: bool = False  # the engine would round a longer number without a word


# For the engines that have these types. With its year first, a date cannot be misread.
FLOAT = Declared("number", native="nan")
TIMES = {
    kind: Declared(kind, native=r"\d{4,}-\d\d-\d\d.*|\d{8}(T.*)?|[+-]?infinity|epoch")
    for kind in _DATE_TYPES
}


class Example(NamedTuple):
    line: int
    value: str


@dataclass
class Size:
    """What it takes to hold a column's numbers."""

    types: set[str] = field(default_factory=set)
    fits_a_float: bool = True
    whole_digits: int = 1
    scale: int = 0

    def add(self, number: str) -> None:
        self.types.add(values.smallest_type(number))
        self.fits_a_float = self.fits_a_float and values.fits_a_float(number)
        _, digits, exponent = Decimal(number).as_tuple()
        if isinstance(exponent, int):
            self.whole_digits = max(self.whole_digits, len(digits) + exponent)
            self.scale = max(self.scale, -exponent)

    @property
    def type(self) -> str:
        if self.types == {"integer"}:
            return "integer"
        return "real" if self.fits_a_float and "long" not in self.types else "long"


class Column:
    """One column of a file. Call `scan` with every field, then `infer_type`, then `convert`.

    A reading is a decimal mark for numbers, or an order for dates. The scan keeps the readings
    that suit every value. If two are left and they differ, the column is ambiguous.
    """

    def __init__(self, name: str, declared: Declared, options: Options) -> None:
        self.name = name
        self.type = declared.kind or "text"  # a new column of numbers is integer, real or long
        self.size = Size()
        self._declared, self._options = declared, options
        self._family = _FAMILIES.get(self.type, self.type) if declared.kind else None
        self._is_certain = declared.kind is not None
        self._readings = {*values.DECIMAL_MARKS, *values.DATE_ORDERS}
        self._reading = ""
        self._sizes = {mark: Size() for mark in values.DECIMAL_MARKS}
        self._currencies: set[str] = set()
        self._date_types: set[str] = set()
        self._narrowing: list[Example] = []  # the values that ruled a reading out
        self._unclear: dict[frozenset[str], Example] = {}  # by two readings that differ on it
        self._short_year: Example | None = None

    def scan(self, fields: Sequence[str], lines: Sequence[int]) -> None:
        if self._family == "text":
            return
        line_of = dict(zip(reversed(fields), reversed(lines), strict=True))
        for missing in ("", *self._options.null):
            line_of.pop(missing, None)
        others = list(filterfalse(_is_plain, line_of))
        chosen = [*_one_of_each_shape(line_of.keys() - others)]
        chosen += islice(filter(_is_plain_timestamp, others), 1)
        chosen += filterfalse(_is_plain_timestamp, others)
        for value in sorted(chosen, key=line_of.__getitem__):
            self._scan_value(Example(line_of[value], value.strip()))
            if self._family == "text":
                return

    def _scan_value(self, example: Example) -> None:
        word = example.value.lower()
        if word in values.MISSING:
            return
        if word in values.BOOLEANS:
            self._add_family("boolean")
            return
        is_read = self._scan_number(example) or self._scan_date(example)
        if not is_read and not values.BROKEN.fullmatch(example.value):
            self._add_family("text")

    def _add_family(self, family: str, is_doubtful: bool = False) -> bool:
        """Notes a value's family, and tells whether it is the column's."""
        if self._declared.kind is None:
            self._family = family if self._family in (None, family) else "text"
            self._is_certain = self._is_certain or not is_doubtful
        return self._family == family

    def _scan_number(self, example: Example) -> bool:
        read = {mark: values.read_number(example.value, mark) for mark in values.DECIMAL_MARKS}
        numbers = {mark: number for mark, number in read.items() if number}
        if not numbers:
            return False
        number = next(iter(numbers.values()))
        self._currencies |= {number.currency} - {""}
        if number.is_code or len(self._currencies) > 1:
            self._add_family("text")
        if self._add_family("number", number.is_doubtful):
            self._narrow({mark: number.text for mark, number in numbers.items()}, example)
            for mark, number in numbers.items():
                self._sizes[mark].add(number.text)
        return True

    def _scan_date(self, example: Example) -> bool:
        if not (dates := values.read_dates(example.value)):
            return False
        if self._add_family("date", dates.is_doubtful and not self._options.date_order):
            self._narrow(dict(dates.by_order), example)
            self._date_types.add(_date_type(next(iter(dates.by_order.values()))))
            if dates.has_short_year:
                self._short_year = self._short_year or example
        return True

    def _narrow(self, meanings: dict[str, object], example: Example) -> None:
        """Keeps the readings that give this value a meaning, and notes those that disagree."""
        if not self._readings <= meanings.keys():
            self._readings &= meanings.keys()
            self._narrowing.append(example)
        for one, other in combinations(meanings, 2):
            if meanings[one] != meanings[other]:
                self._unclear.setdefault(frozenset((one, other)), example)

    @property
    def proven_reading(self) -> str:
        """The only reading that its values allow, if any. It shows how the file was written."""
        is_typed = self._is_certain and self._family in ("number", "date")
        return min(self._readings) if is_typed and len(self._readings) == 1 else ""

    def infer_type(self, columns: Sequence[Self], delimiter: str) -> None:
        """Decides the type and the reading. The file's other columns may settle an ambiguity."""
        has_mixed_zones = "timestamptz" in self._date_types and len(self._date_types) > 1
        if self._declared.kind is None and (has_mixed_zones or not self._is_certain):
            self._family = "text"
        proven = {column.proven_reading for column in columns}
        if self._family == "number":
            marks = proven.intersection(values.DECIMAL_MARKS)
            self._reading = self._options.decimal or self._decimal_mark(marks, delimiter)
            self.size = self._sizes[self._reading]
            if self.type in ("text", "number"):
                self.type = "number" if self._declared.has_64_bits else self.size.type
            if len(self._currencies) > 1:
                message = f"Column {self.name!r} mixes {' and '.join(sorted(self._currencies))}."
                raise self._failure(message, "Keep one currency.")
        elif self._family == "date":
            orders = proven.intersection(values.DATE_ORDERS)
            self._reading = self._options.date_order or self._date_order(orders)
            self.type = self._declared.kind or max(self._date_types, key=_DATE_TYPES.index)
        else:
            self.type = self._family or "text"

    def _ambiguous(self) -> Example | None:
        """Returns the first value on which two of the remaining readings disagree."""
        return min((e for pair, e in self._unclear.items() if pair <= self._readings), default=None)

    def _check_is_consistent(self, what: str) -> None:
        if not self._readings:
            *_, first, second = self._narrowing
            message = (
                f"Column {self.name!r} has {second.value!r:.80}, but {first.value!r:.80} on "
                f"line {first.line}, with another {what}."
            )
            raise self._failure(message, "Write them all one way.").at_line(second.line)

    def _decimal_mark(self, proven: set[str], delimiter: str) -> str:
        self._check_is_consistent("decimal mark")
        if not (example := self._ambiguous()):
            return "." if "." in self._readings else ","
        # Spreadsheets put semicolons between fields where the decimal mark is a comma.
        usual = "," if delimiter == ";" else "."
        if proven == {usual}:
            return usual
        has_commas = "," in example.value or self._sizes[","].scale > 0
        may_be_point = proven != {","} if usual == "." else proven == {"."}
        if may_be_point and not has_commas:
            return "."
        point, comma = (values.read_number(example.value, mark) for mark in values.DECIMAL_MARKS)
        assert point and comma
        message = f"In column {self.name!r}, {example.value!r} may be {point.text} or {comma.text}."
        hint = 'Pass decimal="." for the first, or decimal="," for the second.'
        raise self._failure(message, hint).at_line(example.line)

    def _date_order(self, proven: set[str]) -> str:
        self._check_is_consistent("order of day and month")
        if example := self._short_year:
            message = f"In column {self.name!r}, {example.value!r} has a year of two digits."
            hint = (
                'Pass date_order="dmy", "mdy" or "ymd", which takes years as 1969 to 2068, or '
                "write four digits."
            )
            raise self._failure(message, hint, _BAD_DATE).at_line(example.line)
        if not (example := self._ambiguous()):
            return min(self._readings)
        if len(proven) == 1 and proven <= self._readings:
            return min(proven)
        message = (
            f"In column {self.name!r}, {example.value!r} may have the day or the month first, "
            "and the file's other dates do not show the order."
        )
        hint = 'Pass date_order="dmy" or date_order="mdy".'
        raise self._failure(message, hint, _BAD_DATE).at_line(example.line)

    def _failure(self, message: str, hint: str, sqlstate: str = _BAD_VALUE) -> Failure:
        stated = json.dumps({self.name: "text"}, ensure_ascii=False)
        as_text = f"A column of text keeps its values as they are written: types={stated}."
        return Failure(sqlstate, message, f"{hint} {as_text}")

    def convert(self, fields: Sequence[str], lines: Sequence[int]) -> Iterable[str]:
        """Gives the fields as SQL writes them. An empty one is NULL."""
        changes = dict.fromkeys(("", *self._options.null), "")
        if self._family not in (None, "text"):
            distinct: Iterable[str] = dict.fromkeys(fields)
            if self._family == "number":
                has_points = self._reading == "." and self.type != "integer"
                distinct = filterfalse(_is_plain if has_points else _is_plain_integer, distinct)
            writers = {"number": self._write_number, "date": self._write_date}
            write = writers.get(self._family or "", self._write_boolean)
            for value in filterfalse(changes.__contains__, distinct):
                try:
                    changes[value] = self._written(value.strip(), write)
                except Failure as failure:
                    raise failure.at_line(lines[fields.index(value)]) from None
        return map(changes.get, fields, fields) if len(changes) > 1 else fields

    def _written(self, value: str, write: Callable[[str], str | None]) -> str:
        if (text := write(value)) is not None:
            return text
        if re.fullmatch(self._declared.native, value, re.IGNORECASE):
            return value
        if value.lower() in values.MISSING:
            return ""
        kind = self._declared.kind or self._family or ""
        cause = f"is not {_NOUNS.get(kind, f'a {kind}')}"
        if self._family == "number" and self._options.decimal:
            cause += f' with decimal="{self._reading}"'
        if self._family == "date" and self._options.date_order:
            cause += f' with date_order="{self._reading}"'
        null = json.dumps([value[:80]], ensure_ascii=False)
        raise self._refusal(value, cause, f"Correct it, or pass null={null} if it means NULL.")

    def _refusal(self, value: str, cause: str, hint: str) -> Failure:
        message = f"In column {self.name!r}, {value!r:.80} {cause}."
        return self._failure(message, hint, _BAD_DATE if self._family == "date" else _BAD_VALUE)

    def _write_boolean(self, value: str) -> str | None:
        return values.FLAGS.get(value.lower())

    def _write_number(self, value: str) -> str | None:
        if not (number := values.read_number(value, self._reading)):
            return values.BOOLEANS.get(value.lower())
        if self._declared.has_64_bits and values.smallest_type(number.text) == "long":
            hint = "Declare the column as text to keep them, or as real to round."
            raise self._refusal(value, "has more digits than this engine's numbers hold", hint)
        if self.type != "integer":
            return number.text
        exact = Decimal(number.text)
        whole = exact.to_integral_value()
        return f"{whole:f}" if exact.is_finite() and exact == whole else None

    def _write_date(self, value: str) -> str | None:
        if self.type == "timestamp" and _is_plain_timestamp(value):
            return value.replace("T", " ")
        dates = values.read_dates(value)
        if not (dates and (moment := dates.by_order.get(self._reading))):
            return None
        if not isinstance(moment, datetime):
            return str(moment if self.type == "date" else datetime.combine(moment, time()))
        if self.type != "date":
            return str(moment if self.type == "timestamptz" else moment.replace(tzinfo=None))
        if moment.time() != time():
            hint = "Declare the column as a timestamp."
            raise self._refusal(value, "has a time of day, which a date would lose", hint)
        return str(moment.date())


def _date_type(moment: date) -> str:
    if not isinstance(moment, datetime):
        return "date"
    return "timestamptz" if moment.tzinfo else "timestamp"


def _one_of_each_shape(plain_numbers: Iterable[str]) -> Iterable[str]:
    """Plain numbers with as many digits in the same places say the same about their column."""
    numbers = sorted(plain_numbers, reverse=True)
    # No thousands are grouped as in 0.125, so its shape is not that of 1.125.
    joined = "\n".join(["", *numbers]).replace("\n0.", "\n.").replace("-0.", "-.")
    shapes = joined.translate(_DIGITS_TO_ONES).split("\n")[1:]
    return dict(zip(shapes, numbers, strict=True)).values()
