"""What the flags of several commands share."""

import os
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import click

from sandroom.api.errors import InvalidRequestError

F = TypeVar("F", bound=Callable[..., Any])

storage_flag = click.option(
    "--storage",
    type=click.Choice(["memory", "disk"], case_sensitive=False),
    help="Where the files are. By default, on disk if --disk is above 1 GiB.",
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


def name_and_value(text: str, flag: str = "--env") -> tuple[str, str]:
    """Parses NAME=VALUE. A bare NAME takes its value from the host's environment."""
    name, equals, value = text.partition("=")
    if not equals and name not in os.environ:
        raise InvalidRequestError(
            f"{flag} {name}: it is not set here.", f"Use {flag} {name}=VALUE."
        )
    return name, value if equals else os.environ[name]
