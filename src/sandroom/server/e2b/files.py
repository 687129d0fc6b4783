"""The service filesystem.Filesystem."""

import errno
import posixpath
from contextlib import suppress
from typing import Any

from msgspec import Struct
from starlette.requests import Request
from starlette.responses import Response

from sandroom.api.errors import FileError, InvalidRequestError, SandroomError, file_error
from sandroom.api.operations import rooms as ops
from sandroom.api.results import FileEvent, FileInfo
from sandroom.api.slices import sorted_in_slices
from sandroom.api.specs import tree_order
from sandroom.server.e2b import connect
from sandroom.server.e2b.entries import as_unicode, entries_of
from sandroom.server.e2b.messages import body_of, user_of
from sandroom.server.e2b.sandbox import AuthorizedSandbox
from sandroom.server.http.replies import json_reply, while_connected

_MAX_ENTRIES = 100_000
_EVENT_WAIT = 0.02  # for the events of a change that has only just been made
_EVENTS = {
    "created": "CREATE",
    "modified": "WRITE",
    "deleted": "REMOVE",
    "moved": "RENAME",
    "attributes": "CHMOD",
}
_GONE = ("deleted", "moved")
# A watcher's id ends in this if it wants entries, since any gateway may get its next call.
_WITH_ENTRIES = "+entries"


class _Body(Struct, rename="camel"):
    path: str = ""
    source: str = ""
    destination: str = ""
    depth: int = 1
    recursive: bool = False
    include_entry: bool = False
    allow_network_mounts: bool = False  # no kind of mount is refused
    watcher_id: str = ""


async def _events(
    sandbox: AuthorizedSandbox, request: Request, events: list[FileEvent], *, with_entries: bool
) -> list[connect.Message]:
    present = [event.path for event in events if with_entries and event.type not in _GONE]
    entries, shown = await entries_of(sandbox, present, user_of(request)), []
    for event in events:
        message = {"name": as_unicode(event.name), "type": f"EVENT_TYPE_{_EVENTS[event.type]}"}
        entry = None if event.type in _GONE else entries.get(event.path)
        shown.append({**message, "entry": entry} if entry else message)
    return shown


def path_fields(sandbox: AuthorizedSandbox, request: Request, path: str) -> dict[str, Any]:
    """Gives the room, path and user with which a file operation is made."""
    user = user_of(request)
    return {"room": sandbox.id, "path": sandbox.path(path, user), "user": user}


async def _described(sandbox: AuthorizedSandbox, at: dict[str, Any]) -> Response:
    for entry in (await entries_of(sandbox, [at["path"]], at["user"])).values():
        return json_reply({"entry": entry})
    await sandbox.call(ops.Stat(**at))  # which says why
    raise file_error(errno.ENOENT, at["path"])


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
        found += level
    return await sorted_in_slices(found, lambda info: tree_order(info.path))


async def list_folder(sandbox: AuthorizedSandbox, request: Request) -> Response:
    body = await body_of(request, _Body)
    at = path_fields(sandbox, request, body.path)

    async def work() -> dict[str, connect.Message]:
        found = await _walk(sandbox, at, body.depth)
        return await entries_of(sandbox, (info.path for info in found), at["user"])

    return json_reply({"entries": [*(await while_connected(request, work())).values()]})


async def _start_watch(sandbox: AuthorizedSandbox, request: Request, body: _Body) -> str:
    at = path_fields(sandbox, request, body.path)
    return await sandbox.call(ops.StartWatch(**at, recursive=body.recursive, detailed=True))


async def watch(sandbox: AuthorizedSandbox, request: Request) -> Response:
    body = await connect.only_message(request, _Body)

    async def work(send: connect.SendMessage) -> None:
        name = await _start_watch(sandbox, request, body)
        try:
            await send({"start": {}})
            while events := await sandbox.call(ops.ReadWatch(room=sandbox.id, watch=name)):
                await sandbox.check_again()
                shown = await _events(sandbox, request, events, with_entries=body.include_entry)
                for event in shown:
                    await send({"filesystem": event})
        finally:
            with suppress(SandroomError):
                await sandbox.call(ops.StopWatch(room=sandbox.id, watch=name))

    return connect.stream(sandbox, work, {"keepalive": {}}, connect.deadline_of(request))


async def create_watcher(sandbox: AuthorizedSandbox, request: Request) -> Response:
    body = await body_of(request, _Body)
    name = await _start_watch(sandbox, request, body)
    return json_reply({"watcherId": name + _WITH_ENTRIES if body.include_entry else name})


async def read_watcher(sandbox: AuthorizedSandbox, request: Request) -> Response:
    name, with_entries, _ = (await body_of(request, _Body)).watcher_id.partition(_WITH_ENTRIES)
    events = await sandbox.call(ops.ReadWatch(room=sandbox.id, watch=name, timeout=_EVENT_WAIT))
    return json_reply(
        {"events": await _events(sandbox, request, events, with_entries=bool(with_entries))}
    )


async def remove_watcher(sandbox: AuthorizedSandbox, request: Request) -> Response:
    name = (await body_of(request, _Body)).watcher_id.removesuffix(_WITH_ENTRIES)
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
