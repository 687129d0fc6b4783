"""A template serves many rooms, so no room may harm it, and a broken one is replaced."""

import os
import signal

import pytest
from support import host_processes, make_wheel

import sandroom
from sandroom import Limits, Room
from sandroom.verify import host
from sandroom.walls.container import template

# The handler runs in the parent of each fork. Only a room has a /proc.
CANARY = """
import ctypes, os, sys, threading
BALLAST, ENTERED = b"1" * (40 << 20), []
handler = ctypes.CFUNCTYPE(None)(lambda: ENTERED.append(os.path.exists("/proc/self")))
ctypes.CDLL(None)["__register_atfork"](None, handler, None, None)
if "threading" in sys.argv:
    threading.Thread(target=threading.Event().wait, daemon=True).start()
"""


def test_its_memory_enters_no_room_if_it_has_threads_or_is_too_large(tmp_path):
    wheel = make_wheel(tmp_path, name := f"entering{os.getpid()}", CANARY)

    def has_entered(module, memory):
        """A room's interpreter has what the forks for earlier rooms left in the template."""
        for _ in range(2):
            with Room(
                packages=[wheel], preload=[name, module], limits=Limits(memory=memory)
            ) as room:
                entered = room.run(f"import {name}; any({name}.ENTERED)").value
        return entered

    assert has_entered("os", "1GiB") is True
    assert has_entered("threading", "1GiB") is False
    assert has_entered("sys", "80MiB") is False


def test_a_module_may_ignore_its_children(tmp_path):
    code = "import signal; signal.signal(signal.SIGCHLD, signal.SIG_IGN)"
    wheel = make_wheel(tmp_path, name := f"childless{os.getpid()}", code)
    with Room(packages=[wheel], preload=[name]) as room:
        assert room.run("1").value == 1


def test_one_that_hangs_is_replaced(monkeypatch):
    modules = ["xml.dom.pulldom"]  # no other test preloads this
    with Room(preload=modules) as first:
        ours = {*host_processes(modules[0])} & {*host.descendants(os.getpid())}
        os.kill(min(ours, key=depth), signal.SIGSTOP)
        with monkeypatch.context() as patch:
            patch.setattr(template, "_FORK_TIMEOUT", 0.1)
            with pytest.raises(sandroom.PackageError, match="did not fork"):
                Room(preload=modules, limits=Limits(disk="65MiB"))  # so that the pool stays out
        with Room(preload=modules, limits=Limits(disk="66MiB")) as third:
            assert third.run("1").value == first.run("1").value == 1


def depth(pid):
    """Counts a process's PID namespaces. An interpreter has one more than its template."""
    with open(f"/proc/{pid}/status") as status:
        return next(len(line.split()) for line in status if line.startswith("NSpid"))
