"""Whether a caller may ask for an operation. `rooms.resolve` applies ceilings and walls."""

from typing import Any, TypeVar

from msgspec.structs import replace

from sandroom.api.errors import ForbiddenError, InvalidRequestError
from sandroom.api.operations import rooms as ops
from sandroom.api.operations.base import Operation
from sandroom.api.specs import PRIVATE_FOLDER, RoomSpec
from sandroom.api.tenants import OPERATOR, TenantPolicy
from sandroom.service.handler import Caller

Op = TypeVar("Op", bound=Operation[Any])


def need_scope(caller: Caller, scope: str) -> None:
    if caller.scopes is not None and scope not in caller.scopes:
        raise ForbiddenError(f"This needs the {scope!r} scope.")


def _check_spec(caller: Caller, policy: TenantPolicy, spec: RoomSpec) -> None:
    from sandroom.images.package_layers import is_local

    if spec.network or spec.secrets or spec.mounts or spec.functions:
        need_scope(caller, "doors")
    if spec.databases:
        need_scope(caller, "databases")
    if spec.snapshot is not None:
        need_scope(caller, "snapshots")
    if spec.entrypoint:
        need_scope(caller, "exec")
    if spec.sudo is True:  # "sudoers" is checked once the image has been read
        policy.check_sudo()
    if spec.network:
        policy.check_network(spec.network)
    for mount in spec.mounts:
        policy.check_host_path(mount.source, writable=mount.writable)
    for package in map(str.strip, spec.packages):
        if is_local(package):
            policy.check_host_path(package)
        else:
            policy.check_registries()


def check_on_room(caller: Caller, op: Operation[Any], spec: RoomSpec) -> None:
    """Makes the checks that depend on the doors that the room already has."""
    if not (policy := caller.policy):
        return
    if isinstance(op, ops.ForkRoom):  # the policy may have narrowed since the room started
        mounts = tuple(m for m in spec.mounts if not m.target.startswith(f"{PRIVATE_FOLDER}/"))
        _check_spec(caller, policy, replace(spec, mounts=mounts, packages=(), snapshot=None))
    elif isinstance(op, ops.SettleChanges) and op.action == "apply":
        for mount in (mount for mount in spec.mounts if mount.copy_on_write):
            policy.check_host_path(mount.source, writable=True)


def authorised(caller: Caller, op: Op) -> Op:
    """Raises unless the caller may ask for the operation.

    Returns it with "unlimited" times lowered to the tenant's ceilings.
    """
    need_scope(caller, op.scope)
    spec = getattr(op, "spec", None)
    if spec and spec.keep and not isinstance(op, ops.CreateRoom):
        raise InvalidRequestError("Only a plain room can be kept.", "Leave keep out.")
    if isinstance(op, ops.RunOnce) and op.spec.lease is not None:
        raise InvalidRequestError("This call closes its own room.", "Leave lease out.")
    if isinstance(op, ops.ConnectRoom) and (op.secrets or op.functions):
        need_scope(caller, "doors")
    if getattr(op, "stream_approvals", False):
        need_scope(caller, "approvals")
    if not (policy := caller.policy):
        return op
    if isinstance(spec, RoomSpec):
        _check_spec(caller, policy, spec)
    if getattr(op, "all_tenants", False):
        need_scope(caller, OPERATOR)
    if isinstance(op, ops.SetNetwork):
        policy.check_network(op.network)
    if op.waits_freely:
        return op
    for name in ("timeout", "lifetime"):
        if (stated := getattr(op, name, None)) is not None:
            op = replace(op, **{name: policy.fit_seconds(name, stated)})
    return op
