"""Reads a Dockerfile's HEALTHCHECK."""

import re

from sandroom.api.images import HealthCheck
from sandroom.images.dockerfile.syntax import Instruction
from sandroom.images.dockerfile.words import Malformed

_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "μs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_PART = re.compile(r"([0-9]{1,19}(?:\.[0-9]{0,19})?|\.[0-9]{1,19})(ns|[uµμm]s|[smh])")


def parse_duration(text: str) -> float | None:
    """Gives the seconds in one of Go's durations, such as 1m30s, or None if it is not one."""
    text = text.removeprefix("+")
    if text == "0":
        return 0
    if not text or _PART.sub("", text):
        return None
    return sum(float(number) * _SECONDS[unit] for number, unit in _PART.findall(text))


def _duration(flags: dict[str, str], name: str) -> float:
    seconds = parse_duration(flags.get(name, "0"))
    if seconds is None or 0 < seconds < 0.001:
        raise Malformed(f"--{name} takes a time of at least 1ms", f"Write --{name}=1m30s.")
    return seconds


def parse_healthcheck(instruction: Instruction) -> HealthCheck:
    kind, text, *_ = (*instruction.text.split(None, 1), "")
    if kind.upper() == "NONE" and not text:
        return HealthCheck(test=("NONE",))
    listed = instruction._replace(text=text).as_list
    if kind.upper() != "CMD" or not text or listed == []:
        raise Malformed("HEALTHCHECK takes CMD and a command, or NONE")
    flags = {name: value.strip("\"'") for name, value in instruction.flags.items()}
    if not re.fullmatch("[0-9]{1,9}", flags.get("retries", "0")):
        raise Malformed("--retries takes a whole number", "Write --retries=3.")
    return HealthCheck(
        test=("CMD-SHELL", text) if listed is None else ("CMD", *listed),
        interval=_duration(flags, "interval"),
        timeout=_duration(flags, "timeout"),
        start_period=_duration(flags, "start-period"),
        start_interval=_duration(flags, "start-interval"),
        retries=int(flags.get("retries", "0")),
    )
