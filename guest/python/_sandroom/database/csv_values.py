"""Reads one field of a CSV file as a number, a date or a boolean. Does no I/O."""

import calendar
import re
from datetime import UTC, date, datetime
from decimal import Decimal
from typing import NamedTuple

DECIMAL_MARKS = (".", ",")
DATE_ORDERS = ("dmy", "mdy", "ymd")
# These mean NULL only among numbers, dates or booleans. In a column of text, NA is Namibia.
MISSING = {"na", "n/a", "#n/a", "n.a.", "<na>", "nan", "nat", "null", "none", "nil", "\\n"}
MISSING |= {"", "-", "--", "\N{EN DASH}", "\N{EM DASH}", "?", "."}
BOOLEANS = {"true": "1", "false": "0"}
# These are booleans only in a column that is known to hold booleans.
FLAGS = BOOLEANS | dict.fromkeys(("t", "yes", "y", "on", "1", "1.0"), "1")
FLAGS |= dict.fromkeys(("f", "no", "n", "off", "0", "0.0"), "0")

_CURRENCY = "[$€£¥₹₩₽₺₪₫₴₦₱฿]"
_SPACES = " \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}"
_APOSTROPHES = "'\N{RIGHT SINGLE QUOTATION MARK}"
_MINUS = "-\N{MINUS SIGN}"
_INFINITY = re.compile(r"(?i)([+-]?)inf(inity)?")
_PHONE = re.compile(r"\+[\d ]{7,}")
_DIGITS_IN_A_FLOAT = 15


def _number_pattern(mark: str, thousands: str) -> re.Pattern[str]:
    return re.compile(
        rf"""
        (?P<bracket>\()?
        (?P<sign>[{_MINUS}+])?
        (?: (?P<before>{_CURRENCY}) [{_SPACES}]* (?(sign)|(?P<late_sign>[{_MINUS}])?) )?
        (?P<whole>
            \d+
          | [1-9]\d{{0,2}} (?P<group>[{thousands}{_APOSTROPHES}{_SPACES}])
            \d{{3}} (?:(?P=group)\d{{3}})*
          | [1-9]\d? (?:[{thousands}](?<=,)\d\d)+ ,\d{{3}}  # as in India: 12,34,567
          | (?=[{mark}]\d)
        )
        (?: [{mark}] (?P<fraction>\d+) )?
        (?P<exponent> [eE] (?:[+-]\d{{1,3}}|\d\d?) )?
        (?(before)|(?: [{_SPACES}]* (?P<after>{_CURRENCY}) )?)
        (?(bracket)\)|(?P<last_sign>-)?)
        """,
        re.VERBOSE | re.ASCII,
    )


_NUMBERS = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}


class Number(NamedTuple):
    text: str  # as SQL writes it
    currency: str = ""
    is_code: bool = False  # such as 007 or +15551234567, which a number would not keep
    is_doubtful: bool = False  # such as (1) or 192.168.100.200: a number only among numbers


def read_number(field: str, mark: str) -> Number | None:
    """`mark` is the decimal mark. The other of the point and the comma groups thousands."""
    if infinity := _INFINITY.fullmatch(field):
        return Number("-Infinity" if infinity[1] == "-" else "Infinity", is_doubtful=True)
    if not (match := _NUMBERS[mark].fullmatch(field)):
        return None
    signs = "".join(filter(None, match.group("bracket", "sign", "late_sign", "last_sign")))
    if len(signs) > 1:
        return None
    whole = re.sub(r"\D", "", match["whole"])
    fraction = f".{match['fraction']}" if match["fraction"] else ""
    sign = "" if signs in ("", "+") else "-"
    currency = match["before"] or match["after"] or ""
    is_like_an_address = match["group"] in (" ", ".") and len(whole) >= 9
    has_odd_sign = bool(match["bracket"] or match["last_sign"])
    return Number(
        text=sign + (whole.lstrip("0") or "0") + fraction + (match["exponent"] or ""),
        currency=currency,
        is_code=(len(whole) > 1 and whole[0] == "0") or bool(_PHONE.fullmatch(field)),
        is_doubtful=(is_like_an_address or has_odd_sign) and not (fraction or currency),
    )


def smallest_type(number: str) -> str:
    """Says what holds the number exactly: a 64-bit "integer", a "real", or only a "long" one."""
    if number.lstrip("-").isdigit():
        return "integer" if len(number) <= 20 and -(2**63) <= int(number) < 2**63 else "long"
    return "real" if fits_a_float(number) else "long"


def fits_a_float(number: str) -> bool:
    """Tells whether the nearest float, printed to as many digits, gives the number back."""
    exact = Decimal(number)
    digits = max(len(exact.as_tuple().digits), _DIGITS_IN_A_FLOAT)
    printed = (repr(float(number)), f"{float(number):.{digits - 1}e}")
    return exact in map(Decimal, printed)


