"""A room, seen as an E2B sandbox. What only E2B knows of it is kept in the room's labels."""

import hmac
import posixpath
import re
import time
from typing import Any, Self, TypeVar

import msgspec
from msgspec import Struct

from sandroom.api import wire
from sandroom.api.capture import Emit
from sandroom.api.errors import (
    ConflictError,
    InvalidRequestError,
    NotFoundError,
    RoomClosedError,
    SandroomError,
    UnsupportedError,
)
from sandroom.api.operations import rooms as ops
from sandroom.api.operations.base import Operation, Time
from sandroom.api.results import RoomInfo
from sandroom.api.tenants import TenantPolicy
from sandroom.server.e2b.access_tokens import AccessTokens, bad_token
from sandroom.server.e2b.ingress import Ingress
from sandroom.server.middleware.calls import Middleware
from sandroom.server.middleware.identities import Identity

R = TypeVar("R")
RESERVED = "e2b:"  # the other labels are the sandbox's metadata
# A label for each API key that has had an access token, since a signed URL does not name its own.
_KEY = re.compile(RESERVED + "key:(tk-[0-9a-f]{12})")
_MAX_KEYS = 16


class Attributes(Struct, frozen=True, kw_only=True, rename=lambda name: RESERVED + name):
    """A sandbox's E2B state, read from the room's reserved labels."""

    secret: str
    template: str
    home: str = ""
    workdir: str = ""  # if the template has one
    egress: str = "{}"  # as it was asked for, in JSON
    ingress: str = "{}"  # likewise
    public: str = ""  # see access_tokens.py
    timeout: Time = 0  # as it was last given
    pauses_at: Time = 0  # never, for 0
    auto_pause: bool = False
    auto_pause_memory: bool = True
    keeps_memory: bool = True  # in this pause, or in the one that its timeout will bring
    auto_resume: bool = False
    retention: Time = 0  # of a paused sandbox; the tenant's ceiling, for 0


def labels_of(**attributes: object) -> dict[str, Any]:
    return {RESERVED + name: None if it is None else str(it) for name, it in attributes.items()}


def keys_in(labels: dict[str, str]) -> list[str]:
    """Gives the ids of the last API keys that got an access token, oldest first."""
    found = sorted((text, key[1]) for name, text in labels.items() if (key := _KEY.fullmatch(name)))
    return [key for _, key in found[-_MAX_KEYS:]]


def not_found(room: str) -> RoomClosedError:
    """Gives the error for a missing sandbox, with the words that the SDKs look for."""
    return RoomClosedError(f"The sandbox {room!r:.80} was not found.", "Create a new one.")


def not_running(room: str) -> RoomClosedError:
    return RoomClosedError(
        f"A running sandbox {room} was not found: it is paused.", "Connect to resume it."
    )


def unsupported(
    what: str, hint: str = "docs/reference/e2b.md lists what it does."
) -> UnsupportedError:
    return UnsupportedError(f"Sandroom does not support {what}.", hint)


