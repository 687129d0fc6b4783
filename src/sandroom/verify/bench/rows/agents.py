"""The contenders of the rows for coding agents. No model is called."""

import time
from collections.abc import Callable
from functools import partial

from sandroom import Agent
from sandroom.verify.bench.rows.work import Work, expect

PROGRAMS = {"claude-code": "claude", "codex": "codex", "opencode": "opencode"}


def _agent(name: str) -> Agent:
    return Agent(name, api_key="made-up", base_url="http://127.0.0.1:9")


def _ready(name: str, command: list[str]) -> Work:
    def work() -> float:
        started = time.perf_counter()
        with _agent(name) as agent:
            expect(agent.init().exec(command).ok)
            return time.perf_counter() - started

    yield work


def _version(name: str) -> Work:
    """In a room that is up already, so that the CLI never runs outside one."""
    with _agent(name) as agent:
        yield lambda: expect(agent.version in agent.exec([PROGRAMS[name], "--version"]).stdout)


def __getattr__(contender: str) -> Callable[[], Work]:
    """PROGRAM_room, PROGRAM_room_and_version and PROGRAM_version, for each agent."""
    for name, program in PROGRAMS.items():
        if contender == f"{program}_room":
            return partial(_ready, name, ["/usr/bin/true"])
        if contender == f"{program}_room_and_version":
            return partial(_ready, name, [program, "--version"])
        if contender == f"{program}_version":
            return partial(_version, name)
    raise AttributeError(contender)
