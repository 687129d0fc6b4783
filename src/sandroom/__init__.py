"""Run code that nobody vouches for in a disposable room."""

import importlib
from typing import TYPE_CHECKING

from sandroom.model.errors import (
    BusyError,
    ConflictError,
    ConnectionLostError,
    DiskFullError,
    FileError,
    ForbiddenError,
    FunctionError,
    ImageError,
    InvalidRequestError,
    LimitUnenforceableError,
    NotFoundError,
    PackageError,
    RateLimitedError,
    RoomClosedError,
    RoomLostError,
    SandroomError,
    SandroomWarning,
    SnapshotError,
    SpawnError,
    StoreError,
    TooLargeError,
    TooManyRoomsError,
    UnauthorizedError,
    UnavailableError,
    UnsupportedError,
    WaitTimeoutError,
    WallUnavailableError,
)
from sandroom.model.images import ImageInfo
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
    RoomInfo,
    Snapshot,
    Usage,
    Versions,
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
    from sandroom.model.agents import AgentEvent, AgentResult, AgentUsage, RepositoryError
    from sandroom.model.databases import DatabaseError, Interval, Rows
    from sandroom.sdk.agent import Agent
    from sandroom.sdk.async_agent import AsyncAgent
    from sandroom.sdk.async_connection import AsyncConnection, AsyncTransaction
    from sandroom.sdk.async_database import AsyncDatabase
    from sandroom.sdk.client import Client, connect
    from sandroom.sdk.database import Connection, Database, Transaction
    from sandroom.sdk.image import Image

# Imported on first use, so that a program that only wants a room starts sooner.
_LATER = {
    "Agent": "sdk.agent",
    "AgentEvent": "model.agents",
    "AgentResult": "model.agents",
    "AgentUsage": "model.agents",
    "AsyncAgent": "sdk.async_agent",
    "RepositoryError": "model.agents",
    "AsyncDatabase": "sdk.async_database",
    "Client": "sdk.client",
    "connect": "sdk.client",
    "Database": "sdk.database",
    "DatabaseError": "model.databases",
    "Image": "sdk.image",
    "Interval": "model.databases",
    "Connection": "sdk.database",
    "Transaction": "sdk.database",
    "AsyncConnection": "sdk.async_connection",
    "AsyncTransaction": "sdk.async_connection",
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
    "Agent",
    "AgentEvent",
    "AgentResult",
    "AgentUsage",
    "AsyncAgent",
    "AsyncChanges",
    "AsyncConnection",
    "AsyncDatabase",
    "AsyncIsolate",
    "AsyncProcess",
    "AsyncRoom",
    "AsyncTransaction",
    "AsyncWatch",
    "BusyError",
    "Cell",
    "CellError",
    "Changes",
    "Client",
    "ConflictError",
    "Connection",
    "ConnectionLostError",
    "Database",
    "DatabaseError",
    "DiskFullError",
    "Enforced",
    "Event",
    "FileChange",
    "FileError",
    "FileEvent",
    "FileInfo",
    "ForbiddenError",
    "Function",
    "FunctionError",
    "Image",
    "ImageError",
    "ImageInfo",
    "Interval",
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
    "RateLimitedError",
    "RepositoryError",
    "Result",
    "Room",
    "RoomClosedError",
    "RoomInfo",
    "RoomLostError",
    "Rows",
    "SandroomError",
    "SandroomWarning",
    "Secret",
    "Snapshot",
    "SnapshotError",
    "SpawnError",
    "StoreError",
    "TooLargeError",
    "TooManyRoomsError",
    "Transaction",
    "UnauthorizedError",
    "UnavailableError",
    "UnsupportedError",
    "Usage",
    "Versions",
    "WaitTimeoutError",
    "WallUnavailableError",
    "Watch",
    "actions",
    "connect",
    "events",
    "export_snapshot",
    "import_snapshot",
    "reconcile",
    "remove_snapshot",
    "shutdown",
    "snapshots",
]