class Sandbox:
    """One sandbox, for the length of one request."""

    def __init__(self, middleware: Middleware, who: Identity, info: RoomInfo) -> None:
        self.id = info.id
        self.who = who
        self._middleware = middleware
        self._update(info)

    def _update(self, info: RoomInfo) -> None:
        if info.state == "closed":
            raise not_found(info.id)
        try:
            self.info, self.attributes = (
                info,
                msgspec.convert(info.labels, Attributes, strict=False),
            )
        except msgspec.ValidationError:  # a room that was made some other way
            raise not_found(info.id) from None

    @classmethod
    async def find(
        cls, middleware: Middleware, who: Identity, room: str, *, rate_limited: bool = True
    ) -> Self:
        """Looks a sandbox up. Of a request's calls, this one counts against the rate limit."""
        try:
            return cls(
                middleware,
                who,
                await middleware.call(who, ops.GetRoom(room=room), rate_limited=rate_limited),
            )
        except (NotFoundError, RoomClosedError):
            raise not_found(room) from None

    @property
    def policy(self) -> TenantPolicy:
        assert self.who.caller.policy
        return self.who.caller.policy

    @property
    def is_paused(self) -> bool:
        return 0 < self.attributes.pauses_at <= time.time()

    @property
    def ends(self) -> float:
        return self.attributes.pauses_at or self.info.expires or time.time() + 100 * 365 * 86400

    @property
    def metadata(self) -> dict[str, str]:
        return {k: v for k, v in self.info.labels.items() if not k.startswith(RESERVED)}

    @property
    def ingress(self) -> Ingress:
        found: Ingress = wire.convert(wire.loads(self.attributes.ingress.encode()), Ingress)
        return found

    @property
    def key_attributes(self) -> dict[str, object]:
        """The attributes to set for the caller's key to be among `keys_in`, if it is not yet."""
        keys = keys_in(self.info.labels)
        if self.who.token_id in keys:
            return {}
        dropped: dict[str, object] = {f"key:{key}": None for key in keys[: 1 - _MAX_KEYS]}
        return dropped | {f"key:{self.who.token_id}": time.time_ns()}

    async def call(self, op: Operation[R], emit: Emit | None = None) -> R:
        try:
            return await self._middleware.call(self.who, op, emit, rate_limited=op.starts_room)
        except RoomClosedError:
            raise not_found(self.id) from None

    async def set_attributes(self, **attributes: object) -> None:
        self._update(await self.call(ops.SetLabels(room=self.id, labels=labels_of(**attributes))))

    async def run_for(self, seconds: float, *, reboots: bool = False) -> None:
        """Lets the sandbox run for so long from now, and resumes it if it is paused."""
        was_paused, pauses_at = self.is_paused, 0.0
        self.policy.fit_seconds("lifetime", seconds)
        if was_paused and (reboots or not self.attributes.keeps_memory):
            await self._drop_memory()
        lifetime: float | str = seconds
        if self.attributes.auto_pause:
            pauses_at = time.time() + seconds
            lifetime = self._lifetime_with_retention(seconds)
            await self.call(ops.SleepRoom(room=self.id, after=seconds))
        await self.call(ops.SetLifetime(room=self.id, lifetime=lifetime))
        keeps_memory = self.attributes.auto_pause_memory
        await self.set_attributes(pauses_at=pauses_at, timeout=seconds, keeps_memory=keeps_memory)
        if was_paused:
            await self.call(ops.Stat(room=self.id, path="/"))  # any use wakes a room

    def _lifetime_with_retention(self, running: float) -> float | str:
        most = self.policy.fit_seconds("lifetime", "unlimited")
        if not (retention := self.attributes.retention):
            return most
        return running + retention if isinstance(most, str) else min(running + retention, most)

    async def _drop_memory(self) -> None:
        try:
            await self.call(ops.SleepRoom(room=self.id, to_disk=True, files_only=True))
        except ConflictError as error:  # the SDKs would take its status for "paused already"
            raise InvalidRequestError(error.message, error.hint) from None

    async def start_retention(self) -> None:
        await self.call(ops.SetLifetime(room=self.id, lifetime=self._lifetime_with_retention(0)))

    async def pause(self, *, keeps_memory: bool) -> None:
        """If the sandbox's files cannot be stored, it runs on."""
        before, expires = self.attributes, self.info.expires
        await self.set_attributes(pauses_at=time.time(), keeps_memory=keeps_memory)
        await self.start_retention()
        if keeps_memory:
            return await self.call(ops.SleepRoom(room=self.id))
        try:
            await self._drop_memory()
        except SandroomError:
            left = max(expires - time.time(), 0.05) if expires else "unlimited"
            await self.call(ops.SetLifetime(room=self.id, lifetime=left))
            await self.set_attributes(pauses_at=before.pauses_at, keeps_memory=before.keeps_memory)
            raise

    async def resume_if_automatic(self) -> None:
        if self.is_paused and self.attributes.auto_resume and self.attributes.keeps_memory:
            await self.run_for(self.attributes.timeout)

    def check_running(self) -> None:
        if self.is_paused:
            raise not_running(self.id)

    def path(self, path: str, user: str | None) -> str:
        """Resolves a path from the template's working folder, or else from the user's home."""
        home = {None: self.attributes.home, "root": "/root"}.get(user, f"/home/{user}")
        if path == "~" or path.startswith("~/"):
            path = home + path[1:]
        return posixpath.normpath(posixpath.join(self.attributes.workdir or home, path))


class AuthorizedSandbox(Sandbox):
    """A sandbox whose own access token came with the request."""

    _tokens: AccessTokens
    _token: str

    @classmethod
    async def authorize(
        cls, middleware: Middleware, tokens: AccessTokens, room: str, token: str, *, resumes: bool
    ) -> Self:
        who, secret = await tokens.check(token, room)
        sandbox = await cls.find(middleware, who, room)
        if not hmac.compare_digest(secret.encode(), sandbox.attributes.secret.encode()):
            raise bad_token()
        sandbox._tokens, sandbox._token = tokens, token
        if resumes:
            await sandbox.resume_if_automatic()
        sandbox.check_running()
        return sandbox

    async def check_token(self) -> None:
        self.who, _ = await self._tokens.check(self._token, self.id)

    async def check_again(self) -> None:
        """Keeps a stream from outlasting its token, or waking a sandbox that has been paused."""
        await self.check_token()
        self._update(await self.call(ops.GetRoom(room=self.id)))
        self.check_running()
