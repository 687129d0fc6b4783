"""Applies the part of a room's RuntimeOptions that comes after its start, and before its code."""

from sandroom.api.errors import InvalidRequestError, UnsupportedError
from sandroom.api.settings import printable
from sandroom.api.specs import PRIVATE_FOLDER, Network
from sandroom.rooms.doors.injected_files import inject_together
from sandroom.rooms.linux_room import LinuxRoom
from sandroom.rooms.open_room import OpenLinuxRoom
from sandroom.rooms.record import RoomRecord
from sandroom.walls import catalog
from sandroom.walls.mount_errors import MOUNT_REMEDY
from sandroom.walls.options import RuntimeOptions, Steps, placing_steps, targets


def check(record: RoomRecord, options: RuntimeOptions) -> None:
    """Raises unless the room can have all of the options."""
    wall, remedy = record.wall, f"Use the {catalog.BASE.name} wall."
    if options.changes_mounts and not wall.has_volumes:
        raise UnsupportedError(
            f"The {wall.name} wall has no volumes, binds, tmpfs, shm_size or read_only.", remedy
        )
    if options.sysctls and not wall.shares_kernel:
        raise UnsupportedError(f"The {wall.name} wall has no sysctls.", remedy)
    # A template's interpreters are not roomd's children, and have another system call filter.
    if record.spec.preload and not options.has_only_names:
        raise UnsupportedError("preload= cannot go with a service's volumes or settings.")
    covering = tuple(f"{target}/" for target in targets(options))
    for mount in record.spec.mounts:
        if mount not in options.binds and f"{mount.target}/".startswith(covering):
            raise InvalidRequestError(
                f"A volume, bind or tmpfs would hide the mount at {mount.target}.",
                "Mount it somewhere else.",
            )


def hosts_file(options: RuntimeOptions, own_address: str) -> str:
    lines = ["127.0.0.1 localhost sandroom", "::1 localhost"]
    lines += [f"{address} {name}" for name, address in options.hosts]
    if options.hostname not in ("", "localhost"):
        lines.append(f"{own_address} {options.hostname}")
    return "\n".join([*lines, ""])


async def _change_mounts(room: LinuxRoom, steps: Steps) -> None:
    try:
        await room.instance.change_mounts(steps)
    except OSError as error:
        if room.instance.connection.failure:
            raise room.instance.connection.failure from None
        step, _, cause = str(error).rpartition(": ")
        target = step.partition(": place ")[2].partition(" ")[2]
        what = f"Nothing can be mounted at {target}" if target else f"A mount failed ({step})"
        raise InvalidRequestError(printable(f"{what}: {cause}."), MOUNT_REMEDY) from None


async def set_up(room: LinuxRoom, options: RuntimeOptions) -> None:
    """Writes the room's names, and moves its mounts to their targets."""
    if options.hostname or options.hosts:
        member = room.identity.record.member
        files = {"hosts": hosts_file(options, member.address if member else "127.0.0.1").encode()}
        if options.hostname:
            files["hostname"] = f"{options.hostname}\n".encode()
        await inject_together(room, "/etc", files)
    if steps := placing_steps(options):
        await _change_mounts(room, steps)


async def make_root_read_only(opened: OpenLinuxRoom) -> None:
    """Call it once the room's doors are open, since those write files."""
    room = opened.room
    if not (room.spec.network or room.spec.secrets):
        # The proxy's certificates have to be there in case a network is opened later.
        await opened.network.set_network(Network())
    overlays, config = ["/"], room.config
    if room.record.wall.own_kernel:
        overlays += [PRIVATE_FOLDER] if config.on_disk else []
    elif config.system_layer:
        overlays.append("/usr")
    await _change_mounts(room, [word for path in overlays for word in ("read-only", path)])
