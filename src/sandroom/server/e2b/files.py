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
from sandroom.server.e2b.messages import body_of, stamp, user_of
from sandroom.server.e2b.sandbox import Visit
from sandroom.server.http.replies import json_reply, while_connected

_MAX_ENTRIES = 100_000
_SETTLING = 0.02  # for the events of a change that has only just been made
_OWNERS = {0: "root", 1000: "user"}
_TYPES = {
    "file": ("FILE_TYPE_FILE", stat.S_IFREG),
    "directory": ("FILE_TYPE_DIRECTORY", stat.S_IFDIR),
    "symlink": ("FILE_TYPE_SYMLINK", stat.S_IFLNK),
    "other": ("FILE_TYPE_UNSPECIFIED", 0),
}
_EVENTS = {"created": "CREATE", "modified": "WRITE", "deleted": "REMOVE"}


class _Asked(Struct, rename="camel"):
    path: str = ""
    source: str = ""
    destination: str = ""
    depth: int = 1
    recursive: bool = False
    watcher_id: str = ""


def _valid(name: str) -> str:
    """Protocol buffers take only Unicode, and one odd name must not fail a whole listing."""
    return name.encode(errors="replace").decode()


def _entry(info: FileInfo) -> connect.Message:
    kind, bits = _TYPES[info.type]
    return {
        "name": _valid(info.name),
        "path": _valid(info.path),
        "type": kind,
        "size": str(min(info.size, 2**63 - 1)),
        "mode": info.mode & 0o777,
        "permissions": stat.filemode(bits | info.mode),
        "owner": _OWNERS.get(info.uid, str(info.uid)),
        "group": _OWNERS.get(info.gid, str(info.gid)),
        "modifiedTime": stamp(info.modified),
    } | ({"symlinkTarget": _valid(info.target), "isSymlink": True} if info.target else {})


def _event(event: FileEvent) -> connect.Message:
    return {"name": _valid(event.name), "type": f"EVENT_TYPE_{_EVENTS[event.type]}"}


def place(visit: Visit, request: Request, path: str) -> dict[str, Any]:
    user = user_of(request)
    return {"room": visit.id, "path": visit.path(path, user), "user": user}


async def _described(visit: Visit, at: dict[str, Any]) -> Response:
    return json_reply({"entry": _entry(await visit.call(ops.Stat(**at)))})


async def describe(visit: Visit, request: Request) -> Response:
    return await _described(visit, place(visit, request, (await body_of(request, _Asked)).path))


async def make_folder(visit: Visit, request: Request) -> Response:
    at = place(visit, request, (await body_of(request, _Asked)).path)
    try:
        there = await visit.call(ops.Stat(**at))
    except FileNotFoundError:
        await visit.call(ops.MakeFolder(**at))
        return await _described(visit, at)
    raise file_error(errno.ENOTDIR if there.type == "file" else errno.EEXIST, at["path"])


async def move(visit: Visit, request: Request) -> Response:
    asked = await body_of(request, _Asked)
    source, target = (place(visit, request, path) for path in (asked.source, asked.destination))
    await visit.call(ops.Stat(**source))
    await visit.call(ops.MakeFolder(**target | {"path": posixpath.dirname(target["path"])}))
    await visit.call(ops.Move(**source, destination=target["path"]))
    return await _described(visit, target)


async def remove(visit: Visit, request: Request) -> Response:
    if not (path := (await body_of(request, _Asked)).path):
        raise InvalidRequestError("The path is empty.")
    with suppress(FileNotFoundError):
        await visit.call(ops.Remove(**place(visit, request, path)))
    return json_reply({})


async def _walk(visit: Visit, at: dict[str, Any], depth: int) -> list[FileInfo]:
    """A level at a time, since a recursive listing of the whole tree might be far too long."""
    found = level = await visit.call(ops.ListFiles(**at))
    while level and (depth := depth - 1) > 0:
        folders, level = [info.path for info in level if info.type == "directory"], []
        for folder in folders:
            with suppress(FileError):  # closed, or gone
                level += await visit.call(
                    ops.ListFiles(room=visit.id, path=folder, user=at["user"])
                )
            if len(found) + len(level) > _MAX_ENTRIES:
                raise file_error(errno.E2BIG, at["path"], "Too many entries", "Take less depth.")
        found = found + level
    return sorted(found, key=lambda info: info.path.split("/"))


async def list_folder(visit: Visit, request: Request) -> Response:
    asked = await body_of(request, _Asked)
    walk = _walk(visit, place(visit, request, asked.path), asked.depth)
    return json_reply({"entries": [_entry(info) for info in await while_connected(request, walk)]})


async def _start_watch(visit: Visit, request: Request, asked: _Asked) -> str:
    at = place(visit, request, asked.path)
    return await visit.call(ops.StartWatch(**at, recursive=asked.recursive))


async def watch(visit: Visit, request: Request) -> Response:
    asked = await connect.only_message(request, _Asked)

    async def work(say: connect.Say) -> None:
        name = await _start_watch(visit, request, asked)
        try:
            await say({"start": {}})
            while events := await visit.call(ops.ReadWatch(room=visit.id, watch=name)):
                await visit.check_again()
                for event in events:
                    await say({"filesystem": _event(event)})
        finally:
            with suppress(SandroomError):
                await visit.call(ops.StopWatch(room=visit.id, watch=name))

    return connect.stream(visit, work, {"keepalive": {}}, connect.deadline_of(request))


async def create_watcher(visit: Visit, request: Request) -> Response:
    asked = await body_of(request, _Asked)
    return json_reply({"watcherId": await _start_watch(visit, request, asked)})


async def read_watcher(visit: Visit, request: Request) -> Response:
    name = (await body_of(request, _Asked)).watcher_id
    events = await visit.call(ops.ReadWatch(room=visit.id, watch=name, timeout=_SETTLING))
    return json_reply({"events": [_event(event) for event in events]})


async def remove_watcher(visit: Visit, request: Request) -> Response:
    name = (await body_of(request, _Asked)).watcher_id
    await visit.call(ops.StopWatch(room=visit.id, watch=name))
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