_MONTHS = {name.lower(): n for n, name in enumerate(calendar.month_name) if name}
_MONTHS |= {name[:3]: n for name, n in _MONTHS.items()} | {"sept": 9}
_WEEKDAY = "|".join([*calendar.day_name, *calendar.day_abbr])
_TIME = r"""
    (?: (?:T|,?\ +) (?P<hour>\d\d?) : (?P<minute>\d\d)
        (?: : (?P<second>\d\d) (?:[.,](?P<fraction>\d{1,6})0*)? )?
        (?: \s* (?P<half>[AP]M) )?
        (?: \ ? (?P<zone>Z|UTC|GMT|[+-]\d\d(?::?\d\d)?) )?
    )?"""
_DATE = re.compile(
    rf"""
    (?: (?:{_WEEKDAY}) ,?\ )?
    (?: (?P<a>\d{{1,4}}) (?P<gap>[-/]|\.\ ?) (?P<b>\d\d?) (?P=gap) (?P<c>\d{{1,4}})
      | (?P<day_before>\d\d?) (?:st|nd|rd|th|\.)? [-/\ ]? (?P<name_after>[A-Z]{{3,9}})
        \.? ,? [-/\ ]? (?P<year_after>\d{{4}}|\d\d)
      | (?P<name>[A-Z]{{3,9}}) \.? [-/\ ] (?P<day>\d\d?) (?:st|nd|rd|th)? ,? [-/\ ]
        (?P<year>\d{{4}}|\d\d)
    ) {_TIME}""".replace(r"\s", f"[{_SPACES}]"),
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)
_ISO = re.compile(
    r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d{1,6})?)?(Z|[+-]\d\d:\d\d)?)?", re.ASCII
)
# Something went wrong where the file was made. Such a value does not make its column text.
BROKEN = re.compile(
    r"#(DIV/0!|VALUE!|REF!|NAME\?|NUM!|NULL!|SPILL!|CALC!|ERROR!|##+)|Err:\d{3}"
    r"|\d{4}-\d\d-\d\d( 00:00:00)?|\d\d?/\d\d?/\d{4}"
)


class Dates(NamedTuple):
    """What a field means in each order of day, month and year that gives a real date."""

    by_order: dict[str, date]  # a time with a zone is moved to UTC
    has_short_year: bool = False
    is_doubtful: bool = False  # such as 1.2.10, which may be a version


def read_dates(field: str) -> Dates | None:
    if iso := _ISO.fullmatch(field):
        moment = _from_iso(field, has_time=bool(iso[1]))
        return Dates(dict.fromkeys(DATE_ORDERS, moment)) if moment else None
    if not (match := _DATE.fullmatch(field)) or (time := _iso_time(match)) is None:
        return None
    by_order, has_short_year = {}, False
    for order, (year, month, day) in _parts_by_order(match).items():
        if len(year) not in (2, 4) or len(day) > 2:
            continue
        has_short_year = len(year) == 2
        if has_short_year:
            year = str(datetime.strptime(year, "%y").year)
        if moment := _from_iso(f"{year}-{month:0>2}-{day:0>2}{time}", has_time=bool(time)):
            by_order[order] = moment
    is_doubtful = has_short_year and match["gap"] not in (None, "/") and not time
    return Dates(by_order, has_short_year, is_doubtful) if by_order else None


def _parts_by_order(match: re.Match[str]) -> dict[str, tuple[str, str, str]]:
    """Gives the year, the month and the day, for each order."""
    if match["gap"]:
        a, b, c = match.group("a", "b", "c")
        if len(a) == 4:
            return dict.fromkeys(DATE_ORDERS, (a, b, c))
        return {"dmy": (c, b, a), "mdy": (c, a, b), "ymd": (a, b, c)}
    month = str(_MONTHS.get((match["name"] or match["name_after"]).lower(), 0))
    year, day = match["year"] or match["year_after"], match["day"] or match["day_before"]
    parts = dict.fromkeys(DATE_ORDERS, (year, month, day))
    if len(year) == 2 and match["name_after"]:
        parts["ymd"] = (day, month, year)
    return parts


def _iso_time(match: re.Match[str]) -> str | None:
    if not match["hour"]:
        return ""
    hour = int(match["hour"])
    if match["half"]:
        if hour > 12:
            return None
        hour = hour % 12 + (12 if match["half"].upper() == "PM" else 0)
    zone = "Z" if (match["zone"] or "").isalpha() else match["zone"] or ""
    return f"T{hour:02}:{match['minute']}:{match['second'] or '00'}.{match['fraction'] or 0}{zone}"


def _from_iso(text: str, *, has_time: bool) -> date | None:
    try:
        if not has_time:
            return date.fromisoformat(text)
        moment = datetime.fromisoformat(text)
        return moment.astimezone(UTC) if moment.tzinfo else moment
    except (ValueError, OverflowError):
        return None


def is_value(field: str) -> bool:
    """Tells a number, a date or a boolean from other text, such as a column's name."""
    if field.lower() in BOOLEANS or read_dates(field):
        return True
    numbers = (read_number(field, mark) for mark in DECIMAL_MARKS)
    return any(number and not number.is_doubtful for number in numbers)
