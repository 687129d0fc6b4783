"""The `allow` command, which adds network rules to a wrap while it runs."""

import shlex
from collections.abc import Sequence
from pathlib import Path

import click

from sandroom.api.errors import InvalidRequestError, NotFoundError
from sandroom.api.operations.logs import ListEvents
from sandroom.api.operations.rooms import GetRoom, ListRooms, SetNetwork
from sandroom.api.results import RoomInfo
from sandroom.api.specs import Network
from sandroom.cli.console import tell
from sandroom.cli.wrap import COMMAND_LABEL, PROJECT_LABEL
from sandroom.sdk.transport.holders import list_everywhere, locate
from sandroom.sdk.transport.link import Link, finish
from sandroom.sdk.transport.routing import link_for

_MAX_DENIALS_SHOWN = 20


def _describe(room: RoomInfo) -> str:
    if PROJECT_LABEL not in room.labels:
        return room.id
    return f"{room.id} ({room.labels.get(COMMAND_LABEL)} in {room.labels[PROJECT_LABEL]})"


def _wraps(*, strict: bool = False) -> list[RoomInfo]:
    rooms = finish(list_everywhere(link_for(None, blocks=True), ListRooms(), strict=strict))
    return [room for room in rooms if PROJECT_LABEL in room.labels]


def _find_wrap() -> RoomInfo:
    """Finds the wrap of the project that we are in, or outside any, the only one that is running.

    It never guesses where the wrap that is meant may have ended, or may be suspended.
    """
    from sandroom.cli.wrap.project_state import ProjectState

    is_here = Path.cwd().is_relative_to
    if not (wraps := [wrap for wrap in _wraps() if is_here(wrap.labels[PROJECT_LABEL])]):
        wraps = _wraps(strict=True)
        roots = (state.root for state in ProjectState.all())
        if wraps and (root := next(filter(is_here, roots), None)):
            raise NotFoundError(
                f"No wrap is running in {root}.",
                f"Name another with --room: {', '.join(map(_describe, wraps))}.",
            )
    match wraps:
        case [wrap]:
            return wrap
        case []:
            raise NotFoundError("No wrap is running.", "Start one with `sandroom wrap COMMAND`.")
        case several:
            raise InvalidRequestError(
                f"Several wraps are running: {', '.join(map(_describe, several))}.",
                "Name one with --room.",
            )


def _show_denials(link: Link, room_id: str, allowed: Sequence[str]) -> None:
    denials = finish(link.call(ListEvents(room=room_id, type="network.denied", limit=1000)))
    rules = dict.fromkeys(event.detail.get("rule") for event in reversed(denials))
    missing = [rule for rule in rules if rule and rule not in allowed]
    for rule in missing[:_MAX_DENIALS_SHOWN]:
        tell(f"denied; to open it: sandroom allow {shlex.quote(rule)}")


@click.command()
@click.option(
    "--room",
    "room_id",
    metavar="ID",
    help="Change this room. The default is that of the wrap in this project.",
)
@click.argument("rules", metavar="[RULE]...", nargs=-1)
def allow(rules: Sequence[str], room_id: str | None) -> None:
    """Let a running wrap connect to more hosts.

    Run it in a second terminal. Each RULE is as for --allow, such as example.com. With no RULE, it
    shows what the wrap may reach, and what it has been denied.
    """
    network = Network(allow=rules)
    lookup = GetRoom(room=room_id or _find_wrap().id)
    link, room = finish(locate(link_for(None, blocks=True), lookup))
    if rules:
        finish(link.call(SetNetwork(room=room.id, network=network, extend=True)))
        room = finish(link.call(lookup))
    allowed = room.doors.get("allow", ())
    tell(f"{_describe(room)} may reach: {', '.join(allowed) or 'no host'}")
    if not rules:
        _show_denials(link, room.id, allowed)
