"""The service filesystem.Filesystem."""

import errno
import posixpath
import stat
from contextlib import suppress
from typing import Any

from msgspec import Struct
from starlette.requests import Request
from starlette.responses import Response

from sandroom.api.errors import FileError, InvalidRequestError, SandroomError, file_error
from sandroom.api.operations import rooms as ops
from sandroom.api.results import FileEvent, FileInfo
from sandroom.server.e2b import connect
from sandroom.server.e2b.messages import body_of, timestamp, user_of
from sandroom.server.e2b.sandbox import AuthorizedSandbox
from sandroom.server.http.replies import json_reply, while_connected

_MAX_ENTRIES = 100_000
_EVENT_WAIT = 0.02  # for the events of a change that has only just been made
_OWNERS = {0: "root", 1000: "user"}
_TYPES = {
    "file": ("FILE_TYPE_FILE", stat.S_IFREG),
    "directory": ("FILE_TYPE_DIRECTORY", stat.S_IFDIR),
    "symlink": ("FILE_TYPE_SYMLINK", stat.S_IFLNK),
    "other": ("FILE_TYPE_UNSPECIFIED", 0),
}
_EVENTS = {"created": "CREATE", "modified": "WRITE", "deleted": "REMOVE"}


class _Body(Struct, rename="camel"):
    path: str = ""
    source: str = ""
    destination: str = ""
    depth: int = 1
    recursive: bool = False
    watcher_id: str = ""


def _as_unicode(name: str) -> str:
    """Protocol buffers take only Unicode, and one odd name must not fail a whole listing."""
    return name.encode(errors="replace").decode()


def _entry(info: FileInfo) -> connect.Message:
    kind, bits = _TYPES[info.type]
    entry = {
        "name": _as_unicode(info.name),
        "path": _as_unicode(info.path),
        "type": kind,
        "size": str(min(info.size, 2**63 - 1)),
        "mode": info.mode & 0o777,
        "permissions": stat.filemode(bits | info.mode),
        "owner": _OWNERS.get(info.uid, str(info.uid)),
        "group": _OWNERS.get(info.gid, str(info.gid)),
        "modifiedTime": timestamp(info.modified),
    }
    if info.target:
        entry |= {"symlinkTarget": _as_unicode(info.target), "isSymlink": True}
    return entry


def _event(event: FileEvent) -> connect.Message:
    return {"name": _as_unicode(event.name), "type": f"EVENT_TYPE_{_EVENTS[event.type]}"}


def path_fields(sandbox: AuthorizedSandbox, request: Request, path: str) -> dict[str, Any]:
    """Gives the room, path and user with which a file operation is made."""
    user = user_of(request)
    return {"room": sandbox.id, "path": sandbox.path(path, user), "user": user}


async def _described(sandbox: AuthorizedSandbox, at: dict[str, Any]) -> Response:
    return json_reply({"entry": _entry(await sandbox.call(ops.Stat(**at)))})


async def describe(sandbox: AuthorizedSandbox, request: Request) -> Response:
    return await _described(
        sandbox, path_fields(sandbox, request, (await body_of(request, _Body)).path)
    )


async def make_folder(sandbox: AuthorizedSandbox, request: Request) -> Response:
    at = path_fields(sandbox, request, (await body_of(request, _Body)).path)
    try:
        there = await sandbox.call(ops.Stat(**at))
    except FileNotFoundError:
        await sandbox.call(ops.MakeFolder(**at))
        return await _described(sandbox, at)
    raise file_error(errno.ENOTDIR if there.type == "file" else errno.EEXIST, at["path"])


async def move(sandbox: AuthorizedSandbox, request: Request) -> Response:
    body = await body_of(request, _Body)
    source, target = (
        path_fields(sandbox, request, path) for path in (body.source, body.destination)
    )
    await sandbox.call(ops.Stat(**source))
    await sandbox.call(ops.MakeFolder(**target | {"path": posixpath.dirname(target["path"])}))
    await sandbox.call(ops.Move(**source, destination=target["path"]))
    return await _described(sandbox, target)


