"""Run code that nobody vouches for in a disposable room."""

import importlib
from typing import TYPE_CHECKING

from sandroom.api.errors import (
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
from sandroom.api.images import ImageInfo
from sandroom.api.limits import Limits
from sandroom.api.results import (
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
from sandroom.api.specs import Function, Mount, Network, Secret
from sandroom.sdk.audit import actions, events, reconcile
from sandroom.sdk.handles.async_isolate import AsyncIsolate
from sandroom.sdk.handles.async_room import AsyncRoom
from sandroom.sdk.handles.changes import AsyncChanges, Changes
from sandroom.sdk.handles.isolate import Isolate
from sandroom.sdk.handles.process import AsyncProcess, Process
from sandroom.sdk.handles.room import Room
from sandroom.sdk.handles.watch import AsyncWatch, Watch
from sandroom.sdk.snapshots import export_snapshot, import_snapshot, remove_snapshot, snapshots
from sandroom.sdk.transport.routing import shutdown

if TYPE_CHECKING:
    from sandroom.api.agents import AgentEvent, AgentResult, AgentUsage, RepositoryError
    from sandroom.api.databases import DatabaseError, Interval, Rows
    from sandroom.sdk.handles.agent import Agent
    from sandroom.sdk.handles.async_agent import AsyncAgent
    from sandroom.sdk.handles.async_connection import AsyncConnection, AsyncTransaction
    from sandroom.sdk.handles.async_database import AsyncDatabase
    from sandroom.sdk.handles.database import Connection, Database, Transaction
    from sandroom.sdk.image.recipe import Image
    from sandroom.sdk.policy import Policy
    from sandroom.sdk.transport.client import Client, connect

# Imported on first use, so that a program that only wants a room starts sooner.
_LAZY_IMPORTS = {
    "Agent": "sdk.handles.agent",
    "AgentEvent": "api.agents",
    "AgentResult": "api.agents",
    "AgentUsage": "api.agents",
    "AsyncAgent": "sdk.handles.async_agent",
    "RepositoryError": "api.agents",
    "AsyncDatabase": "sdk.handles.async_database",
    "Client": "sdk.transport.client",
    "connect": "sdk.transport.client",
    "Database": "sdk.handles.database",
    "DatabaseError": "api.databases",
    "Image": "sdk.image.recipe",
    "Interval": "api.databases",
    "Policy": "sdk.policy",
    "Connection": "sdk.handles.database",
    "Transaction": "sdk.handles.database",
    "AsyncConnection": "sdk.handles.async_connection",
    "AsyncTransaction": "sdk.handles.async_connection",
    "Rows": "api.databases",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _LAZY_IMPORTS:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_LAZY_IMPORTS[name]}"), name)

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
