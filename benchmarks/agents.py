"""The contenders of the rows for coding agents. No model is called."""

import time

from work import Work, expect

PROGRAMS = {"claude-code": "claude", "codex": "codex", "opencode": "opencode"}


def _agent(name: str):
    from sandroom import Agent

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


def _contenders(name: str, program: str) -> dict[str, object]:
    return {
        f"{program}_room": lambda: _ready(name, ["/usr/bin/true"]),
        f"{program}_room_and_version": lambda: _ready(name, [program, "--version"]),
        f"{program}_version": lambda: _version(name),
    }


CONTENDERS = {k: v for pair in PROGRAMS.items() for k, v in _contenders(*pair).items()}