async def remove(sandbox: AuthorizedSandbox, request: Request) -> Response:
    if not (path := (await body_of(request, _Body)).path):
        raise InvalidRequestError("The path is empty.")
    with suppress(FileNotFoundError):
        await sandbox.call(ops.Remove(**path_fields(sandbox, request, path)))
    return json_reply({})


async def _walk(sandbox: AuthorizedSandbox, at: dict[str, Any], depth: int) -> list[FileInfo]:
    """Lists a tree a level at a time, since a recursive listing might be far too long."""
    found = level = await sandbox.call(ops.ListFiles(**at))
    while level and depth > 1:
        depth -= 1
        folders = [info.path for info in level if info.type == "directory"]
        level = []
        for folder in folders:
            with suppress(FileError):  # the folder is unreadable, or has been removed
                level += await sandbox.call(
                    ops.ListFiles(room=sandbox.id, path=folder, user=at["user"])
                )
            if len(found) + len(level) > _MAX_ENTRIES:
                raise file_error(errno.E2BIG, at["path"], "Too many entries", "Take less depth.")
        found = found + level
    return sorted(found, key=lambda info: info.path.split("/"))


async def list_folder(sandbox: AuthorizedSandbox, request: Request) -> Response:
    body = await body_of(request, _Body)
    walk = _walk(sandbox, path_fields(sandbox, request, body.path), body.depth)
    return json_reply({"entries": [_entry(info) for info in await while_connected(request, walk)]})


async def _start_watch(sandbox: AuthorizedSandbox, request: Request, body: _Body) -> str:
    at = path_fields(sandbox, request, body.path)
    return await sandbox.call(ops.StartWatch(**at, recursive=body.recursive))


async def watch(sandbox: AuthorizedSandbox, request: Request) -> Response:
    body = await connect.only_message(request, _Body)

    async def work(send: connect.SendMessage) -> None:
        name = await _start_watch(sandbox, request, body)
        try:
            await send({"start": {}})
            while events := await sandbox.call(ops.ReadWatch(room=sandbox.id, watch=name)):
                await sandbox.check_again()
                for event in events:
                    await send({"filesystem": _event(event)})
        finally:
            with suppress(SandroomError):
                await sandbox.call(ops.StopWatch(room=sandbox.id, watch=name))

    return connect.stream(sandbox, work, {"keepalive": {}}, connect.deadline_of(request))


async def create_watcher(sandbox: AuthorizedSandbox, request: Request) -> Response:
    body = await body_of(request, _Body)
    return json_reply({"watcherId": await _start_watch(sandbox, request, body)})


async def read_watcher(sandbox: AuthorizedSandbox, request: Request) -> Response:
    name = (await body_of(request, _Body)).watcher_id
    events = await sandbox.call(ops.ReadWatch(room=sandbox.id, watch=name, timeout=_EVENT_WAIT))
    return json_reply({"events": [_event(event) for event in events]})


async def remove_watcher(sandbox: AuthorizedSandbox, request: Request) -> Response:
    name = (await body_of(request, _Body)).watcher_id
    await sandbox.call(ops.StopWatch(room=sandbox.id, watch=name))
    return json_reply({})


ROUTES = {
    "POST /filesystem.Filesystem/Stat": describe,
    "POST /filesystem.Filesystem/MakeDir": make_folder,
    "POST /filesystem.Filesystem/Move": move,
    "POST /filesystem.Filesystem/Remove": remove,
    "POST /filesystem.Filesystem/ListDir": list_folder,
    "POST /filesystem.Filesystem/WatchDir": watch,
    "POST /filesystem.Filesystem/CreateWatcher": create_watcher,
    "POST /filesystem.Filesystem/GetWatcherEvents": read_watcher,
    "POST /filesystem.Filesystem/RemoveWatcher": remove_watcher,
}
