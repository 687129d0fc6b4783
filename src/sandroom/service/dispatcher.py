"""Validates, authorises and audits an operation, then hands it to its handler."""

from functools import partial
from typing import Any, TypeVar

import msgspec

from sandroom.api.capture import Emit
from sandroom.api.errors import (
    InvalidRequestError,
    SandroomError,
    host_file_error,
)
from sandroom.api.operations import rooms as ops
from sandroom.api.results import Result
from sandroom.rooms.engine import Engine
from sandroom.rooms.linux_room import LinuxRoom
from sandroom.rooms.room import LiveRoom
from sandroom.service.authority import authorised, check_on_room
from sandroom.service.registry import Caller, Handler, handler_of
from sandroom.service.run_once import run_once

R = TypeVar("R")
# Never stdin, file contents or variables: they often hold what should not be kept.
_AUDITED = {"command", "code", "language", "cwd", "user", "process", "signal"}
_AUDITED |= {"path", "destination", "target", "port", "lifetime", "transfer"}


def _request_detail(op: ops.Operation[Any]) -> dict[str, Any]:
    detail = {name: getattr(op, name) for name in op.__struct_fields__ if name in _AUDITED}
    if isinstance(op, ops.WriteFile):
        detail["bytes"] = len(op.data)
    elif isinstance(op, ops.SetNetwork):
        detail |= msgspec.structs.asdict(op.network)
    return detail


async def _open_database_doors(engine: Engine, room: LiveRoom) -> None:
    if room.spec.databases:
        from sandroom.workloads.databases.door import open_databases

        await open_databases(engine, room)


class Dispatcher:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        engine.door_openers.append(partial(_open_database_doors, engine))
        self.overrides: dict[type[ops.Operation[Any]], Handler] = {}

    async def dispatch(self, caller: Caller, op: ops.Operation[R], emit: Emit | None = None) -> R:
        op = authorised(caller, op.validated())
        if caller.policy:
            self.engine.policy[caller.tenant] = caller.policy
        if isinstance(op, ops.RunOnce):
            return await run_once(partial(self.dispatch, caller._replace(scopes=None)), op, emit)  # type: ignore[return-value]
        handler = self.overrides.get(type(op)) or handler_of(type(op))
        result: R
        try:
            if handler.in_room:
                assert isinstance(op, ops.OnRoom)
                room = await self.engine.open_room(caller.tenant, op.room)
                check_on_room(caller, op, room.spec)
                result = await self._in_room(room, handler, op, emit)
            else:
                result = await handler.function(self.engine, caller, op, *[emit] * handler.streams)
        except SandroomError:
            raise
        except UnicodeEncodeError as error:
            raise InvalidRequestError(f"Some text is not valid Unicode: {error.reason}.") from None
        except OSError as error:
            if error.filename:
                raise host_file_error(error) from error
            raise SandroomError(f"The host failed: {error}.") from error
        return result

    async def _in_room(
        self, room: LiveRoom, handler: Handler, op: ops.Operation[Any], emit: Emit | None
    ) -> Any:
        function = handler.function
        if not (handler.any_wall or isinstance(room, LinuxRoom)):
            from sandroom.service.handlers.isolates import handler_for

            function = handler_for(op)
        if event := handler.event:
            room.audit.record(event, **_request_detail(op))
        if handler.wakes:
            room.hold()
        try:
            result = await function(room, op, *[emit] * handler.streams)
        except BaseException as error:
            if event:
                room.audit.record_end(
                    f"{event}.failed", error=getattr(error, "code", "interrupted")
                )
            raise
        finally:
            if handler.wakes:
                room.release()
        if event and isinstance(result, Result):
            room.audit.record_end(
                f"{event}.done",
                exit_code=result.exit_code,
                stopped_by=result.stopped_by,
                gas_used=getattr(result, "gas_used", None),
                seconds=round(result.seconds, 6),
            )
        elif event and isinstance(result, bytes):
            room.audit.record_end(f"{event}.done", bytes=len(result))
        return result
