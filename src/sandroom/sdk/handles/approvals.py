"""Lets a caller who waits for a command answer the calls that need approval meanwhile."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import msgspec

from sandroom.api.errors import ConflictError, InvalidRequestError, NotFoundError
from sandroom.api.operations import approvals as ops
from sandroom.api.operations.base import Operation
from sandroom.api.results import PendingCall
from sandroom.sdk.transport.link import Link, OnOutput

R = TypeVar("R")


async def _awaited(result: Any) -> Any:
    return await result if inspect.isawaitable(result) else result


class AnsweringLink(Link):
    """Passes each call that arrives with an operation's output to `on_approval`."""

    def __init__(self, link: Link, on_approval: Callable[[PendingCall], object]) -> None:
        if not callable(on_approval):
            raise InvalidRequestError("on_approval takes a function.")
        vars(self).update(vars(link))
        self._link = link
        self._on_approval = on_approval

    async def _answer(self, call: PendingCall) -> None:
        target = {"room": call.room, "call": call.id}
        verdict = await _awaited(self._on_approval(call))
        op: Operation[None]
        if verdict is None:
            return
        if verdict is True:
            op = ops.ApproveCall(**target)
        elif verdict is False or isinstance(verdict, str):
            op = ops.DenyCall(**target, reason=verdict or "")
        else:
            raise InvalidRequestError(
                f"on_approval returned a {type(verdict).__name__}.",
                "Return True, False, a reason to deny, or None to leave the call to others.",
            )
        with suppress(NotFoundError, ConflictError):  # its code has ended, or another was quicker
            await self._link.call(op)

    async def call(self, op: Operation[R], on_output: OnOutput | None = None) -> R:
        async def receive(stream: str, data: bytes) -> None:
            if stream == "approval":
                await self._answer(msgspec.json.decode(data, type=PendingCall))
            elif on_output:
                await _awaited(on_output(stream, data))

        return await self._link.call(msgspec.structs.replace(op, stream_approvals=True), receive)
