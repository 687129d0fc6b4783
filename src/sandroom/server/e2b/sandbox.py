"""A room as a sandbox. All that E2B knows of it, and Sandroom does not, is in its labels."""

import hmac
import posixpath
import time
from typing import Any, Self, TypeVar

import msgspec
from msgspec import Struct

from sandroom.api.capture import Emit
from sandroom.api.errors import NotFoundError, RoomClosedError, UnsupportedError
from sandroom.api.operations import rooms as ops
from sandroom.api.results import RoomInfo
from sandroom.api.tenants import TenantPolicy
from sandroom.server.e2b.keys import Keys, refusal
from sandroom.server.middleware.calls import Middleware
from sandroom.server.middleware.identities import Identity

R = TypeVar("R")
RESERVED = "e2b:"  # the other labels are the sandbox's metadata


class Marks(Struct, frozen=True, kw_only=True, rename=lambda name: RESERVED + name):
    secret: str
    template: str
    home: str = ""
    workdir: str = ""  # if the template has one
    egress: str = "{}"  # as it was asked for, in JSON
    timeout: ops.Time = 0  # as it was last given
    pauses_at: ops.Time = 0  # never, for 0
    auto_pause: bool = False
    auto_resume: bool = False
    retention: ops.Time = 0  # of a paused sandbox; the tenant's ceiling, for 0


def labels_of(**marks: object) -> dict[str, Any]:
    return {RESERVED + name: str(value) for name, value in marks.items()}


def gone(room: str) -> RoomClosedError:
    """The SDKs look for the words "was not found"."""
    return RoomClosedError(f"The sandbox {room!r:.80} was not found.", "Create a new one.")


def unsupported(what: str, hint: str = "docs/e2b.md lists what it does.") -> UnsupportedError:
    return UnsupportedError(f"Sandroom does not support {what}.", hint)


class Sandbox:
    """For the length of one request."""

    def __init__(self, middleware: Middleware, who: Identity, info: RoomInfo) -> None:
        self.id = info.id
        self.who = who
        self._middleware = middleware
        self._adopt(info)

    def _adopt(self, info: RoomInfo) -> None:
        if info.state == "closed":
            raise gone(info.id)
        try:
            self.info, self.marks = info, msgspec.convert(info.labels, Marks, strict=False)
        except msgspec.ValidationError:  # a room that was made some other way
            raise gone(info.id) from None

    @classmethod
    async def find(
        cls, middleware: Middleware, who: Identity, room: str, *, counts: bool = True
    ) -> Self:
        """This is the call that counts against the tenant's rate."""
        try:
            return cls(
                middleware, who, await middleware.call(who, ops.GetRoom(room=room), counts=counts)
            )
        except (NotFoundError, RoomClosedError):
            raise gone(room) from None

    @property
    def policy(self) -> TenantPolicy:
        assert self.who.caller.policy
        return self.who.caller.policy

    @property
    def is_paused(self) -> bool:
        return 0 < self.marks.pauses_at <= time.time()

    @property
    def ends(self) -> float:
        return self.marks.pauses_at or self.info.expires or time.time() + 100 * 365 * 86400

    @property
    def metadata(self) -> dict[str, str]:
        return {k: v for k, v in self.info.labels.items() if not k.startswith(RESERVED)}

    async def call(self, op: ops.Operation[R], emit: Emit | None = None) -> R:
        try:
            return await self._middleware.call(self.who, op, emit, counts=op.starts_room)
        except RoomClosedError:
            raise gone(self.id) from None

    async def mark(self, **marks: object) -> None:
        self._adopt(await self.call(ops.SetLabels(room=self.id, labels=labels_of(**marks))))

    async def run_for(self, seconds: float) -> None:
        """From now. It resumes a paused sandbox."""
        was_paused, pauses_at = self.is_paused, 0.0
        self.policy.fit_seconds("lifetime", seconds)
        lifetime: float | str = seconds
        if self.marks.auto_pause:
            pauses_at = time.time() + seconds
            lifetime = self._kept(seconds)
            await self.call(ops.SleepRoom(room=self.id, after=seconds))
        await self.call(ops.SetLifetime(room=self.id, lifetime=lifetime))
        await self.mark(pauses_at=pauses_at, timeout=seconds)
        if was_paused:
            await self.call(ops.Stat(room=self.id, path="/"))  # any use wakes a room

    def _kept(self, running: float) -> float | str:
        most = self.policy.fit_seconds("lifetime", "unlimited")
        if not (retention := self.marks.retention):
            return most
        return running + retention if isinstance(most, str) else min(running + retention, most)

    async def pause(self) -> None:
        await self.mark(pauses_at=time.time())
        await self.call(ops.SetLifetime(room=self.id, lifetime=self._kept(0)))
        await self.call(ops.SleepRoom(room=self.id))

    def path(self, path: str, user: str | None) -> str:
        """From the template's working folder, or else the user's home."""
        home = {None: self.marks.home, "root": "/root"}.get(user, f"/home/{user}")
        if path == "~" or path.startswith("~/"):
            path = home + path[1:]
        return posixpath.normpath(posixpath.join(self.marks.workdir or home, path))


class Visit(Sandbox):
    """A request that came with the sandbox's own access token."""

    _keys: Keys
    _token: str

    @classmethod
    async def admit(
        cls, middleware: Middleware, keys: Keys, room: str, token: str, *, resumes: bool
    ) -> Self:
        who, secret = await keys.check(token, room)
        visit = await cls.find(middleware, who, room)
        if not hmac.compare_digest(secret.encode(), visit.marks.secret.encode()):
            raise refusal()
        visit._keys, visit._token = keys, token
        if visit.is_paused and visit.marks.auto_resume and resumes:
            await visit.run_for(visit.marks.timeout)
        visit._check_running()
        return visit

    def _check_running(self) -> None:
        if self.is_paused:
            raise RoomClosedError(
                f"A running sandbox {self.id} was not found: it is paused.", "Connect to resume it."
            )

    async def check_key(self) -> None:
        self.who, _ = await self._keys.check(self._token, self.id)

    async def check_again(self) -> None:
        """For a stream, which must not outlast its key, or wake a sandbox that has been paused."""
        await self.check_key()
        self._adopt(await self.call(ops.GetRoom(room=self.id)))
        self._check_running()
