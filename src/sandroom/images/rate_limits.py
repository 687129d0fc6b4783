"""Reads what a busy registry says about waiting, and about its pull limit. No I/O."""

import re
from collections.abc import Mapping
from datetime import UTC
from email.utils import parsedate_to_datetime
from typing import NamedTuple

_QUOTA = re.compile(r"(\d{1,9});w=(\d{1,9})", re.ASCII)  # Docker Hub's: pulls, and seconds


class Busy(NamedTuple):
    retry_after: float | None  # seconds
    limit: str  # in words, or empty if it states none
    is_spent: bool  # no pull is left, so asking again soon is of no use


def in_words(seconds: float) -> str:
    for unit, size in (("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{round(seconds / size, 1):g} {unit}"
    return f"{round(seconds, 1):g} s"


def _retry_after(text: str, now: float) -> float | None:
    if re.fullmatch(r"\d{1,12}(\.\d{1,9})?", text, re.ASCII):
        return float(text)
    try:
        date = parsedate_to_datetime(text)
        return max(date.replace(tzinfo=date.tzinfo or UTC).timestamp() - now, 0)
    except (ValueError, OverflowError):
        return None


def read_busy(headers: Mapping[str, str], now: float) -> Busy:
    """`headers` has its names in lower case."""
    limit = _QUOTA.match(headers.get("ratelimit-limit", ""))
    remaining = _QUOTA.match(headers.get("ratelimit-remaining", ""))
    return Busy(
        retry_after=_retry_after(headers.get("retry-after", "").strip(), now),
        limit=f"{limit[1]} pulls in {in_words(int(limit[2]))}" if limit else "",
        is_spent=bool(remaining and not int(remaining[1])),
    )
