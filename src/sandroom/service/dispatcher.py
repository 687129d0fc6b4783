"""Validates, authorises and audits an operation, then hands it to its handler."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec

from sandroom.api.capture import Emit
from sandroom.api.errors import (
    InvalidRequestError,
    SandroomError,
    UnsupportedError,
    host_file_error,
)
from sandroom.api.operations import rooms as ops
from sandroom.api.operations.base import OnRoom, Operation
from sandroom.api.results import Result
from sandroom.rooms.managed_room import ManagedRoom
from sandroom.rooms.registry import Registry
from sandroom.service.authority import authorised, check_on_room
from sandroom.service.handler import Caller, Handler, Handlers

if TYPE_CHECKING:
    from sandroom.rooms.snapshots.quota import StorageQuota

R = TypeVar("R")
# Never stdin, file contents or variables: they often hold what should not be kept.
_AUDITED = {"command", "code", "language", "cwd", "user", "process", "signal", "context"}
_AUDITED |= {"path", "destination", "target", "port", "lifetime", "transfer", "snapshot"}


def _request_detail(op: Operation[Any]) -> dict[str, Any]:
    detail = {name: getattr(op, name) for name in op.__struct_fields__ if name in _AUDITED}
    if isinstance(op, ops.WriteFile):
        detail["bytes"] = len(op.data)
    elif isinstance(op, ops.SetNetwork):
        detail |= msgspec.structs.asdict(op.network)
    return detail


def _streaming_approvals(room: ManagedRoom, emit: Any) -> AbstractContextManager[None]:
    if not room.record.wall.runs_programs:
        raise UnsupportedError(
            "An isolate's cell stops for approval, and does not wait.",
            "Leave on_approval out, and answer cell.pending with resume().",
        )
    if not emit:
        raise InvalidRequestError("stream_approvals needs output that is streamed.")
    return room.approvals.sent_to(partial(emit, "approval"))


class Dispatcher:
    """`load` gives the handlers of a module of `api.operations`, when it is first needed."""

    def __init__(
        self,
        registry: Registry,
        load: Callable[[str], Handlers],
        quota: "Callable[[], StorageQuota]",
    ) -> None:
        self._quota = quota
        self._registry = registry
        self._load = load
        self._handlers: Handlers = {}

    def handler_of(self, operation: type[Operation[Any]]) -> Handler:
        if operation not in self._handlers:
            family = operation.__module__.rpartition(".")[2]
            self._handlers = self._load(family) | self._handlers
        return self._handlers[operation]

    def override(self, handlers: Handlers) -> None:
        """Replaces the handlers of some operations, as a server does for exposed ports."""
        self._handlers |= handlers

    async def dispatch(self, caller: Caller, op: Operation[R], emit: Emit | None = None) -> R:
        op = authorised(caller, op.validated())
        result: R
        try:
            if caller.policy and op.may_store_room:
                from sandroom.service.room_quota import run_within_quota

                run = partial(self._handle, caller, op, emit)
                result = await run_within_quota(self._quota, self._registry, caller, op, run)
            else:
                result = await self._handle(caller, op, emit)
        except SandroomError:
            raise
        except UnicodeEncodeError as error:
            raise InvalidRequestError(f"Some text is not valid Unicode: {error.reason}.") from None
        except OSError as error:
            if error.filename:
                raise host_file_error(error) from error
            raise SandroomError(f"The host failed: {error}.") from error
        if caller.policy:  # or else the rooms end with their caller's own process
            self._start_leases(caller, op, result)
        return result

    def _start_leases(self, caller: Caller, op: Operation[R], result: R) -> None:
        """A lease starts only now, because until now the caller had no id to renew it by."""
        for info in op.leased(result):
            if room := self._registry.find(caller.tenant, info.id):
                room.renew_lease()

    async def _handle(self, caller: Caller, op: Operation[Any], emit: Emit | None) -> Any:
        handler = self.handler_of(type(op))
        if handler.in_room or handler.on_room:
            assert isinstance(op, OnRoom)
            room = await self._registry.use(caller.owner, op.room)
            check_on_room(caller, op, room.spec)
            if getattr(op, "stream_approvals", False):
                with _streaming_approvals(room, emit):
                    return await self._on_room(room, handler, op, emit)
            return await self._on_room(room, handler, op, emit)
        if handler.streams:
            return await handler.function(caller, op, emit)
        return await handler.function(caller, op)

    async def _on_room(
        self, room: ManagedRoom, handler: Handler, op: OnRoom[Any], emit: Emit | None
    ) -> Any:
        event = op.audit_event
        if op.needs_programs and not room.record.wall.runs_programs:
            from sandroom.service.handlers import isolates

            handler = isolates.handler_for(op)
        if event:
            room.audit.record(event, **_request_detail(op))
        arguments = (op, emit) if handler.streams else (op,)
        try:
            if handler.on_room:
                if op.wakes_room:
                    room.touch()
                result = await handler.function(room, *arguments)
            else:
                async with room.call(wakes=op.wakes_room, pins=op.pins_instance) as opened:
                    result = await handler.function(opened, *arguments)
        except BaseException as error:
            if event:
                room.audit.record_end(
                    f"{event}.failed", error=getattr(error, "code", "interrupted")
                )
            raise
        finally:
            if op.changes_record:
                await room.save()
        if event and isinstance(result, Result):
            room.audit.record_result(event, result)
        elif event and isinstance(result, bytes):
            room.audit.record_end(f"{event}.done", bytes=len(result))
        return result
