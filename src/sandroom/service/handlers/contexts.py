"""Handlers for a room's contexts: its further interpreters, and their shells."""

from sandroom.api import results
from sandroom.api.capture import Emit
from sandroom.api.operations import contexts
from sandroom.rooms.open_room import OpenLinuxRoom
from sandroom.service.handler import handles


@handles(contexts.ExecInShell, in_room=True, streams=True)
async def exec_in_shell(
    opened: OpenLinuxRoom, op: contexts.ExecInShell, emit: Emit | None
) -> results.Cell:
    return await opened.contexts.get(op.context).shell.run(op, emit)


@handles(contexts.OpenContext, in_room=True)
async def open_context(opened: OpenLinuxRoom, op: contexts.OpenContext) -> contexts.ContextInfo:
    return await opened.contexts.open(op)


@handles(contexts.ListContexts, in_room=True)
async def list_contexts(
    opened: OpenLinuxRoom, op: contexts.ListContexts
) -> list[contexts.ContextInfo]:
    return opened.contexts.describe()


@handles(contexts.RestartContext, in_room=True)
async def restart_context(opened: OpenLinuxRoom, op: contexts.RestartContext) -> None:
    await opened.contexts.restart(op.name)


@handles(contexts.CloseContext, in_room=True)
async def close_context(opened: OpenLinuxRoom, op: contexts.CloseContext) -> None:
    await opened.contexts.close(op.name)
