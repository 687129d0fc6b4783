"""The `mcp` command, which serves a room's tools to a model on stdio."""

import asyncio
import os
import signal
from typing import Any

import click

from sandroom.api.errors import InvalidRequestError
from sandroom.api.specs import RoomSpec
from sandroom.cli import signals
from sandroom.cli.running.options import guarding, policy_from, room_flags
from sandroom.sdk.handles.async_room import AsyncRoom
from sandroom.sdk.policy import Policy
from sandroom.sdk.transport.routing import DEFAULT_LINK, shutdown


def spec_of(policy: Policy) -> RoomSpec:
    if policy.expose:
        raise InvalidRequestError("An MCP room exposes no ports.", "Leave expose out.")
    return AsyncRoom(**policy.options)._draft.spec(None)


async def _serve(spec: RoomSpec) -> None:
    from mcp.server.stdio import stdio_server

    from sandroom.server.mcp.tools import mcp_server
    from sandroom.server.mcp.workbench import Workbench

    workbench = Workbench(spec, DEFAULT_LINK.call)
    server = mcp_server(spec, lambda _: workbench)

    async def stop() -> None:
        await workbench.clear()
        shutdown()
        os._exit(0)  # the thread that reads stdin cannot be stopped

    for number in (signal.SIGINT, signal.SIGTERM):
        signals.call_on(number, lambda _: asyncio.create_task(stop()))
    try:
        async with stdio_server() as (reader, writer):
            await server.run(reader, writer, server.create_initialization_options())
    finally:
        await workbench.clear()


@click.command()
@room_flags
def mcp(**flags: Any) -> None:
    """Give an MCP client a room, over stdio.

    The options set the room's limits and doors. The model cannot change them.
    """
    policy = policy_from(flags)
    with guarding(policy):
        asyncio.run(_serve(spec_of(policy)))
