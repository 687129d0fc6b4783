"""Hands a restored room the processes and interpreters that the saved one had."""

from sandroom.api.checkpoints import HostState
from sandroom.rooms.open_room import OpenLinuxRoom
from sandroom.walls.jail.instance import GuestInstance


def save_host_state(opened: OpenLinuxRoom, instance: GuestInstance) -> HostState:
    egress = opened.room.identity.egress
    return HostState(
        placeholders=egress.vault.accepted() if egress else {},
        processes=opened.processes.saved_state(),
        ran_entrypoint=opened.processes.ran_entrypoint,
        runners=opened.contexts.saved_state(),
        spare_runner=instance.runner.number if instance.runner else 0,
        injected_files=sorted(opened.room.injected_files),
    )


def adopt_host_state(opened: OpenLinuxRoom, instance: GuestInstance, host_state: HostState) -> None:
    """Reattaches the streams of a restored room, which must still be frozen.

    A command that `exec` was waiting for runs on, and its output is dropped.
    """
    streams = instance.restored_streams
    opened.room.injected_files.update(host_state.injected_files)
    instance.runner = streams.pop(host_state.spare_runner, None)
    opened.processes.ran_entrypoint = host_state.ran_entrypoint
    for process in host_state.processes:
        if stream := streams.pop(process.stream, None):
            opened.processes.adopt(process, stream)
    for runner in host_state.runners:
        opened.contexts.adopt(runner, streams)
    while streams:
        streams.popitem()[1].end_input()
