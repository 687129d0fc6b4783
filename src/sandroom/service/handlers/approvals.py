"""Handlers that list and answer the calls that wait for approval."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, cast

from sandroom.api.approvals import Answer, read_answers
from sandroom.api.capture import Emit
from sandroom.api.errors import SandroomError, UnsupportedError
from sandroom.api.operations import approvals as ops
from sandroom.api.results import Cell, PendingCall
from sandroom.rooms.managed_room import ManagedRoom
from sandroom.rooms.registry import Registry
from sandroom.rooms.run_store import RunStore
from sandroom.service.authority import need_scope
from sandroom.service.handler import Caller, handles
from sandroom.store.spent_calls import SpentInStore

if TYPE_CHECKING:
    from sandroom.rooms.isolate_room import IsolateRoom

_POLL_INTERVAL = 0.1


async def _bring_up_to_date(room: ManagedRoom) -> None:
    """An isolate's calls are part of its state, which a restore or a restart brings back."""
    if room.record.wall.runs_programs:
        return
    may_have_calls = any(granted.approval for granted in room.spec.functions.values())
    if room.opened or (may_have_calls and not room.has_approvals):
        cast("IsolateRoom", (await room.started()).room).note_pending()


class ApprovalHandlers:
    def __init__(self, registry: Registry, store: RunStore) -> None:
        self._registry = registry
        self._store = store

    @handles(ops.ListApprovals)
    async def list_pending(self, caller: Caller, op: ops.ListApprovals) -> list[PendingCall]:
        if op.room is not None:
            room = await self._registry.use(caller.owner, op.room)
            await _bring_up_to_date(room)
            return room.approvals.pending()
        calls = []
        for room in self._registry.rooms(caller.tenant):
            if room.spec.functions:
                with suppress(SandroomError):  # it has closed, or cannot wake just now
                    await _bring_up_to_date(room)
                    calls += room.approvals.pending()
        return sorted(calls, key=lambda call: call.created)

    async def _answer(
        self, caller: Caller, room: ManagedRoom, answers: Mapping[str, Answer], person: str
    ) -> None:
        await _bring_up_to_date(room)
        account = caller.token_id or "local"
        by = f"{account} ({person})" if person else account
        room.approvals.answer(answers, by, for_resume=not room.record.wall.runs_programs)

    @handles(ops.ApproveCall)
    async def approve(self, caller: Caller, op: ops.ApproveCall) -> None:
        room = await self._registry.use(caller.owner, op.room)
        await self._answer(caller, room, read_answers([op.call], []), op.by)

    @handles(ops.DenyCall)
    async def deny(self, caller: Caller, op: ops.DenyCall) -> None:
        room = await self._registry.use(caller.owner, op.room)
        await self._answer(caller, room, read_answers([], {op.call: op.reason}), op.by)

    @handles(ops.ResumeCell, streams=True)
    async def resume(self, caller: Caller, op: ops.ResumeCell, emit: Emit | None) -> Cell:
        if answers := read_answers(op.approve, op.deny):
            need_scope(caller, ops.ApproveCall.scope)
        room = await self._registry.use(caller.owner, op.room)
        if room.record.wall.runs_programs:
            raise UnsupportedError(
                "Only an isolate's cell stops for approval. In this room the call waits.",
                "Use approve(), deny() or on_approval=.",
            )
        await self._answer(caller, room, answers, op.by)
        while op.wait and room.approvals.pending() and not room.why_closed:
            await asyncio.sleep(_POLL_INTERVAL)
            await _bring_up_to_date(room)
        async with room.call() as opened:
            spent = SpentInStore(self._store.sql, caller.tenant)
            room.audit.record("run.resume")
            try:
                cell = await cast("IsolateRoom", opened.room).resume(op.timeout, emit, spent)
            except BaseException as error:
                code = getattr(error, "code", "interrupted")
                room.audit.record_end("run.resume.failed", error=code)
                raise
        room.audit.record_result("run.resume", cell)
        return cell
