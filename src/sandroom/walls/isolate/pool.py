"""Keeps a few machines of closed isolates for the next ones.

To map a new memory, fault its pages in and unmap it takes several times as long as to reset one.
"""

import functools
from collections import deque

from sandroom.walls.isolate.machine import Machine, Program

_MOST_IDLE = 4


@functools.cache
def _idle(program: Program) -> deque[Machine]:
    """A deque's operations are atomic, so os.fork inherits no lock."""
    return deque(maxlen=_MOST_IDLE)


def take(program: Program) -> Machine:
    """Returns a machine that no code can tell from a new one."""
    try:
        return _idle(program).pop()
    except IndexError:
        return Machine(program)


def give_back(machine: Machine) -> None:
    """Resets the machine or closes it. The caller must have given up its reference already.

    Only this installation's guest is known to keep no state outside its memory between two calls.
    """
    idle = _idle(machine.program)
    if machine.program.code is None and len(idle) < _MOST_IDLE and machine.reset():
        idle.append(machine)
    else:
        machine.close()
