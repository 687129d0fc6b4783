"""Run code that nobody vouches for in a disposable room."""

import importlib
from typing import TYPE_CHECKING

from sandroom.model.errors import (
    ConflictError,
    DiskFullError,
    FileError,
    FunctionError,
    ImageError,
    InvalidRequestError,
    LimitUnenforceableError,
    NotFoundError,
    PackageError,
    RoomClosedError,
    RoomLostError,
    SandroomError,
    SandroomWarning,
    SnapshotError,
    SpawnError,
    StoreError,
    TooManyRoomsError,
    UnsupportedError,
    WaitTimeoutError,
    WallUnavailableError,
)
from sandroom.model.limits import Limits
from sandroom.model.results import (
    Action,
    Cell,
    CellError,
    Enforced,
    Event,
    FileChange,
    FileEvent,
    FileInfo,
    ProcessInfo,
    Result,
    Snapshot,
    Usage,
)
from sandroom.model.specs import Function, Mount, Network, Secret
from sandroom.sdk.async_isolate import AsyncIsolate
from sandroom.sdk.async_room import AsyncRoom
from sandroom.sdk.changes import AsyncChanges, Changes
from sandroom.sdk.embedded import shutdown
from sandroom.sdk.isolate import Isolate
from sandroom.sdk.policy import Policy
from sandroom.sdk.process import AsyncProcess, Process
from sandroom.sdk.records import actions, events, reconcile
from sandroom.sdk.room import Room
from sandroom.sdk.snapshots import export_snapshot, import_snapshot, remove_snapshot, snapshots
from sandroom.sdk.watch import AsyncWatch, Watch

if TYPE_CHECKING:
    from sandroom.model.databases import DatabaseError, Rows
    from sandroom.sdk.async_database import AsyncDatabase
    from sandroom.sdk.database import Database
    from sandroom.sdk.image import Image

# Imported on first use, so that a program that only wants a room starts sooner.
_LATER = {
    "AsyncDatabase": "sdk.async_database",
    "Database": "sdk.database",
    "DatabaseError": "model.databases",
    "Image": "sdk.image",
    "Rows": "model.databases",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _LATER:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_LATER[name]}"), name)

    def __dir__() -> list[str]:
        return __all__


__all__ = [
    "Action",
    "AsyncChanges",
    "AsyncDatabase",
    "AsyncIsolate",
    "AsyncProcess",
    "AsyncRoom",
    "AsyncWatch",
    "Cell",
    "CellError",
    "Changes",
    "ConflictError",
    "Database",
    "DatabaseError",
    "DiskFullError",
    "Enforced",
    "Event",
    "FileChange",
    "FileError",
    "FileEvent",
    "FileInfo",
    "Function",
    "FunctionError",
    "Image",
    "ImageError",
    "InvalidRequestError",
    "Isolate",
    "LimitUnenforceableError",
    "Limits",
    "Mount",
    "Network",
    "NotFoundError",
    "PackageError",
    "Policy",
    "Process",
    "ProcessInfo",
    "Result",
    "Room",
    "RoomClosedError",
    "RoomLostError",
    "Rows",
    "SandroomError",
    "SandroomWarning",
    "Secret",
    "Snapshot",
    "SnapshotError",
    "SpawnError",
    "StoreError",
    "TooManyRoomsError",
    "UnsupportedError",
    "Usage",
    "WaitTimeoutError",
    "WallUnavailableError",
    "Watch",
    "actions",
    "events",
    "export_snapshot",
    "import_snapshot",
    "reconcile",
    "remove_snapshot",
    "shutdown",
    "snapshots",
]
