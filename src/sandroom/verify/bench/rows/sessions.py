"""The contenders of the rows for sessions. Each gives a session and `exec` the same string."""

from sandroom import Room
from sandroom.verify.bench.rows.work import TRUE, Work, expect


def _in_session(command: str) -> Work:
    with Room() as room, room.session() as shell:
        yield lambda: expect(shell.exec(command).ok)


def _by_exec(command: str) -> Work:
    with Room() as room:
        yield lambda: expect(room.exec(command).ok)


def builtin_in_session() -> Work:
    yield from _in_session("pwd")


def builtin_by_exec() -> Work:
    yield from _by_exec("pwd")


def program_in_session() -> Work:
    yield from _in_session(TRUE)


def program_by_exec() -> Work:
    yield from _by_exec(TRUE)
