"""The `logs` and `ledger` commands, which show what rooms did."""

import json
from collections.abc import Sequence
from datetime import datetime

import click

from sandroom.api.settings import printable
from sandroom.cli.console import tell
from sandroom.cli.tables import json_flag, print_json
from sandroom.sdk import audit


def _print_row(time: float, *cells: str) -> None:
    when = datetime.fromtimestamp(time).strftime("%Y-%m-%d %H:%M:%S")
    click.echo("  ".join(printable(cell).replace("\n", "\\n") for cell in (when, *cells)))


@click.command()
@click.argument("room", required=False)
@click.option("--type", "kind", metavar="TYPE", help="Such as exec, network or network.denied.")
@click.option("-n", "--limit", type=int, default=1000, show_default=True, help="Only the newest.")
@json_flag
def logs(room: str | None, kind: str | None, limit: int, as_json: bool) -> None:
    """Show the audit log, of every room or of one."""
    events = audit.events(room=room, type=kind, limit=limit)
    if as_json:
        return print_json(events)
    if not events:
        tell("no events match")
    for event in events:
        detail = (
            f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in event.detail.items()
        )
        _print_row(event.time, event.room, f"{event.type:20}", " ".join(detail))


@click.command()
@click.argument("room", required=False)
@click.option("--unknown", is_flag=True, help="Only unknown outcomes that nobody has reconciled.")
@click.option(
    "--reconcile", metavar="ID", multiple=True, help="Mark an unknown outcome as looked into."
)
@click.option("--note", default="", help="What you found, kept with --reconcile.")
@json_flag
def ledger(
    room: str | None, unknown: bool, reconcile: Sequence[str], note: str, as_json: bool
) -> None:
    """Show outbound requests and host-function calls, and how each ended."""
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
