"""Snapshots, across rooms and restarts."""

import itertools
from typing import TYPE_CHECKING

from sandroom.api.limits import Seconds
from sandroom.api.operations import snapshots as ops
from sandroom.api.results import Snapshot
from sandroom.linux.staging import atomic_write
from sandroom.sdk.host_paths import StrPath, host_errors, host_path
from sandroom.sdk.transport.link import finish
from sandroom.sdk.transport.routing import call_now, link_for
from sandroom.sdk.transport.transfer import CHUNK

if TYPE_CHECKING:
    from sandroom.sdk.transport.client import Client


def _id(snapshot: Snapshot | str) -> str:
    return snapshot.id if isinstance(snapshot, Snapshot) else snapshot


def snapshots(*, client: "Client | None" = None) -> list[Snapshot]:
    """Returns the stored snapshots, oldest first.

    Args:
        client: The server to use, from `connect`. The default is the server in `SANDROOM_URL`, or
            else this process.
    """
    return call_now(client, ops.ListSnapshots())


def remove_snapshot(snapshot: Snapshot | str, *, client: "Client | None" = None) -> None:
    """Removes a snapshot. Rooms that started from it keep running.

    Args:
        snapshot: A `Snapshot`, or its id.
        client: The server to use, from `connect`. The default is the server in `SANDROOM_URL`, or
            else this process.
    """
    call_now(client, ops.RemoveSnapshot(snapshot=_id(snapshot)))


def export_snapshot(
    snapshot: Snapshot | str, path: StrPath, *, client: "Client | None" = None
) -> None:
    """Writes a snapshot to one file, with its image unless that is the host's system.

    Args:
        snapshot: A `Snapshot`, or its id.
        path: The file to write on the host.
        client: The server to use, from `connect`. The default is the server in `SANDROOM_URL`, or
            else this process.
    """
    with host_errors(), atomic_write(host_path(path), 0o644) as file:
        for offset in itertools.count(0, CHUNK):
            op = ops.ReadSnapshot(snapshot=_id(snapshot), offset=offset, length=CHUNK)
            if file.write(call_now(client, op)) < CHUNK:
                break


def import_snapshot(
    path: StrPath, *, expires_in: Seconds = None, client: "Client | None" = None
) -> Snapshot:
    """Stores an exported snapshot under a new id, and returns its `Snapshot`.

    Args:
        path: The file that `export_snapshot` wrote.
        expires_in: When to remove the snapshot, in seconds or as text such as `"7d"` or
            `"unlimited"`. The default is `SANDROOM_SNAPSHOT_DAYS`, which is 30 days unless you set
            it.
        client: The server to use, from `connect`. The default is the server in `SANDROOM_URL`, or
            else this process.

    Raises:
        SnapshotError: The file is damaged or too large.
    """
    from sandroom.sdk.transport.uploads import Blob, uploaded

    link, blob = link_for(client, blocks=True), Blob.of_file(host_path(path))

    async def upload_and_import() -> Snapshot:
        async with uploaded(link, [blob]):
            return await link.call(ops.ImportSnapshot(upload=blob.digest, expires_in=expires_in))

    return finish(upload_and_import())
