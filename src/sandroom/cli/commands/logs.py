"""The `logs` and `ledger` commands, which show what rooms did."""

import json
from collections.abc import Sequence
from datetime import UTC, datetime

import click

from sandroom.api.operations.logs import END_OF_TIME
from sandroom.api.results import Event
from sandroom.api.settings import printable
from sandroom.cli.console import tell
from sandroom.cli.flags import parse_time
from sandroom.cli.tables import json_flag, print_csv, print_json
from sandroom.sdk import audit


def _print_row(time: float, *cells: str) -> None:
    when = datetime.fromtimestamp(time).strftime("%Y-%m-%d %H:%M:%S")
    click.echo("  ".join(printable(cell).replace("\n", "\\n") for cell in (when, *cells)))


def _detail(event: Event) -> str:
    pairs = event.detail.items()
    return " ".join(f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in pairs)


def _csv_row(event: Event) -> list[str]:
    when = datetime.fromtimestamp(event.time, UTC).isoformat()
    detail = json.dumps(event.detail, ensure_ascii=False)
    return [when, event.room, printable(event.room_name), event.type, printable(detail)]


@click.command()
@click.argument("room", required=False)
@click.option("--name", metavar="NAME", help="Show only the rooms with this name.")
@click.option(
    "--type",
    "kind",
    metavar="TYPE",
    help="Show only this type of event and those under it, such as exec, network or "
    "network.denied.",
)
@click.option("--text", default="", help="Show only events that contain this text, ignoring case.")
@click.option(
    "--since",
    metavar="WHEN",
    help="Show only events from this local date or time on. It can be an age, such as 2h.",
)
@click.option("--until", metavar="WHEN", help="Show only events before this date, time or age.")
@click.option(
    "-n",
    "--limit",
    type=int,
    default=1000,
    show_default=True,
    help="Show only the newest events, up to this many.",
)
@click.option("--csv", "as_csv", is_flag=True, help="Print the events as CSV.")
@json_flag
def logs(
    room: str | None,
    name: str | None,
    kind: str | None,
    text: str,
    since: str | None,
    until: str | None,
    limit: int,
    as_csv: bool,
    as_json: bool,
) -> None:
    """Search the audit log.

    ROOM is a room's id. Without it, the events of every room are shown, oldest first.
    """
    events = audit.events(
        room=room,
        room_name=name,
        type=kind,
        text=text,
        since=parse_time("--since", since) if since else 0,
        until=parse_time("--until", until) if until else END_OF_TIME,
        limit=limit,
    )
    if as_json:
        return print_json(events)
    if as_csv:
        print_csv(("time", "room", "room_name", "type", "detail"), [*map(_csv_row, events)])
    else:
        for event in events:
            named = f"{event.room} ({event.room_name})" if event.room_name else event.room
            _print_row(event.time, named, f"{event.type:20}", _detail(event))
    if not events:
        tell("no events match")
    elif len(events) == limit:
        tell(f"these are the newest {limit}; -n or --until shows older ones")


@click.command()
@click.argument("room", required=False)
@click.option(
    "--unknown",
    is_flag=True,
    help="Show only the actions whose outcome is unknown and not yet reconciled.",
)
@click.option(
    "--reconcile",
    metavar="ID",
    multiple=True,
    help="Record that you have looked into the action with this id.",
)
@click.option("--note", default="", help="Store this note with --reconcile.")
@json_flag
def ledger(
    room: str | None, unknown: bool, reconcile: Sequence[str], note: str, as_json: bool
) -> None:
    """Show what rooms did to the outside world.

    This lists outbound requests and calls to host functions, and how each ended. ROOM is a room's
    id. Without it, every room's actions are shown.
    """
    if reconcile:
        actions = [audit.reconcile(action_id, note) for action_id in reconcile]
    elif unknown:
        actions = audit.actions(room=room, outcome="unknown", reconciled=False)
    else:
        actions = audit.actions(room=room)
    if as_json:
        return print_json(actions)
    for action in actions:
        outcome = action.outcome + (", reconciled" if action.reconciled else "")
        kind = "tunnel (not inspected)" if action.kind == "tunnel" else action.kind
        _print_row(action.time, action.id, f"{outcome:9}", kind, action.target, action.note)
