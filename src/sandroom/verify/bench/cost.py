"""What an accepted task costs. Each amount falls in exactly one part."""

import os
from collections.abc import Sequence
from contextlib import suppress

from msgspec import Struct

from sandroom.api.metering import GIB, RateCard
from sandroom.api.results import Usage
from sandroom.api.settings import Settings

SHARED = ("idle_pool", "storage", "control_plane", "maintenance")


class IdleResources(Struct, frozen=True):
    """What an installation keeps whether or not a task runs. None is unknown, as on a server."""

    spare_rooms: int | None = None
    stored_bytes: int | None = None


class Cost(Struct, frozen=True, kw_only=True):
    currency: str
    parts: dict[str, float]  # for the whole run; they add up to `total`
    total: float
    shared: float  # the parts that no one task causes
    per_accepted: float | None  # None if no task was accepted
    hours: float  # for which the shared parts are charged
    notes: list[str]


def stored_bytes(settings: Settings) -> int:
    """Returns the disk space that SANDROOM_HOME takes, without live rooms.

    Hard links count once.
    """
    sizes = {}
    for folder, folders, names in os.walk(settings.home):
        if folder == settings.home:
            folders[:] = set(folders) - {"runs", "disks"}
        for name in names:
            with suppress(OSError):
                status = os.lstat(os.path.join(folder, name))
                sizes[status.st_dev, status.st_ino] = status.st_blocks * 512
    return sum(sizes.values())


def price(
    card: RateCard,
    *,
    accepted: Sequence[Sequence[Usage]],
    failed: Sequence[Sequence[Usage]],
    tasks: int,
    seconds: float,
    idle: IdleResources,
) -> Cost:
    """Prices a run of `tasks` tasks that took `seconds` in all.

    `accepted` and `failed` have, for each attempt, the usage of each of its rooms.
    """

    def compute(attempts: Sequence[Sequence[Usage]]) -> float:
        return sum(card.room + card.for_time(room) for rooms in attempts for room in rooms)

    def network(attempts: Sequence[Sequence[Usage]]) -> float:
        return sum(card.for_network(room) for rooms in attempts for room in rooms)

    notes = []
    hours = tasks / card.tasks_per_hour if card.tasks_per_hour else seconds / 3600
    if not card.tasks_per_hour:
        notes.append("Shared parts assume that tasks never pause. Set tasks_per_hour in the card.")
    spare = card.spare_rooms if idle.spare_rooms is None else idle.spare_rooms
    stored = card.stored_gib if idle.stored_bytes is None else idle.stored_bytes / GIB
    for key, amount, rate in (
        ("spare_rooms", spare, card.idle_room_hour),
        ("stored_gib", stored, card.storage_gib_hour),
    ):
        if amount is None and rate:
            notes.append(f"A server's {key} cannot be seen, and counts as 0. Set it in the card.")
    parts = {
        "compute": compute(accepted),
        "idle_pool": (spare or 0) * card.idle_room_hour * hours,
        # A room's own files are in its memory, so compute has them already.
        "storage": (stored or 0) * card.storage_gib_hour * hours,
        "network": network(accepted),
        "control_plane": card.control_plane_hour * hours,
        "retries": compute(failed) + network(failed),
        "maintenance": card.maintenance_hour * hours,
    }
    total = sum(parts.values())
    return Cost(
        currency=card.currency,
        parts=parts,
        total=total,
        shared=sum(parts[name] for name in SHARED),
        per_accepted=total / len(accepted) if accepted else None,
        hours=hours,
        notes=notes,
    )
