"""Runs an image's ENTRYPOINT and CMD in a room, and waits for its HEALTHCHECK.

Each function takes the ImageConfig to go by, so a caller can override any part of the image's.
"""

import asyncio
import signal
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from sandroom.api.capture import Capture
from sandroom.api.diagnostics import logging_failure
from sandroom.api.errors import ImageError, InvalidRequestError, WaitTimeoutError
from sandroom.api.images import HealthCheck, ImageConfig
from sandroom.api.operations import rooms as ops
from sandroom.api.results import Result, describe_stop
from sandroom.api.settings import printable
from sandroom.images.health import HealthSchedule, probe_command
from sandroom.images.signals import signal_number
from sandroom.rooms.features import commands
from sandroom.rooms.features.processes import ENTRYPOINT, OutputBuffer, SpawnedProcess
from sandroom.rooms.linux_room import LinuxRoom
from sandroom.rooms.open_room import OpenLinuxRoom

_STOP_TIMEOUT = 10  # seconds, as for `docker stop`
_CLOSE_CHECK_SECONDS = 0.5
# The milliseconds for which a busy entrypoint is watched for an early exit.
_SETTLE_WITH_CHECK, _SETTLE_WITHOUT_CHECK = 50, 2000
_QUOTED_BYTES, _QUOTED_LINES = 64 << 10, 20


def has_command(config: ImageConfig) -> bool:
    return config.entrypoint not in ((), ("",)) or bool(config.cmd)


def command_of(config: ImageConfig) -> list[str]:
    """Gives ENTRYPOINT followed by CMD. As in Docker, [""] is no entrypoint."""
    if not has_command(config):
        raise InvalidRequestError(
            "entrypoint=True needs an image with an ENTRYPOINT or a CMD.",
            "Add one to its Dockerfile, or use room.spawn().",
        )
    return [*(() if config.entrypoint == ("",) else config.entrypoint), *config.cmd]


def _folder(room: LinuxRoom, config: ImageConfig) -> str | None:
    """With no WORKDIR, Docker starts in /, where the image's own RUN and COPY were too."""
    return "/" if room.config.own_system and not config.workdir else None


async def start(
    opened: OpenLinuxRoom,
    config: ImageConfig,
    *,
    pty: bool = False,
    stdin_open: bool = False,
    output: OutputBuffer | None = None,
) -> SpawnedProcess:
    """Starts the command, as the room's user and with its variables. It does not wait."""
    room, argv = opened.room, command_of(config)
    room.audit.record("entrypoint.started", command=argv)
    op = ops.Spawn(room=room.id, command=argv, cwd=_folder(room, config), pty=pty)
    process = opened.processes.get((await opened.processes.spawn(op, ENTRYPOINT, output)).id)
    if not (stdin_open or pty):  # as in Docker, a terminal's input never ends
        process.stream.end_input()
    return process


def _quoted(room: LinuxRoom, heading: str, output: bytes) -> str:
    text = output.decode(errors="replace")
    for secret in room.audit.hidden:
        text = text.replace(secret, "[redacted]")
    lines = [line[:1000] for line in text.splitlines() if line.strip()][-_QUOTED_LINES:]
    return printable("\n  ".join([f"\n{heading}", *lines])) if lines else ""


def last_lines(room: LinuxRoom, heading: str, output: OutputBuffer) -> str:
    """Quotes the end of a command's output, to follow an error's message. It may be empty."""
    pieces, _ = output.read(output.end - _QUOTED_BYTES)
    return _quoted(room, heading, b"".join(data for _, data in pieces))


def _failure(room: LinuxRoom, process: SpawnedProcess, cause: str, hint: str) -> ImageError:
    return ImageError(cause + last_lines(room, "The entrypoint printed:", process.output), hint)


def ending(result: Result) -> str:
    """Completes "The command ..."."""
    if result.stopped_by:
        return f"was stopped {describe_stop(result.stopped_by)}"
    return f"exited with code {result.exit_code}"


async def probe(room: LinuxRoom, config: ImageConfig, argv: list[str], timeout: float) -> Result:
    """Runs a health check once."""
    op = ops.Exec(room=room.id, command=argv, cwd=_folder(room, config))
    payload, cwd = await commands.command_payload(room, op)
    return await commands.run_to_end(room, payload, cwd, b"", Capture(_QUOTED_BYTES), timeout)


