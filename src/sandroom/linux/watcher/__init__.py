"""The watcher: a process that enforces memory and CPU limits where there is no cgroup.

One serves all the rooms of its owner. It is a process of its own, so that it works while the owner
is busy or suspended, and so that it can enter the user namespace that holds the rooms. There it may
inspect all of their processes, whichever user they run as. It uses only the standard library.

This module holds the messages between the two. walls/container/watcher.py is the owner's end.
"""

import struct

# The action, the room's number, the id of its first process, its memory and its CPUs (0: no limit).
REQUEST = struct.Struct("=BQIQd")
WATCH, WATCH_GVISOR, EXPECT_ACTIVITY = range(3)
# The number of a room in which a process is about to be killed. The first message is READY.
REPORT = struct.Struct("=Q")
READY = 0
