"""What the flags of several commands share."""

import os
import time
from collections.abc import Callable, Mapping
from datetime import datetime, tzinfo
from typing import Any, TypeVar

import click

from sandroom.api.errors import InvalidRequestError
from sandroom.api.units import parse_seconds

F = TypeVar("F", bound=Callable[..., Any])

storage_flag = click.option(
    "--storage",
    type=click.Choice(["memory", "disk"], case_sensitive=False),
    help="Hold the room's files in memory or on the host's disk. By default they are on "
    "disk if --disk is above 1GiB.",
)


def with_flags(command: F, *flags: Callable[[F], F]) -> F:
    """Adds the flags to a command. Its help lists them in this order."""
    for flag in reversed(flags):
        command = flag(command)
    return command


def limit_flags(limits: Mapping[str, tuple[str, str]]) -> list[Callable[[F], F]]:
    """Makes a flag for each limit. `limits` maps a limit's name to its metavar and help."""
    return [
        click.option(f"--{name}", metavar=metavar, help=text)
        for name, (metavar, text) in limits.items()
    ]


def parse_time(flag: str, text: str, zone: tzinfo | None = None) -> float:
    """Parses a date or an age into a Unix time. A date is in `zone`, or else in local time."""
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        try:
            return max(time.time() - (parse_seconds(flag, text) or time.time()), 0)
        except InvalidRequestError as error:
            error.hint = "Use a date such as 2030-01-31 or 2030-01-31T09:30, or an age such as 7d."
            raise
    if moment.year < 1970:  # where local time can be out of range
        return 0
    return max(moment.replace(tzinfo=moment.tzinfo or zone).timestamp(), 0)


def name_and_value(text: str, flag: str = "--env") -> tuple[str, str]:
    """Parses NAME=VALUE. A bare NAME takes its value from the host's environment."""
    name, equals, value = text.partition("=")
    if not equals and name not in os.environ:
        raise InvalidRequestError(
            f"{flag} {name}: it is not set here.", f"Use {flag} {name}=VALUE."
        )
    return name, value if equals else os.environ[name]