def describe_probe(room: LinuxRoom, result: Result, timeout: float) -> str:
    """Says how a health check failed, and quotes its output."""
    how = f"took over {timeout:g} s" if result.stopped_by == "timeout" else ending(result)
    printed = _quoted(room, "The check printed:", result.stdout_bytes + result.stderr_bytes)
    return f"The last check {how}.{printed}"


async def first_verdict(
    room: LinuxRoom, config: ImageConfig, argv: list[str], check: HealthCheck
) -> str | None:
    """Probes until the room is healthy, and then returns None; or else says why it is not."""
    schedule, began = HealthSchedule(check), time.monotonic()
    while True:
        started = time.monotonic() - began
        result = await probe(room, config, argv, schedule.timeout)
        if result.ok:
            return None
        if (pause := schedule.after_failure(started, time.monotonic() - began)) is None:
            break
        await asyncio.sleep(pause)
    return describe_probe(room, result, schedule.timeout)


async def _watch_health(
    room: LinuxRoom, process: SpawnedProcess, config: ImageConfig, argv: list[str]
) -> None:
    """Returns when the room is healthy, or its entrypoint has ended."""
    assert config.healthcheck
    verdict = asyncio.create_task(first_verdict(room, config, argv, config.healthcheck))
    ended = asyncio.create_task(process.stream.until())
    try:
        # Closing a room does not end the calls of an instance that is not installed yet.
        while not (verdict.done() or ended.done() or room.why_closed):
            await asyncio.wait(
                [verdict, ended], timeout=_CLOSE_CHECK_SECONDS, return_when=asyncio.FIRST_COMPLETED
            )
    finally:
        verdict.cancel()
        ended.cancel()
        await asyncio.gather(verdict, ended, return_exceptions=True)
    if room.why_closed:
        raise room.why_closed
    if not process.stream.ended and (cause := verdict.result()):
        hint = "Give it longer with HEALTHCHECK --start-period, or more of limits.cpus or memory."
        raise _failure(room, process, f"The image's HEALTHCHECK kept failing. {cause}", hint)


async def settle(room: LinuxRoom, process: SpawnedProcess, *, has_check: bool) -> None:
    """Returns once a command that fails as it starts would have done so."""
    most = _SETTLE_WITH_CHECK if has_check else _SETTLE_WITHOUT_CHECK
    await commands.call_helper(room, room.exec_defaults.user, "settle", "/", most)
    await process.stream.sync()


async def until_ready(room: LinuxRoom, process: SpawnedProcess, config: ImageConfig) -> None:
    """Waits for the health check, if there is one, and raises if the entrypoint has failed.

    With no check, an entrypoint that has done its work and exited with 0 has not failed.
    """
    check = probe_command(config)
    await settle(room, process, has_check=bool(check))
    if check:
        await _watch_health(room, process, config, check)
    if process.stream.ended and (check or process.stream.exit_code):
        when = "before it was healthy" if check else "as it started"
        cause = f"The image's entrypoint {ending(await process.wait(None))} {when}."
        raise _failure(room, process, cause, "To look around, start the room without entrypoint=.")


async def run(opened: OpenLinuxRoom, config: ImageConfig) -> None:
    """Starts the entrypoint, and returns when it is ready."""
    await until_ready(opened.room, await start(opened, config), config)


async def ask_to_stop(process: SpawnedProcess, config: ImageConfig, timeout: float) -> None:
    """Sends the stop signal, and waits for the command to end, for `timeout` at most."""
    process.signal(signal_number(config.stop_signal) or signal.SIGTERM)
    with suppress(WaitTimeoutError):
        await process.wait(timeout)


@asynccontextmanager
async def stopped(opened: OpenLinuxRoom, config: ImageConfig) -> AsyncIterator[None]:
    """Lets the entrypoint write out its data, before a block that saves only the room's files.

    If the block fails, the room runs on, and so the entrypoint starts again.
    """
    was_running = opened.processes.is_running(ENTRYPOINT)
    if was_running:
        await ask_to_stop(opened.processes.get(ENTRYPOINT), config, _STOP_TIMEOUT)
    try:
        yield
    except Exception:
        if was_running and not (opened.room.why_closed or opened.processes.is_running(ENTRYPOINT)):
            with logging_failure(f"Starting the entrypoint of room {opened.room.id} again"):
                await start(opened, config)
        raise
