"""Starts a sandbox, from a template or as a fork of another."""

import os
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct, field
from msgspec.structs import replace

from sandroom.api.errors import (
    InvalidRequestError,
    NotFoundError,
    UnauthorizedError,
    UnsupportedError,
)
from sandroom.api.limits import Limits
from sandroom.api.operations import rooms as ops
from sandroom.api.results import RoomInfo
from sandroom.api.specs import RoomSpec
from sandroom.api.tenants import TenantPolicy
from sandroom.server.e2b import egress, ingress
from sandroom.server.e2b.access_tokens import AccessTokens
from sandroom.server.e2b.provision import provision
from sandroom.server.e2b.sandbox import RESERVED, Sandbox, labels_of, unsupported
from sandroom.server.e2b.templates import (
    DEFAULT_TEMPLATES,
    SNAPSHOT_PREFIX,
    Templates,
    snapshot_id,
)
from sandroom.server.middleware.calls import Middleware
from sandroom.server.middleware.identities import Identity
from sandroom.service.authority import need_scope

Seconds = Annotated[int, Meta(ge=0, le=10**9)]
_DEFAULT_TIMEOUT = 300
_PROVISIONING_TIME = 30


class _Enabled(Struct):
    enabled: bool = False


class NewSandbox(Struct, kw_only=True, rename="camel"):
    template: str = field(name="templateID")
    timeout: Seconds | None = None
    cpu_count: int | None = None
    memory_mb: int | None = field(default=None, name="memoryMB")
    metadata: dict[str, str] | None = None
    env_vars: dict[str, str] | None = None
    internet: bool | None = field(default=None, name="allow_internet_access")
    network: dict[str, Any] | None = None
    auto_pause: bool = False
    auto_pause_memory: bool = True
    auto_resume: _Enabled | None = None
    paused_retention_seconds: Seconds | None = None
    secure: bool | None = None  # every sandbox here needs its access token, which the SDKs send
    mcp: Any = None
    iam: Any = None
    volume_mounts: Any = None

    def __post_init__(self) -> None:
        if self.mcp is not None:
            raise unsupported("the MCP gateway")
        if self.iam or self.volume_mounts:
            raise unsupported("identity tokens" if self.iam else "volumes")
        if not self.auto_pause_memory and self.auto_resume and self.auto_resume.enabled:
            raise InvalidRequestError("A pause without memory cannot resume automatically.")
        if any(name.startswith(RESERVED) for name in self.metadata or ()):
            raise InvalidRequestError(f"Metadata keys that start with {RESERVED} are reserved.")


def _capped_lifetime(policy: TenantPolicy, seconds: float) -> float:
    return min(seconds, policy.ceilings.resolve().lifetime or seconds)


def fit_timeout(policy: TenantPolicy, stated: float | None) -> float:
    """Gives the seconds that a sandbox may run. Raises if they pass the tenant's ceiling."""
    if stated is None:
        return _capped_lifetime(policy, _DEFAULT_TIMEOUT)
    policy.fit_seconds("lifetime", seconds := max(stated, 0.05))
    return seconds


def _spec(new: NewSandbox, who: Identity, policy: TenantPolicy, seconds: float) -> RoomSpec:
    incoming, outgoing = ingress.split_settings(new.network or {})
    if incoming.allow_public_traffic:
        need_scope(who.caller, "doors")
    wanted = egress.parse_settings(outgoing)
    if wanted.internet is not False and new.internet is not None:  # a refusal in either place holds
        wanted = replace(wanted, internet=new.internet)
    policy.fit_seconds("lifetime", new.paused_retention_seconds or "unlimited")
    attributes = labels_of(
        secret=os.urandom(16).hex(),
        template=new.template,
        egress=msgspec.json.encode(wanted).decode(),
        ingress=msgspec.json.encode(incoming).decode(),
        auto_pause=new.auto_pause,
        auto_pause_memory=new.auto_pause_memory,
        auto_resume=bool(new.auto_resume and new.auto_resume.enabled),
        retention=new.paused_retention_seconds or 0,
    )
    is_snapshot = new.template.startswith(SNAPSHOT_PREFIX)
    return RoomSpec(
        image=None if is_snapshot else new.template,
        snapshot=snapshot_id(new.template) if is_snapshot else None,
        limits=Limits(
            memory=new.memory_mb and new.memory_mb << 20,
            cpus=new.cpu_count,
            lifetime=_capped_lifetime(
                policy, max(seconds, _PROVISIONING_TIME)
            ),  # until it is ready
            idle="unlimited",
            output="unlimited",
        ),
        sudo=policy.sudo,
        env=new.env_vars or {},
        network=egress.network_of(wanted, who.caller),
        labels=(new.metadata or {}) | attributes,
    )


async def _finish_creation(
    middleware: Middleware,
    tokens: AccessTokens,
    who: Identity,
    info: RoomInfo,
    seconds: float,
    *,
    may_be_public: bool = True,
) -> Sandbox:
    """Provisions a new room and starts its timeout, or closes it if that fails."""
    try:
        sandbox = Sandbox(middleware, who, info)
        is_public = may_be_public and sandbox.ingress.allow_public_traffic is not False
        opens_doors = "doors" in (who.caller.scopes or ())
        await sandbox.set_attributes(  # a fork has its origin's
            secret=os.urandom(16).hex(),
            pauses_at=0,
            public=await tokens.make_public(who, info.id) if is_public and opens_doors else "",
            **sandbox.key_attributes,
        )
        await provision(sandbox)
        await sandbox.run_for(seconds)
    except BaseException:
        await middleware.call(who, ops.CloseRoom(room=info.id))
        raise
    return sandbox


async def _create_room(
    middleware: Middleware, who: Identity, spec: RoomSpec, *, rate_limited: bool = True
) -> RoomInfo:
    """Where the account has no root, the sandbox starts all the same, and its sudo says why not."""
    try:
        return await middleware.call(who, ops.CreateRoom(spec=spec), rate_limited=rate_limited)
    except UnsupportedError:
        if not spec.sudo:
            raise
        return await _create_room(middleware, who, replace(spec, sudo=False), rate_limited=False)


async def create(
    middleware: Middleware, tokens: AccessTokens, who: Identity, new: NewSandbox
) -> Sandbox:
    policy = who.caller.policy
    assert policy
    seconds = fit_timeout(policy, new.timeout)
    spec = _spec(new, who, policy, seconds)
    try:
        info = await _create_room(middleware, who, spec)
    except NotFoundError:
        if new.template in DEFAULT_TEMPLATES:
            packages = DEFAULT_TEMPLATES[new.template] if policy.registries else ()
            substitute = replace(spec, image=None, packages=packages)
        elif named := await Templates(middleware, who, is_admitted=True).find_snapshot(
            new.template
        ):
            substitute = replace(spec, image=None, snapshot=named.id)
        else:
            raise
        info = await _create_room(middleware, who, substitute, rate_limited=False)
    return await _finish_creation(middleware, tokens, who, info, seconds)


async def fork(
    middleware: Middleware, tokens: AccessTokens, origin: Sandbox, seconds: float
) -> Sandbox:
    """A fork is public only if its origin is."""
    try:
        is_public = bool(await tokens.check_public(origin.attributes.public, origin.id))
    except UnauthorizedError:
        is_public = False
    info = await origin.call(ops.ForkRoom(room=origin.id))
    return await _finish_creation(
        middleware, tokens, origin.who, info, seconds, may_be_public=is_public
    )
