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
@click.option(
    "-f",
    "--file",
    metavar="PATH",
    multiple=True,
    help="Copy this file or folder into the room's /workspace.",
)
def start(**flags: Any) -> None:
    """Start a room that outlives this command.

    This prints the id of the kept room. Use it with --room ID, and destroy it with `sandroom rm
    ID`. Otherwise it ends with its files after --lifetime, which is one hour by default.
    """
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
@click.option(
    "--files-only",
    is_flag=True,
    help="Restore only the snapshot's files, and not its processes and memory.",
)
@click.option(
    "--drop-changes",
    is_flag=True,
    help="Discard the changes in copy-on-write mounts that have not been applied.",
)
def restore(room: str, snapshot: str, files_only: bool, drop_changes: bool) -> None:
    """Roll a room back to a snapshot.

    ROOM is the id of a kept room or of a server's. SNAPSHOT is the id of the snapshot.
    """
    Room.connect(room).restore(snapshot, files_only=files_only, drop_changes=drop_changes)


@click.command()
@click.argument("room")
@click.option(
    "--to-disk",
    is_flag=True,
    help="Also free the room's memory. A container keeps its files, but its processes end.",
)
def sleep(room: str, to_disk: bool) -> None:
    """Pause a server's room until its next use.

    ROOM is the room's id. A sleeping room's processes are frozen, and use no CPU.
    """
    Room.connect(room).sleep(to_disk=to_disk)
