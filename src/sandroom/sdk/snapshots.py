"""Snapshots, across rooms and restarts."""

import os

from sandroom.model import operations as ops
from sandroom.model.results import Snapshot
from sandroom.sdk.async_room import Seconds, StrPath, host_path
from sandroom.sdk.link import BLOCKING, finish


def _id(snapshot: Snapshot | str) -> str:
    return snapshot.id if isinstance(snapshot, Snapshot) else snapshot


def snapshots() -> list[Snapshot]:
    """Oldest first."""
    return finish(BLOCKING.call(ops.ListSnapshots()))


def remove_snapshot(snapshot: Snapshot | str) -> None:
    """Rooms that started from it go on."""
    finish(BLOCKING.call(ops.RemoveSnapshot(snapshot=_id(snapshot))))


def export_snapshot(snapshot: Snapshot | str, path: StrPath) -> None:
    """Writes one file, with the image that the room had, unless that is the host's system."""
    file = os.path.abspath(host_path(path))
    finish(BLOCKING.call(ops.ExportSnapshot(snapshot=_id(snapshot), file=file)))


def import_snapshot(path: StrPath, *, expires_in: Seconds = None) -> Snapshot:
    """It gets a new id and expiry."""
    file = os.path.abspath(host_path(path))
    return finish(BLOCKING.call(ops.ImportSnapshot(file=file, expires_in=expires_in)))
