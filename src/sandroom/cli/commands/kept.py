"""The `start`, `restore` and `sleep` commands, for rooms that outlive one command."""

import os
import time
from typing import Any

import click

from sandroom.api.errors import InvalidRequestError
from sandroom.cli.console import tell
from sandroom.cli.running.options import open_room, policy_from, room_flags
from sandroom.cli.tables import when
from sandroom.sdk.handles.room import Room


@click.command()
@room_flags
@click.option("-f", "--file", metavar="PATH", multiple=True, help="Copy this into /workspace.")
def start(**flags: Any) -> None:
    """Start a kept room, and print its id. Use it with --room ID, and end it with `rm`."""
    policy = policy_from(flags | {"keep": True})
    mounts = policy.options.get("mounts") or ()
    has_writable_folder = any(m.writable and os.path.isdir(m.source) for m in mounts)
    if has_writable_folder or policy.protect or policy.hide:
        raise InvalidRequestError(
            "A writable folder is guarded only while a command runs, so a kept room has none.",
            "Mount it read-only, or use --file, and --out with `exec --room`.",
        )
    room = open_room(policy)
    try:
        for path in flags["file"]:
            room.upload(path)
    except BaseException:
        room.close()
        raise
    if lifetime := room.enforced.lifetime:
        tell(f"the room and its files end at {when(time.time() + lifetime)}; see --lifetime")
    click.echo(room.id)


@click.command()
@click.argument("room")
@click.argument("snapshot")
@click.option("--files-only", is_flag=True, help="Leave the snapshot's memory out.")
@click.option("--drop-changes", is_flag=True, help="Drop unapplied copy-on-write changes.")
def restore(room: str, snapshot: str, files_only: bool, drop_changes: bool) -> None:
    """Roll a kept room, or a server's, back to a snapshot."""
    Room.connect(room).restore(snapshot, files_only=files_only, drop_changes=drop_changes)


@click.command()
@click.argument("room")
@click.option("--to-disk", is_flag=True, help="Give its memory back. A container's processes end.")
def sleep(room: str, to_disk: bool) -> None:
    """Pause a server's room until its next use."""
    Room.connect(room).sleep(to_disk=to_disk)
