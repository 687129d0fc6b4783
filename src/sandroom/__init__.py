"""Run code that nobody vouches for in a disposable room."""

import atexit
import importlib
import sys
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

if TYPE_CHECKING:
    from sandroom.api.agents import AgentEvent, AgentResult, AgentUsage, RepositoryError
    from sandroom.api.calls import call_key
    from sandroom.api.databases import DatabaseError, Interval, Rows
    from sandroom.api.images import ImageInfo
    from sandroom.api.limits import Limits
    from sandroom.api.results import (
        Action,
        Cell,
        CellError,
        CellEvent,
        ClosedRoom,
        Denial,
        Enforced,
        Event,
        FileChange,
        FileEvent,
        FileInfo,
        PendingCall,
        ProcessInfo,
        Result,
        RoomInfo,
        Snapshot,
        Usage,
        Versions,
    )
    from sandroom.api.specs import Function, Mount, Network, Secret
    from sandroom.api.stacks import ServiceError, ServiceInfo, StackInfo
    from sandroom.sdk.approvals import pending_calls
    from sandroom.sdk.audit import actions, closed_rooms, events, reconcile
    from sandroom.sdk.handles.agent import Agent
    from sandroom.sdk.handles.async_agent import AsyncAgent
    from sandroom.sdk.handles.async_compose import AsyncCompose
    from sandroom.sdk.handles.async_connection import AsyncConnection, AsyncTransaction
    from sandroom.sdk.handles.async_database import AsyncDatabase
    from sandroom.sdk.handles.async_isolate import AsyncIsolate
    from sandroom.sdk.handles.async_room import AsyncRoom
    from sandroom.sdk.handles.changes import AsyncChanges, Changes
    from sandroom.sdk.handles.compose import Compose
    from sandroom.sdk.handles.database import Connection, Database, Transaction
    from sandroom.sdk.handles.isolate import Isolate
    from sandroom.sdk.handles.process import AsyncProcess, Process
    from sandroom.sdk.handles.room import Room
    from sandroom.sdk.handles.session import AsyncSession, Session
    from sandroom.sdk.handles.watch import AsyncWatch, Watch
    from sandroom.sdk.image.recipe import Image
    from sandroom.sdk.mcp_tools import McpTools
    from sandroom.sdk.policy import Policy
    from sandroom.sdk.snapshots import export_snapshot, import_snapshot, remove_snapshot, snapshots
    from sandroom.sdk.transport.client import Client, connect
    from sandroom.sdk.transport.routing import shutdown
    from sandroom.sharing.control_socket import share_rooms

# Each module is imported on first use, so that a program pays only for what it needs.
_NAMES = {
    "api.agents": "AgentEvent AgentResult AgentUsage RepositoryError",
    "api.calls": "call_key",
    "api.databases": "DatabaseError Interval Rows",
    "api.images": "ImageInfo",
    "api.limits": "Limits",
    "api.results": "Action Cell CellError CellEvent ClosedRoom Denial Enforced Event FileChange "
    "FileEvent FileInfo PendingCall ProcessInfo Result RoomInfo Snapshot Usage Versions",
    "api.specs": "Function Mount Network Secret",
    "api.stacks": "ServiceError ServiceInfo StackInfo",
    "sdk.approvals": "pending_calls",
    "sdk.audit": "actions closed_rooms events reconcile",
    "sdk.handles.agent": "Agent",
    "sdk.handles.async_agent": "AsyncAgent",
    "sdk.handles.async_compose": "AsyncCompose",
    "sdk.handles.async_connection": "AsyncConnection AsyncTransaction",
    "sdk.handles.async_database": "AsyncDatabase",
    "sdk.handles.async_isolate": "AsyncIsolate",
    "sdk.handles.async_room": "AsyncRoom",
    "sdk.handles.changes": "AsyncChanges Changes",
    "sdk.handles.compose": "Compose",
    "sdk.handles.database": "Connection Database Transaction",
    "sdk.handles.isolate": "Isolate",
    "sdk.handles.process": "AsyncProcess Process",
    "sdk.handles.room": "Room",
    "sdk.handles.session": "AsyncSession Session",
    "sdk.handles.watch": "AsyncWatch Watch",
    "sdk.image.recipe": "Image",
    "sdk.mcp_tools": "McpTools",
    "sdk.policy": "Policy",
    "sdk.snapshots": "export_snapshot import_snapshot remove_snapshot snapshots",
    "sdk.transport.client": "Client connect",
    "sdk.transport.routing": "shutdown",
    "sharing.control_socket": "share_rooms",
}
_LAZY_IMPORTS = {name: module for module, names in _NAMES.items() for name in names.split()}


@atexit.register
def _shut_down_at_exit() -> None:
    """It is registered on import, so it runs after the program's handlers, which may use rooms."""
    if routing := sys.modules.get(f"{__name__}.sdk.transport.routing"):
        routing.shutdown()


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _LAZY_IMPORTS:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = importlib.import_module(f"{__name__}.{_LAZY_IMPORTS[name]}")
        return globals().setdefault(name, getattr(module, name))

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
    "AsyncCompose",
    "AsyncConnection",
    "AsyncDatabase",
    "AsyncIsolate",
    "AsyncProcess",
    "AsyncRoom",
    "AsyncSession",
    "AsyncTransaction",
    "AsyncWatch",
    "BusyError",
    "Cell",
    "CellError",
    "CellEvent",
    "Changes",
    "Client",
    "ClosedRoom",
    "Compose",
    "ConflictError",
    "Connection",
    "ConnectionLostError",
    "Database",
    "DatabaseError",
    "Denial",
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
    "McpTools",
    "Mount",
    "Network",
    "NotFoundError",
    "PackageError",
    "PendingCall",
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
    "ServiceError",
    "ServiceInfo",
    "Session",
    "Snapshot",
    "SnapshotError",
    "SpawnError",
    "StackInfo",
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
    "call_key",
    "closed_rooms",
    "connect",
    "events",
    "export_snapshot",
    "import_snapshot",
    "pending_calls",
    "reconcile",
    "remove_snapshot",
    "share_rooms",
    "shutdown",
    "snapshots",
]
