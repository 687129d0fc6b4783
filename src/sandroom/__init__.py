"""Run code that nobody vouches for in a disposable room."""

from sandroom.model.errors import (
    ConflictError,
    DiskFullError,
    FileError,
    FunctionError,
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
from sandroom.sdk.watch import AsyncWatch, Watch

__all__ = [
    "Action",
    "AsyncChanges",
    "AsyncIsolate",
    "AsyncProcess",
    "AsyncRoom",
    "AsyncWatch",
    "Cell",
    "CellError",
    "Changes",
    "ConflictError",
    "DiskFullError",
    "Enforced",
    "Event",
    "FileChange",
    "FileError",
    "FileEvent",
    "FileInfo",
    "Function",
    "FunctionError",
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
    "SandroomError",
    "SandroomWarning",
    "Secret",
    "SnapshotError",
    "SpawnError",
    "StoreError",
    "TooManyRoomsError",
    "UnsupportedError",
    "WaitTimeoutError",
    "WallUnavailableError",
    "Watch",
    "actions",
    "events",
    "reconcile",
    "shutdown",
]
