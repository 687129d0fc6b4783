"""What a sandbox starts from: an image, or a snapshot by its id or as [TENANT/]NAME[:TAG]."""

import re
from contextlib import suppress
from typing import Any, NamedTuple

from msgspec import Struct, field

from sandroom.api.errors import InvalidRequestError, NotFoundError, UnsupportedError
from sandroom.api.operations import images
from sandroom.api.operations import snapshots as ops
from sandroom.api.operations.base import Operation, R
from sandroom.api.results import Snapshot
from sandroom.server.e2b.paging import Paging, Row
from sandroom.server.e2b.sandbox import Sandbox, unsupported
from sandroom.server.middleware.calls import Middleware
from sandroom.server.middleware.identities import Identity

# The packages that stand in for E2B's own templates, unless the tenant has an image of that name.
DEFAULT_TEMPLATES = {"base": (), "code-interpreter-v1": ("matplotlib", "pandas")}  # with NumPy
SNAPSHOT_PREFIX = "sn-"
_DEFAULT_TAG = "default"
_NAME = re.compile(r"([a-z0-9_-]{1,128})(?::([a-z0-9._-]{1,120}))?")


class NewSnapshot(Struct):
    memory: bool | None = None
    name: str | None = None


class SnapshotQuery(Paging, kw_only=True):
    sandbox: str | None = field(default=None, name="sandboxID")
    name: str | None = None


class _Name(NamedTuple):
    alias: str
    tag: str | None  # any, for None

    @property
    def stored(self) -> str:
        return f"{self.alias}:{self.tag or _DEFAULT_TAG}"

    def matches(self, snapshot: Snapshot) -> bool:
        alias, _, tag = (snapshot.name or "").partition(":")
        return self.alias in (alias, snapshot.id) and self.tag in (None, tag or _DEFAULT_TAG)


def _shown(snapshot: Snapshot) -> dict[str, Any]:
    if not (found := _NAME.fullmatch(snapshot.name or "")):
        return {"snapshotID": snapshot.id, "names": []}
    full = f"{snapshot.owner}/{found[1]}"
    return {"snapshotID": f"{full}:{found[2] or _DEFAULT_TAG}", "names": [full]}


class Templates:
    """One caller's templates, for the length of one request."""

    def __init__(self, middleware: Middleware, who: Identity, *, is_admitted: bool) -> None:
        """Unless the request `is_admitted` already, its first call counts against the rate."""
        self._middleware = middleware
        self._who = who
        self._is_admitted = is_admitted

    async def _call(self, op: Operation[R]) -> R:
        is_first, self._is_admitted = not self._is_admitted, True
        return await self._middleware.call(self._who, op, rate_limited=is_first)

    def _may_use(self, scope: str) -> bool:
        return scope in (self._who.caller.scopes or ())

    def _parse(self, text: str) -> _Name | None:
        found = _NAME.fullmatch(text.lower().removeprefix(f"{self._who.caller.tenant.lower()}/"))
        return found and _Name(found[1], found[2])

    async def _matching(self, name: _Name | None) -> list[Snapshot]:
        """Lists the snapshots of that name, oldest first."""
        return [it for it in await self._call(ops.ListSnapshots()) if name and name.matches(it)]

    async def find_snapshot(self, text: str) -> Snapshot | None:
        if (name := self._parse(text)) and self._may_use("snapshots"):
            with suppress(UnsupportedError):  # a cluster with no bucket has none
                found = await self._matching(name._replace(tag=name.tag or _DEFAULT_TAG))
                return found[-1] if found else None
        return None

    async def _is_image(self, name: str) -> bool:
        with suppress(NotFoundError, UnsupportedError):
            return bool(await self._call(images.GetImage(image=name)))
        return False

    async def exists(self, text: str) -> bool:
        name = self._parse(text)
        if text in DEFAULT_TEMPLATES or (name and await self._matching(name)):
            return True
        return await self._is_image(text)

    async def _new_name(self, text: str) -> _Name:
        name = self._parse(text)
        if not name or name.alias.startswith(SNAPSHOT_PREFIX):
            raise InvalidRequestError(
                f"{text!r:.80} cannot name a snapshot.", 'Use one like "reports" or "reports:v2".'
            )
        is_image = self._may_use("images") and await self._is_image(text)
        if is_image or name.alias in DEFAULT_TEMPLATES:  # a sandbox would start from that instead
            raise InvalidRequestError(f"{text!r:.80} is an image.", "Choose another name.")
        return name

    async def take_snapshot(self, sandbox: Sandbox, new: NewSnapshot) -> dict[str, Any]:
        """A snapshot replaces an older one with the same name and tag."""
        name = (await self._new_name(new.name)).stored if new.name else None
        files_only = new.memory is False
        taken = await sandbox.call(
            ops.TakeSnapshot(room=sandbox.id, files_only=files_only, name=name)
        )
        if new.memory and "processes" in taken.omits:
            await self._remove(taken)
            raise unsupported(f"full snapshots on the {taken.wall} wall", "Leave the mode out.")
        for other in await self._matching(self._parse(name)) if name else ():
            if other.created < taken.created:
                await self._remove(other)
        return _shown(taken)

    async def _remove(self, snapshot: Snapshot) -> None:
        with suppress(NotFoundError):  # another request was first
            await self._call(ops.RemoveSnapshot(snapshot=snapshot.id))

    async def list_snapshots(self, query: SnapshotQuery) -> list[Row]:
        name = self._parse(query.name or "")
        return [
            Row(snapshot.created, snapshot.id, _shown(snapshot))
            for snapshot in await self._call(ops.ListSnapshots())
            if query.sandbox in (None, snapshot.room)
            and (query.name is None or (name and name.matches(snapshot)))
        ]

    async def remove(self, text: str) -> None:
        """Removes a snapshot, or every tag of a name that has none, or else an image."""
        if text.startswith(SNAPSHOT_PREFIX):
            return await self._call(ops.RemoveSnapshot(snapshot=snapshot_id(text)))
        found = await self._matching(self._parse(text))
        for snapshot in found:
            await self._remove(snapshot)
        if not found and not self._may_use("images"):
            raise NotFoundError(f"There is no snapshot {text!r:.80}.")
        if not found:
            await self._call(images.RemoveImage(image=text))


def snapshot_id(template: str) -> str:
    return template.removesuffix(f":{_DEFAULT_TAG}")
