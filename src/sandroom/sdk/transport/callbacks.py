"""The host functions that this process has granted to remote rooms."""

import itertools
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from sandroom.api import tagged, wire
from sandroom.api.calls import (
    BAD_ARGUMENTS_CODE,
    BadArguments,
    current_key,
    describe_failure,
    shell_words,
)
from sandroom.api.errors import InvalidRequestError
from sandroom.api.operations.base import Operation
from sandroom.api.replay_buffer import Frame
from sandroom.api.specs import Function
from sandroom.api.threads import start_thread


def _reply(number: object, **outcome: object) -> Frame:
    frame = wire.dumps({"jsonrpc": "2.0", "id": number, **outcome})
    wire.check_message(frame)
    return frame


def granted_functions(op: Operation[Any]) -> dict[str, Function]:
    """Returns the host functions that the operation grants, itself or in its room spec."""
    spec = getattr(op, "spec", op)
    return getattr(spec, "functions", {})


class Callbacks:
    """Keeps each granted function under a key, until the server releases that key."""

    def __init__(self) -> None:
        self._granted: dict[str, tuple[str, Function]] = {}
        self._numbers = itertools.count(1)

    def __len__(self) -> int:
        return len(self._granted)

    def namer(self, op: Operation[Any]) -> Callable[[object], str]:
        """Returns a function that registers a callable of `op`, and returns its key."""

        def name(function: object) -> str:
            for label, granted in granted_functions(op).items():
                if granted.function is function:
                    key = str(next(self._numbers))
                    self._granted[key] = label, granted
                    return key
            raise InvalidRequestError(f"A {type(function).__name__} cannot be sent to a server.")

        return name

    def release(self, key: str) -> None:
        self._granted.pop(key, None)

    def answer(self, request: dict[str, Any], send: Callable[[Frame], object]) -> None:
        """Runs or only checks a server's call on a new thread, and passes the reply to `send`."""
        params = request["params"]
        name, granted = self._granted[params["function"]]

        def failure(message: str, code: int = -32000) -> Frame:
            return _reply(request["id"], error={"code": code, "message": message[:10_000]})

        def work() -> Frame:
            try:
                call = tagged.decode(params)
                shell_words.set(call.get("words"))
                current_key.set(call.get("key"))
                if request["method"] == "function.check":
                    from sandroom.api.approvals import show

                    return _reply(request["id"], result=show(granted, call["args"], call["kwargs"]))
                value = granted.function(*call["args"], **call["kwargs"])
                value = value.result() if isinstance(value, Future) else value
            except BadArguments as error:
                return failure(str(error), BAD_ARGUMENTS_CODE)
            except BaseException as error:
                return failure(describe_failure(name, error))
            try:
                fields = tagged.encode({"result": value}, takes_records=True)
                return _reply(request["id"], **fields)
            except InvalidRequestError as error:
                return failure(f"{name} returned too much: {error.message}")
            except (TypeError, ValueError, RecursionError):
                return failure(f"{name} returned something that is not plain data.")

        start_thread(lambda: send(work()))
