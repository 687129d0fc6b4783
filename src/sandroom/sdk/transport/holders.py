"""Finds the process that holds a room: this one, or another that has called `share_rooms`."""

from collections.abc import Iterator
from typing import TypeVar

from sandroom.api.diagnostics import logger
from sandroom.api.errors import (
    ConflictError,
    ConnectionLostError,
    NotFoundError,
    RoomLostError,
    SandroomError,
)
from sandroom.api.operations.base import Operation
from sandroom.sdk.transport.embedded import embedded
from sandroom.sdk.transport.link import Link

R = TypeVar("R")
_GONE = (RoomLostError, ConnectionLostError)  # a process may end while it is being asked


def _other_holders(link: Link) -> Iterator[Link]:
    """Yields a link to each other process that shares its rooms. Beside a server there is none."""
    if not link.is_embedded:
        return
    from sandroom.store.control_files import sharing_runs

    own = embedded().wiring.store.run.folder
    if others := [folder for folder in sharing_runs(own.parent) if folder != own]:
        from sandroom.sdk.transport.control import links_to

        yield from (other.sync if link.blocks else other for other in links_to(others))


async def locate(link: Link, op: Operation[R]) -> tuple[Link, R]:
    """Runs the operation in the process that knows its id. Returns that link, and the result."""
    try:
        return link, await link.call(op)
    except NotFoundError as error:
        failure: SandroomError = error
    for other in _other_holders(link):
        try:
            return other, await other.call(op)
        except (NotFoundError, *_GONE):
            pass
        except ConflictError as error:  # it is suspended, and a later one may have the room
            failure = error
    raise failure


async def list_everywhere(link: Link, op: Operation[list[R]], *, strict: bool = False) -> list[R]:
    """Joins this process's list and those of the others. `strict` raises if one is suspended."""
    found = await link.call(op)
    for other in _other_holders(link):
        try:
            found += await other.call(op)
        except _GONE:
            pass
        except ConflictError as error:  # one wrap under Ctrl-Z must not hide all the others
            if strict:
                raise
            logger.warning("%s", error)
    return found
