"""Hands a restored room the processes and interpreters that the saved one had."""

from sandroom.engine.contexts import Contexts
from sandroom.engine.linux_room import LinuxRoom
from sandroom.engine.processes import Processes
from sandroom.model.checkpoints import Carried
from sandroom.walls.guest.chamber import GuestChamber


def describe(room: LinuxRoom, chamber: GuestChamber) -> Carried:
    return Carried(
        processes=room.part(Processes).carried(),
        runners=room.part(Contexts).carried(),
        spare_runner=chamber.runner.number if chamber.runner else 0,
        supplied=sorted(room.supplied),
    )


def adopt(room: LinuxRoom, chamber: GuestChamber, carried: Carried) -> None:
    """While it is frozen. A command that `exec` was waiting for runs on, unheard."""
    streams = chamber.carried
    room.supplied.update(carried.supplied)
    chamber.runner = streams.pop(carried.spare_runner, None)
    for process in carried.processes:
        if stream := streams.pop(process.stream, None):
            room.part(Processes).adopt(process, stream)
    for runner in carried.runners:
        room.part(Contexts).adopt(runner, streams.pop(runner.stream, None))
    while streams:
        streams.popitem()[1].end_input()
