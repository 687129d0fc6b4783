"""Writes data as R code, since base R reads no JSON."""

import math
from typing import Any

_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r"})
# R's parser refuses the characters that change the direction of text.
_ESCAPES |= {
    code: f'",intToUtf8({code}),"' for code in (*range(0x202A, 0x202F), *range(0x2066, 0x206A))
}
_NUMBERS = {"nan": "NaN", "inf": "Inf", "-inf": "-Inf"}


def _text(text: str) -> str:
    escaped = text.translate(_ESCAPES)
    return f'paste0("{escaped}")' if "intToUtf8" in escaped else f'"{escaped}"'


def _kind(value: object) -> type:
    return float if type(value) is int and abs(value) <= 2**53 else type(value)


def literal(value: Any) -> str:
    """Writes JSON data as R. A list of one kind of scalar is a vector, with NA for None."""
    if isinstance(value, dict):
        items = ",".join(map(literal, value.values()))
        return f"`names<-`(list({items}),as.character(c({','.join(map(_text, value))})))"
    if isinstance(value, list):
        kinds = {_kind(item) for item in value if item is not None}
        if kinds in ({bool}, {float}, {str}):
            return f"c({','.join('NA' if item is None else literal(item) for item in value)})"
        return f"list({','.join(map(literal, value))})"
    if isinstance(value, str):
        return _text(value)
    if value is None or isinstance(value, bool):
        return "NULL" if value is None else str(value).upper()
    if _kind(value) is int:
        return f'"{value}"'  # a double would round it
    # R reads a decimal fraction with its own arithmetic, which can miss the last bit.
    return float(value).hex() if math.isfinite(value) else _NUMBERS[str(value)]
