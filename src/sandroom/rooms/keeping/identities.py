"""Converts between a room's identity and what a kept room's record says of it."""

import copy
import time

from msgspec.structs import replace

from sandroom.api.errors import ImageError, InvalidRequestError
from sandroom.api.results import RoomInfo
from sandroom.api.specs import MissingFunction, MissingSecret, RoomSpec
from sandroom.api.stored_rooms import KeptRoom
from sandroom.rooms.managed_room import ManagedRoom
from sandroom.rooms.snapshots.capturing import refuse_secrets
from sandroom.storage.catalog import StoredRoom


def refuse_secrets_in(spec: RoomSpec) -> None:
    """Raises if the record of a room with this spec would hold a secret's value."""
    text = "\0".join((*spec.env.values(), *spec.labels.values(), *spec.packages))
    try:
        refuse_secrets(text.encode(errors="replace"), [s.value for s in spec.secrets.values()])
    except ImageError:
        raise InvalidRequestError(
            "A kept room's env, labels and packages are stored, and one holds a secret's value.",
            "Pass it only in secrets=.",
        ) from None


def identity_of(room: ManagedRoom) -> KeptRoom:
    spec, egress = room.spec, room.egress
    return KeptRoom(
        generation=room.generation,
        spec=replace(spec, secrets={}, functions={}),
        quota=room.quota,
        enforced=room.enforced,
        origin=room.origin,
        lifetime=room.lifetime,
        expires=room.expires,
        usage=room.meter.usage,
        mount_sources=room.mount_sources,
        exposed=dict(room.exposed),
        secret_hosts={name: tuple(secret.hosts) for name, secret in spec.secrets.items()},
        placeholders=dict(egress.vault.placeholders) if egress else {},
        addresses=dict(egress.addresses.names) if egress else {},
        requests=egress.requests if egress else 0,
        network_bytes=egress.bytes if egress else 0,
        max_calls={name: granted.max_calls for name, granted in spec.functions.items()},
        function_calls=dict(room.function_calls),
        need_approval=[name for name, granted in spec.functions.items() if granted.approval],
        revisions=dict(room.revisions),
        previews=dict(room.previews),
        sleeps_at=room.sleeps_at,
        workload=copy.deepcopy(room.workload),
        is_served=bool(room.policy),
        move=room.move,
    )


def spec_of(kept: KeptRoom) -> RoomSpec:
    """Gives the room's spec, with stand-ins for what has to be given again."""
    return replace(
        kept.spec,
        secrets={name: MissingSecret("", hosts) for name, hosts in kept.secret_hosts.items()},
        functions={
            name: MissingFunction(_not_given, budget, approval=name in kept.need_approval)
            for name, budget in kept.max_calls.items()
        },
    )


def _not_given() -> None:
    raise AssertionError("A call to a missing function is refused before it gets here.")


def take_on(room: ManagedRoom, record: StoredRoom) -> None:
    """Gives a room that this process has just made the identity in a record."""
    kept = record.kept
    assert kept
    room.is_kept = True
    room.created, room.enforced, room.origin = record.created, kept.enforced, kept.origin
    room.mount_sources, room.exposed = kept.mount_sources, dict(kept.exposed)
    room.function_calls.update(kept.function_calls)
    room.revisions.update(kept.revisions)
    room.previews, room.move = dict(kept.previews), kept.move
    room.workload = copy.deepcopy(kept.workload)
    if kept.sleeps_at and (seconds := kept.sleeps_at - time.time()) > 0:
        room.sleep_after(seconds)
    room.meter.carry_on_from(kept.usage)
    if kept.placeholders or kept.addresses or kept.requests or kept.network_bytes:
        from sandroom.rooms.doors.network import egress_of

        egress = egress_of(room)
        egress.vault.placeholders.update(kept.placeholders)
        egress.addresses.adopt(kept.addresses)
        egress.requests, egress.bytes = kept.requests, kept.network_bytes
    room.set_lifetime(kept.lifetime, kept.expires)
    room.renew_lease()  # its client could not, while no server held the room


def describe(record: StoredRoom, *, is_held: bool) -> RoomInfo:
    """Describes a kept room that this process does not hold."""
    kept = record.kept
    assert kept
    ports = {"ports": sorted(kept.exposed)} if kept.exposed else {}
    return RoomInfo(
        id=record.name,
        state="running" if is_held else "sleeping",
        enforced=kept.enforced,
        origin=kept.origin,
        created=record.created,
        expires=kept.expires,
        labels=kept.spec.labels,
        doors=spec_of(kept).doors() | ports,
        kept=kept.spec.keep,
        lease=kept.spec.lease_seconds,
        revisions=kept.revisions,
    )
