"""What every wall says about a call to a host function."""

import inspect
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from sandroom.model.errors import FunctionError
from sandroom.model.specs import Function

MAX_REQUEST = 4 << 20
MAX_RUNNING = 16
_log = logging.getLogger("sandroom")


def refusal(granted: Mapping[str, Function], calls: Mapping[str, int], name: str) -> str | None:
    if name not in granted:
        return f"{name[:100]!r} was not granted. Granted: {', '.join(sorted(granted)) or 'none'}."
    if (budget := granted[name].max_calls) is not None and calls.get(name, 0) >= budget:
        return f"{name} has used its max_calls of {budget}."
    return None


def describe_failure(
    name: str,
    granted: Function,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    error: BaseException,
) -> str:
    """For the room, which sees nothing of an exception but its type."""
    if isinstance(error, FunctionError):
        return error.message
    try:
        inspect.signature(granted.function).bind(*args, **kwargs)
    except TypeError as mismatch:
        return f"{name}: {mismatch}"
    except ValueError:  # a built-in with no signature
        pass
    _log.info("Host function %s raised", name, exc_info=error)
    return f"{name} raised {type(error).__name__} on the host."
