"""Starts a sandbox, from a template or as a fork of another."""

import os
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct, field
from msgspec.structs import replace

from sandroom.api.errors import InvalidRequestError, NotFoundError, UnsupportedError
from sandroom.api.limits import Limits
from sandroom.api.operations import rooms as ops
from sandroom.api.results import RoomInfo
from sandroom.api.specs import RoomSpec
from sandroom.api.tenants import TenantPolicy
from sandroom.server.e2b import egress
from sandroom.server.e2b.provision import provision
from sandroom.server.e2b.sandbox import RESERVED, Sandbox, labels_of, unsupported
from sandroom.server.middleware.calls import Middleware
from sandroom.server.middleware.identities import Identity

Seconds = Annotated[int, Meta(ge=0, le=10**9)]
_DEFAULT_TIMEOUT = 300
_PROVISIONING_TIME = 30
# What stands in for E2B's own templates, unless the tenant has an image of that name.
_DEFAULT_TEMPLATES = {"base": (), "code-interpreter-v1": ("matplotlib", "pandas")}  # with NumPy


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
        if not self.auto_pause_memory:
            raise unsupported("a pause that drops memory")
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
    wanted = egress.parse_settings(new.network or {})
    if wanted.internet is not False and new.internet is not None:  # a refusal in either place holds
        wanted = replace(wanted, internet=new.internet)
    policy.fit_seconds("lifetime", new.paused_retention_seconds or "unlimited")
    attributes = labels_of(
        secret=os.urandom(16).hex(),
        template=new.template,
        egress=msgspec.json.encode(wanted).decode(),
        auto_pause=new.auto_pause,
        auto_resume=bool(new.auto_resume and new.auto_resume.enabled),
        retention=new.paused_retention_seconds or 0,
    )
    is_snapshot = new.template.startswith("sn-")
    return RoomSpec(
        image=None if is_snapshot else new.template,
        snapshot=new.template if is_snapshot else None,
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
    middleware: Middleware, who: Identity, info: RoomInfo, seconds: float
) -> Sandbox:
    """Provisions a new room and starts its timeout, or closes it if that fails."""
    try:
        sandbox = Sandbox(middleware, who, info)
        await sandbox.set_attributes(
            secret=os.urandom(16).hex(), pauses_at=0
        )  # a fork has its origin's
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


async def create(middleware: Middleware, who: Identity, new: NewSandbox) -> Sandbox:
    policy = who.caller.policy
    assert policy
    seconds = fit_timeout(policy, new.timeout)
    spec = _spec(new, who, policy, seconds)
    try:
        info = await _create_room(middleware, who, spec)
    except NotFoundError:
        if new.template not in _DEFAULT_TEMPLATES:
            raise
        packages = _DEFAULT_TEMPLATES[new.template] if policy.registries else ()
        substitute = replace(spec, image=None, packages=packages)
        info = await _create_room(middleware, who, substitute, rate_limited=False)
    return await _finish_creation(middleware, who, info, seconds)


async def fork(middleware: Middleware, origin: Sandbox, seconds: float) -> Sandbox:
    return await _finish_creation(
        middleware, origin.who, await origin.call(ops.ForkRoom(room=origin.id)), seconds
    )
