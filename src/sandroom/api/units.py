"""Sizes and durations as people write them."""

import math
import re
from collections.abc import Mapping
from fractions import Fraction

from sandroom.api.errors import InvalidRequestError

UNLIMITED = "unlimited"
_QUANTITY = re.compile(
    r"\s*([0-9]{1,19}(?:\.[0-9]{1,9})?(?:e[0-9]{1,2})?)\s*+([a-z]*)\s*", re.ASCII
)
_BYTES: dict[str, int] = {"": 1, "b": 1} | {
    letter + suffix: base**power
    for power, letter in enumerate("kmgt", start=1)
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}
_SECONDS: dict[str, int | Fraction] = {
    "": 1,
    "s": 1,
    "ms": Fraction(1, 1000),
    "m": 60,
    "min": 60,
    "h": 3600,
    "d": 86400,
}
_LARGEST = 2**62


def _parse(name: str, value: object, units: Mapping[str, int | Fraction], example: str) -> float:
    """A positive amount, or infinity for "unlimited"."""
    amount: float | Fraction = 0
    if isinstance(value, str):
        if value.strip().lower() == UNLIMITED:
            return math.inf
        match = _QUANTITY.fullmatch(value.lower())
        if match and match[2] in units:
            amount = Fraction(match[1]) * units[match[2]]
    elif isinstance(value, int | float) and not isinstance(value, bool):
        amount = value
    if not (0 < amount < _LARGEST or amount == math.inf):
        raise InvalidRequestError(
            f"{name} cannot be {value!r:.80}.", f'Use {example}, or "{UNLIMITED}".'
        )
    return float(amount)


def parse_size(name: str, value: object) -> int | None:
    amount = _parse(name, value, _BYTES, 'a positive size such as "512MiB" or 1048576')
    return None if amount == math.inf else math.ceil(amount)


def parse_seconds(name: str, value: object) -> float | None:
    amount = _parse(name, value, _SECONDS, 'a positive time such as 30 (seconds) or "5m"')
    return None if amount == math.inf else amount


def parse_number(name: str, value: object) -> float | None:
    amount = _parse(name, value, {"": 1}, "a positive number")
    return None if amount == math.inf else amount


def parse_count(name: str, value: object) -> int | None:
    amount = parse_number(name, value)
    if amount is not None and not amount.is_integer():
        raise InvalidRequestError(f"{name} cannot be {value!r}.", "Use a whole number.")
    return None if amount is None else int(amount)


def format_size(size: float) -> str:
    power = min(int(math.log2(max(size, 1))) // 10, 4)
    return f"{size / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"
