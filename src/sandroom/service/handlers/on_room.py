"""Handlers that work on a room whether or not it has an instance."""

from contextlib import suppress

from msgspec.structs import replace

from sandroom.api.errors import NotFoundError, RoomClosedError
from sandroom.api.operations import rooms as ops
from sandroom.api.results import ExposedPort, ProcessInfo, RoomInfo, UsageSample
from sandroom.api.specs import MissingSecret, RoomSpec, Secret, check_secret_name
from sandroom.api.units import parse_seconds
from sandroom.rooms.managed_room import ManagedRoom
from sandroom.rooms.open_room import OpenLinuxRoom
from sandroom.service.handler import handles


@handles(ops.SetLifetime, on_room=True)
async def set_lifetime(room: ManagedRoom, op: ops.SetLifetime) -> RoomInfo:
    room.set_lifetime(parse_seconds("lifetime", op.lifetime))
    return room.info


@handles(ops.SetLabels, on_room=True)
async def set_labels(room: ManagedRoom, op: ops.SetLabels) -> RoomInfo:
    merged = {**room.spec.labels, **op.labels}
    checked = RoomSpec(labels={name: text for name, text in merged.items() if text is not None})
    spec = replace(room.spec, labels=checked.labels)
    if room.is_kept:
        from sandroom.rooms.keeping.identities import refuse_secrets_in

        refuse_secrets_in(spec)
    room.spec = spec
    room.audit.record_labels(spec.labels)
    return room.info


@handles(ops.ListSamples, on_room=True)
async def list_samples(room: ManagedRoom, op: ops.ListSamples) -> list[UsageSample]:
    if room.opened:
        await room.opened.room.update_usage()
    return room.meter.samples()


@handles(ops.ListProcesses, on_room=True)
async def list_processes(room: ManagedRoom, op: ops.ListProcesses) -> list[ProcessInfo]:
    if not (room.opened or room.spec.entrypoint or (room.stored and room.stored.has_processes)):
        return []
    opened = await room.started()
    assert isinstance(opened, OpenLinuxRoom)
    return opened.processes.describe(detailed=op.detailed)


@handles(ops.StopWatch, on_room=True)
async def stop_watch(room: ManagedRoom, op: ops.StopWatch) -> None:
    if room.opened:
        room.opened.watches.stop(op.watch)


def change_secret(room: ManagedRoom, name: str, secret: Secret | None) -> None:
    """Adds or rotates a secret, or revokes it with None."""
    from sandroom.rooms.doors.network import egress_of, put_secret

    check_secret_name(name)
    secrets = dict(room.spec.secrets)
    if secret:
        room.audit.record("secret.set", name=name, hosts=secret.hosts)
        secrets[name] = secret
    elif name in egress_of(room).vault.placeholders:  # it has such a secret, or once had
        room.audit.record_end("secret.revoked", name=name)
        secrets.pop(name, None)
    else:
        raise NotFoundError(f"The room has no secret {name!r}.", "Check the name.")
    placeholder = put_secret(room, name, secret)
    if secret and room.opened:
        room.opened.room.env[name] = placeholder
    env = {key: value for key, value in room.spec.env.items() if key != name}
    room.spec = replace(room.spec, secrets=secrets, env=env)


@handles(ops.SetSecret, on_room=True)
async def set_secret(room: ManagedRoom, op: ops.SetSecret) -> None:
    change_secret(room, op.name, op.secret)
    room.revisions[op.name] += 1
    if op.secret and room.spec.network and isinstance(room.opened, OpenLinuxRoom):
        with suppress(RoomClosedError):  # the room's next instance does it as it starts
            await room.opened.network.install_ca_for_java()


def _still_current(
    room: ManagedRoom, op: ops.ConnectRoom, revisions: dict[str, int]
) -> ops.ConnectRoom:
    """Leaves out what would undo another caller's rotation or revocation."""

    def is_current(name: str) -> bool:
        return revisions.get(name, 0) == room.revisions[name]

    missing = {name for name, had in room.spec.secrets.items() if isinstance(had, MissingSecret)}
    secrets = {n: given for n, given in op.secrets.items() if is_current(n) and n in missing}
    functions = {n: given for n, given in op.functions.items() if is_current(n)}
    return replace(op, secrets=secrets, functions=functions)


@handles(ops.ConnectRoom, on_room=True)
async def connect(room: ManagedRoom, op: ops.ConnectRoom) -> RoomInfo:
    if op.if_revisions is not None:
        op = _still_current(room, op, op.if_revisions)
    functions = dict(room.spec.functions)
    for name, given in op.functions.items():
        if name not in functions:
            raise NotFoundError(
                f"The room was not made with a host function {name!r:.80}.",
                f"It has: {', '.join(functions) or 'none'}.",
            )
        budget = functions[name].max_calls if given.max_calls is None else given.max_calls
        approval = given.approval or functions[name].approval
        functions[name] = replace(given, max_calls=budget, approval=approval)
    checked = RoomSpec(functions=functions, secrets=op.secrets)
    for name, secret in checked.secrets.items():
        change_secret(room, name, secret)
    room.spec = replace(room.spec, functions=functions)
    if op.if_revisions is None:
        room.revisions.update({*op.secrets, *op.functions})
    return room.info


@handles(ops.Expose, on_room=True)
async def expose(room: ManagedRoom, op: ops.Expose) -> str:
    return await room.ports.expose(op.port)


@handles(ops.ListPorts, on_room=True)
async def list_ports(room: ManagedRoom, op: ops.ListPorts) -> list[ExposedPort]:
    return [ExposedPort(port, url) for port, url in sorted(room.ports.urls().items())]


@handles(ops.Unexpose, on_room=True)
async def unexpose(room: ManagedRoom, op: ops.Unexpose) -> None:
    room.exposed.pop(op.port, None)
    await room.ports.unexpose(op.port)
