"""Handlers for a room's host functions."""

from functools import partial

from sandroom.api.declarations import describe
from sandroom.api.operations.functions import DescribeFunctions
from sandroom.api.threads import in_own_thread
from sandroom.rooms.managed_room import ManagedRoom
from sandroom.service.handler import handles


@handles(DescribeFunctions, on_room=True)
async def describe_functions(room: ManagedRoom, op: DescribeFunctions) -> str:
    language = op.language or room.record.wall.language
    return await in_own_thread(partial(describe, room.spec.functions, language))
