"""What every wall says about a call to a host function."""

import inspect
import os
import re
import sys
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any

from sandroom.api.diagnostics import logger
from sandroom.api.errors import ConflictError, FunctionError
from sandroom.api.specs import Function, MissingFunction

MAX_REQUEST = 4 << 20
MAX_RUNNING = 16
BAD_ARGUMENTS = "The arguments do not fit the function."  # for the log, which holds no arguments
BAD_ARGUMENTS_CODE = -32602  # JSON-RPC's "Invalid params"

# During a call from the `host` command: each argument as it was typed, by position or name.
shell_words: ContextVar[Mapping[str, str] | None] = ContextVar("shell_words", default=None)
current_key: ContextVar[str | None] = ContextVar("current_key", default=None)


def new_key() -> str:
    return os.urandom(16).hex()


def call_key() -> str:
    """Returns a key for the current host-function call, to pass on as an idempotency key.

    A retry of a call whose outcome is unknown has the same key. An approved call's key is its id.

    Raises:
        ConflictError: It was called outside a host function.
    """
    if not (key := current_key.get()):
        raise ConflictError("No host function is running.", "Call call_key() inside one.")
    return key


class BadArguments(Exception):
    """The function was not run, because the arguments do not fit its signature."""


def _return_annotation(function: Any) -> str:
    try:
        return str(getattr(function, "__annotations__", {}).get("return", ""))
    except (AttributeError, NameError):  # from Python 3.14 on, that evaluates them all
        if sys.version_info >= (3, 14):
            import annotationlib

            texts = annotationlib.get_annotations(function, format=annotationlib.Format.STRING)
            return texts.get("return", "")
        return ""


def is_async(function: Any) -> bool:
    """Whether JavaScript gets a promise from it. It looks through decorators."""

    def says_so(layer: Any) -> bool:
        return (
            getattr(layer, "is_async", False) is True  # a server's stand-in for its client's
            or inspect.iscoroutinefunction(layer)
            or inspect.iscoroutinefunction(type(layer).__call__)
            or bool(re.match(r"([\w.]+\.)?(Awaitable|Coroutine)\b", _return_annotation(layer)))
        )

    return says_so(inspect.unwrap(function, stop=says_so))


def described(granted: Function) -> Function:
    """Adds what a function's docstring and annotations say, if they are in this process."""
    fill_in = getattr(granted.function, "fill_in", None)  # from sdk/functions.py
    return fill_in(granted) if fill_in else granted


def refusal(granted: Mapping[str, Function], calls: Mapping[str, int], name: str) -> str | None:
    """Returns why a call is refused, or None if it may go ahead."""
    if name not in granted:
        return f"{name[:100]!r} was not granted. Granted: {', '.join(sorted(granted)) or 'none'}."
    if isinstance(granted[name], MissingFunction):
        return (
            f"{name} has not been given again since the room's last process ended. "
            "Pass it to Room.connect(id, functions=)."
        )
    if (budget := granted[name].max_calls) is not None and calls.get(name, 0) >= budget:
        return f"{name} has used its max_calls of {budget}."
    return None


def describe_failure(name: str, error: BaseException) -> str:
    """Returns the message for the room, which sees only the type of most exceptions."""
    if isinstance(error, FunctionError):
        return error.message
    if isinstance(error, BadArguments):
        return f"{name}: {error}"
    logger.info("Host function %s raised", name, exc_info=error)
    return f"{name} raised {type(error).__name__} on the host."
