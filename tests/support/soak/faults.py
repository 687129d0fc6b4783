"""The faults. Each leaves a server running, on a disk that has space."""

import time

from support.soak.excuses import FULL_DISK, KILL, RESTART

FAULTS = {}  # each function, and what it does to the server


def fault(*does):
    def register(function):
        FAULTS[function] = set(does)
        return function

    return register


def schedule(random, count):
    """Gives every fault once, in a random order, before any comes again."""
    chosen = []
    while len(chosen) < count:
        chosen += random.sample([*FAULTS], len(FAULTS))
    return chosen[:count]


@fault(RESTART)
def restart(server, filler, random):
    server.stop()
    server.start()


@fault(KILL)
def kill(server, filler, random):
    server.kill()
    server.start()


@fault(RESTART, KILL)
def kill_while_stopping(server, filler, random):
    server.process.terminate()
    time.sleep(random.uniform(0, 1.5))
    kill(server, filler, random)


@fault(KILL)
def kill_while_starting(server, filler, random):
    kill(server, filler, random)
    time.sleep(random.uniform(0.3, 1.5))
    kill(server, filler, random)


@fault(FULL_DISK)
def full_disk(server, filler, random):
    filler.keep_full(random.uniform(2, 7))  # a file system writes its journal every 5 seconds
    filler.free()


@fault(FULL_DISK, RESTART)
def restart_on_full_disk(server, filler, random):
    filler.keep_full(random.uniform(0.1, 2))
    try:
        server.stop()
    finally:
        filler.free()
    server.start()


@fault(FULL_DISK, KILL)
def kill_on_full_disk(server, filler, random):
    filler.keep_full(random.uniform(0.1, 2))
    server.kill()
    time.sleep(0.3)  # the kernel unmounts the rooms' disks, with no space to write them to
    filler.free()
    server.start()
