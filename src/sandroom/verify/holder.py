"""A program that holds rooms, so that the verifier can watch it close one, and then kill it.

It prints a line after each step, and waits for a line on stdin before it takes the next.
"""

import sys

from msgspec.structs import replace

from sandroom.api.limits import Limits
from sandroom.api.specs import Function
from sandroom.sdk.handles.room import Room
from sandroom.sdk.policy import Policy
from sandroom.verify.subject import Subject


def _step(line: str) -> None:
    print(line, flush=True)
    sys.stdin.readline()


def hold(wall: str, policy_file: str, disk: str = "") -> None:
    """With `disk`, the rooms are on disks of that size."""
    policy = Policy.load(policy_file, inert=True) if policy_file else Policy()
    subject = Subject(wall, policy, None)
    options = subject.room_options(doors=False)
    if disk:
        options["limits"] = replace(options.get("limits") or Limits(), disk=disk)
        options["storage"] = "disk"
    options["preload"] = []  # a template is kept for a while, by design
    options["functions"] = {"wait": Function(lambda: _step(room.id))}
    with Room(**options) as room:
        if subject.capabilities.runs_programs:
            room.exec("setsid sleep 600 >/dev/null 2>&1 &")
        room.run("1")
        _step(room.id)
    _step("closed")
    with Room(**options) as room:
        room.run("host.wait()", timeout=600)


if __name__ == "__main__":
    hold(*sys.argv[1:])
