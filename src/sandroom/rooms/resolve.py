"""Decides what a request for a room is granted. Does no I/O.

Every way to make a room comes through `resolve`, so they all agree on the wall and the limits.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from sandroom.api.errors import (
    ForbiddenError,
    InvalidRequestError,
    LimitUnenforceableError,
    UnsupportedError,
)
from sandroom.api.limits import MOST_IN_MEMORY
from sandroom.api.specs import RoomSpec
from sandroom.api.tenants import ASK_OPERATOR, Tenant, TenantPolicy
from sandroom.api.units import format_size
from sandroom.rooms.record import RoomRecord
from sandroom.walls import catalog
from sandroom.walls.capabilities import Capabilities

if TYPE_CHECKING:
    from sandroom.storage.catalog import SnapshotRecord

# A workload's own values for the limits that a request leaves out, as numbers. None is unlimited.
Defaults = Mapping[str, Any]


def choose_wall(
    asked: str | None, default: Capabilities, policy: TenantPolicy | None
) -> Capabilities:
    """A tenant that may not use the default wall gets the first of its own that is stronger."""
    wall = default if asked is None else catalog.capabilities(asked)
    permitted = catalog.permitted_walls(policy)
    if wall.name in permitted:
        return wall
    if asked is None and default.runs_programs:
        for other in map(catalog.capabilities, permitted):
            if other.strength > default.strength:
                return other
    raise ForbiddenError(
        f"This tenant may not use the {wall.name} wall, only: {', '.join(permitted)}.", ASK_OPERATOR
    )


def _check_options(wall: Capabilities, spec: RoomSpec) -> None:
    for option in wall.unsupported_options:
        value = getattr(spec, option)
        if value is not False and value not in (None, (), {}):  # a seed of 0 is stated
            other = next(w for w in catalog.WALLS.values() if option not in w.unsupported_options)
            raise UnsupportedError(
                f"The {wall.name} wall has no {option}.", f"Use the {other.name} wall for that."
            )
    if not wall.writable_mounts and any(mount.writable for mount in spec.mounts):
        raise UnsupportedError(
            f"The {wall.name} wall has no writable mounts.",
            "Use copy_on_write=True and changes().apply(), or download().",
        )


def _default_for(origin: "SnapshotRecord | None", default: Capabilities) -> Capabilities:
    """A snapshot keeps its wall, except that one from the base wall moves to the default."""
    if origin and origin.wall != catalog.BASE.name:
        return catalog.capabilities(origin.wall)
    return default


def _fit_origin(
    spec: RoomSpec, origin: "SnapshotRecord", wall: Capabilities
) -> "tuple[RoomSpec, SnapshotRecord]":
    """Either drops the snapshot's checkpoint, or gives the room the shape that it needs."""
    is_from_isolate = bool(origin.memory)
    if wall.runs_programs == is_from_isolate:
        raise InvalidRequestError(
            f"A snapshot from the {origin.wall} wall cannot start on the {wall.name} wall.",
            "Leave wall= out.",
        )
    if not origin.checkpoint:
        return spec, origin
    if spec.files_only or wall.name != origin.wall:
        return spec, replace(origin, checkpoint=None)
    return origin.checkpoint.shape.applied_to(spec), origin


def _with_defaults(spec: RoomSpec, defaults: Defaults, policy: TenantPolicy | None) -> RoomSpec:
    unstated = {
        name: maximum for name, maximum in defaults.items() if getattr(spec.limits, name) is None
    }
    if policy:
        unstated = policy.under_ceilings(unstated)
    stated: dict[str, Any] = {name: maximum or "unlimited" for name, maximum in unstated.items()}
    return replace(spec, limits=replace(spec.limits, **stated))


def _place_files(record: RoomRecord, policy: TenantPolicy | None) -> RoomRecord:
    """Decides whether the room's files are in memory or on disk."""
    wall, size = record.wall, record.quota.disk
    asked = "disk" if record.spec.keep else record.spec.storage
    if asked == "disk" and not wall.has_disks:
        raise UnsupportedError(
            f"The {wall.name} wall holds its files in memory, and has no disk.",
            f"Leave storage= out, or use the {catalog.BASE.name} wall.",
        )
    most = policy.most_files_in_memory if policy else None
    may_use_memory = most is None or (size is not None and size <= most)
    is_large = size is None or size > MOST_IN_MEMORY
    on_disk = wall.has_disks and (asked == "disk" if asked else is_large)
    if asked == "memory" and most and not may_use_memory:
        raise ForbiddenError(
            f"This tenant's rooms may hold {format_size(most)} of files in memory.",
            "Lower limits.disk, or leave storage= out.",
        )
    return replace(record, on_disk=on_disk, needs_disk=asked == "disk", most_in_memory=most)


def resolve(
    room_id: str,
    tenant: Tenant,
    spec: RoomSpec,
    default_wall: Capabilities,
    origin: "SnapshotRecord | None" = None,
    defaults: Defaults | None = None,
) -> RoomRecord:
    """Gives the record of the room that `spec` asks for, or raises the reason why there is none.

    `origin` is the snapshot that the room starts from.
    """
    if spec.wall is None:
        default_wall = _default_for(origin, default_wall)
    wall = choose_wall(spec.wall, default_wall, tenant.policy)
    _check_options(wall, spec)
    contents = None
    if origin:
        spec, origin = _fit_origin(spec, origin, wall)
        contents = origin.checkpoint.base if origin.checkpoint else origin.contents
    if defaults:
        spec = _with_defaults(spec, defaults, tenant.policy)

    limits, quota = spec.limits, wall.resolve_limits(spec.limits)
    if quota.gas and not wall.counts_gas:
        raise LimitUnenforceableError("Only an isolate can count gas.", "Use limits.timeout.")
    if tenant.policy:
        limits = tenant.policy.fit_limits(limits, quota, counts_gas=wall.counts_gas)
        quota = wall.resolve_limits(limits)
    policy = tenant.policy
    record = RoomRecord(
        id=room_id,
        tenant=tenant.name,
        wall=wall,
        spec=replace(spec, wall=wall.name, limits=limits),
        quota=quota,
        contents=contents,
        origin=origin,
        operator_allow=policy.allow if policy and not policy.host_access else None,
    )
    return _place_files(record, tenant.policy)
