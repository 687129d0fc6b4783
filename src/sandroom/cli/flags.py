"""What the flags of several commands share."""

import os
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import click

from sandroom.api.errors import InvalidRequestError

F = TypeVar("F", bound=Callable[..., Any])


def with_flags(command: F, *flags: Callable[[F], F]) -> F:
    """The help lists them in this order."""
    for flag in reversed(flags):
        command = flag(command)
    return command


def limit_flags(limits: Mapping[str, tuple[str, str]]) -> list[Callable[[F], F]]:
    """From each limit's name to its metavar and help."""
    return [click.option(f"--{name}", metavar=m, help=text) for name, (m, text) in limits.items()]


def variable(text: str) -> tuple[str, str]:
    """NAME=VALUE, or NAME for the host's own value."""
    name, equals, value = text.partition("=")
    if not equals and name not in os.environ:
        raise InvalidRequestError(f"--env {name}: it is not set here.", f"Use --env {name}=VALUE.")
    return name, value if equals else os.environ[name]
