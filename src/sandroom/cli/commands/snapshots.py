"""The `snapshot` commands, which make, list, export, import and remove snapshots."""

from typing import Any

import click

from sandroom.api.settings import printable
from sandroom.api.units import format_size
from sandroom.cli.console import TIMED_OUT, tell
from sandroom.cli.running.attach import report_denials
from sandroom.cli.running.options import (
    PASS_THROUGH,
    existing_room_flag,
    policy_from,
    room_flags,
    room_for,
)
from sandroom.cli.tables import json_flag, print_json, print_table, when
from sandroom.sdk import snapshots

_expiry_flag = click.option(
    "--expires-in",
    metavar="TIME",
    help='Remove the snapshot after this time, such as 7d, or never with "unlimited". '
    "The default is SANDROOM_SNAPSHOT_DAYS, which is 30 days unless you set it.",
)


@click.group()
def snapshot() -> None:
    """Create, list, move and remove snapshots.

    A snapshot is a room's saved state. Start a room from one with --snapshot ID.
    """


@snapshot.command(context_settings=PASS_THROUGH)
@existing_room_flag
@room_flags
@_expiry_flag
@click.option(
    "-f",
    "--file",
    metavar="PATH",
    multiple=True,
    help="Copy this file or folder into the room's /workspace first.",
)
@click.option("--user", metavar="NAME", help="Run as this user of the room, such as root.")
@click.argument("command", nargs=-1, type=click.UNPROCESSED)
def create(command: tuple[str, ...], expires_in: str | None, **flags: Any) -> int:
    """Save a room as a snapshot, and print its id.

    The room is a new one, or the one that --room names. If you give a COMMAND, it runs first, and
    nothing is saved unless it succeeds.
    """

    def show(text: str) -> None:
        click.echo(printable(text), err=True, nl=False)

    policy = policy_from(flags)
    with room_for(policy, flags) as room:
        for path in flags["file"]:
            room.upload(path)
        if command:
            result = room.exec(command, user=flags["user"], on_stdout=show, on_stderr=show)
            report_denials(result.denials)
            if not result.ok:
                tell("the command failed, so nothing was saved")
                return TIMED_OUT if result.stopped_by == "timeout" else result.exit_code
        click.echo(room.snapshot(expires_in=expires_in).id)
    return 0


@snapshot.command("ls")
@json_flag
def list_all(as_json: bool) -> None:
    """List snapshots, oldest first."""
    found = snapshots.snapshots()
    if as_json:
        return print_json(found)
    rows = [(s.id, s.wall, format_size(s.size), when(s.created), when(s.expires)) for s in found]
    print_table(("id", "wall", "size", "created", "expires"), rows)


@snapshot.command("rm")
@click.argument("ids", metavar="ID...", nargs=-1, required=True)
def remove(ids: tuple[str, ...]) -> None:
    """Remove snapshots by id.

    Rooms that started from them keep running.
    """
    for snapshot_id in ids:
        snapshots.remove_snapshot(snapshot_id)


@snapshot.command()
@click.argument("snapshot_id", metavar="ID")
@click.argument("file")
def export(snapshot_id: str, file: str) -> None:
    """Write a snapshot to a file.

    `sandroom snapshot import` reads FILE, here or on another machine.
    """
    snapshots.export_snapshot(snapshot_id, file)


@snapshot.command("import")
@_expiry_flag
@click.argument("file")
def import_snapshot(file: str, expires_in: str | None) -> None:
    """Store an exported snapshot, and print its new id."""
    click.echo(snapshots.import_snapshot(file, expires_in=expires_in).id)
