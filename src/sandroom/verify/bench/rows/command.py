"""The contenders of the row for a whole process that runs one command."""

import sys

from sandroom.verify.bench.rows.rooms import bubblewrap_command
from sandroom.verify.bench.rows.work import Work, run

SCRIPT = """
from sandroom import Room
with Room() as room:
    assert room.exec(["true"]).ok
"""
# What any Python with these libraries must do, with the command line's savings at start and exit.
FLOOR = """
import gc
gc.disable()
import asyncio, click, msgspec, os, subprocess, sys
os._exit(subprocess.call(sys.argv[1:]))
"""


def _python(*arguments: object) -> Work:
    yield lambda: run(sys.executable, "-P", *arguments)


def sandroom_command() -> Work:
    yield from _python("-m", "sandroom", "exec", "--", "true")


def sandroom_script() -> Work:
    yield from _python("-c", SCRIPT)


def python_with_imports() -> Work:
    yield from _python("-c", "import asyncio, msgspec")


def libraries_and_bubblewrap() -> Work:
    yield from _python("-c", FLOOR, *bubblewrap_command())
