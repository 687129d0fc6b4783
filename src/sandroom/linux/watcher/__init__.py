"""The watcher: a process that enforces soft disk quotas, and memory and CPU without a cgroup.

One serves all the rooms of its owner. It is a process of its own, so that it works while the owner
is busy or suspended, and so that it can enter the user namespace that holds the rooms. There it may
inspect all of their processes, whichever user they run as. It uses only the standard library.

This module holds the messages between the two. walls/container/watcher.py is the owner's end.
"""

import struct

# Where the launcher mounts each tmpfs that a room has asked for.
TMPFS_MOUNTS = "/tmp/tmpfs"
# The action, the room's number, the id of its first process, its memory and its CPUs (0: no limit).
# For a room on disk: the disk's name, its soft quota (0: it has a hard one), and the reserve.
REQUEST = struct.Struct("=BQIQd17pQQ")
WATCH, WATCH_GVISOR, WATCH_VM, EXPECT_ACTIVITY, MEASURE_DISK, SET_QUOTA = range(6)
# What happened, and in which room. The first message is READY. A kill is reported beforehand.
REPORT = struct.Struct("=QQ")
READY, MEMORY_KILLED, DISK_STOPPED, DISK_MEASURED, DISK_LOST = range(5)
