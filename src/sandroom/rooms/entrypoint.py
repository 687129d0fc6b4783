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
from sandroom.api.results import Result
from sandroom.api.settings import printable
from sandroom.images.health import HealthSchedule, probe_command
from sandroom.images.signals import signal_number
from sandroom.rooms.features import commands
from sandroom.rooms.features.processes import ENTRYPOINT, SpawnedProcess
from sandroom.rooms.linux_room import LinuxRoom
from sandroom.rooms.open_room import OpenLinuxRoom

_STOP_TIMEOUT = 10  # seconds, as for `docker stop`
_CLOSE_CHECK_SECONDS = 0.5
# The milliseconds for which a busy entrypoint is watched for an early exit.
_SETTLE_WITH_CHECK, _SETTLE_WITHOUT_CHECK = 50, 2000
_QUOTED_BYTES, _QUOTED_LINES = 64 << 10, 20


def command_of(config: ImageConfig) -> list[str]:
    """Gives ENTRYPOINT followed by CMD. As in Docker, [""] is no entrypoint."""
    argv = [*(() if config.entrypoint == ("",) else config.entrypoint), *config.cmd]
    if not argv:
        raise InvalidRequestError(
            "entrypoint=True needs an image with an ENTRYPOINT or a CMD.",
            "Add one to its Dockerfile, or use room.spawn().",
        )
    return argv


def _folder(room: LinuxRoom, config: ImageConfig) -> str | None:
    """With no WORKDIR, Docker starts in /, where the image's own RUN and COPY were too."""
    return "/" if room.config.own_system and not config.workdir else None


async def start(opened: OpenLinuxRoom, config: ImageConfig) -> SpawnedProcess:
    """Starts the command, as the room's user and with its variables. It does not wait."""
    room, argv = opened.room, command_of(config)
    room.audit.record("entrypoint.started", command=argv)
    op = ops.Spawn(room=room.id, command=argv, cwd=_folder(room, config))
    process = opened.processes.get((await opened.processes.spawn(op, ENTRYPOINT)).id)
    process.stream.end_input()
    return process


def _quoted(room: LinuxRoom, heading: str, output: bytes) -> str:
    text = output.decode(errors="replace")
    for secret in room.audit.hidden:
        text = text.replace(secret, "[redacted]")
    lines = [line[:1000] for line in text.splitlines() if line.strip()][-_QUOTED_LINES:]
    return printable("\n  ".join([f"\n{heading}", *lines])) if lines else ""


def _failure(room: LinuxRoom, process: SpawnedProcess, cause: str, hint: str) -> ImageError:
    pieces, _ = process.output.read(process.output.end - _QUOTED_BYTES)
    output = b"".join(data for _, data in pieces)
    return ImageError(cause + _quoted(room, "The entrypoint printed:", output), hint)


def _ending(result: Result) -> str:
    if result.stopped_by:
        return f"was stopped by limits.{result.stopped_by}"
    return f"exited with code {result.exit_code}"


async def _probe(room: LinuxRoom, config: ImageConfig, argv: list[str], timeout: float) -> Result:
    op = ops.Exec(room=room.id, command=argv, cwd=_folder(room, config))
    payload, cwd = await commands.command_payload(room, op)
    return await commands.run_to_end(room, payload, cwd, b"", Capture(_QUOTED_BYTES), timeout)


async def _until_verdict(
    room: LinuxRoom, config: ImageConfig, argv: list[str], check: HealthCheck
) -> str | None:
    """Probes until the room is healthy, and then returns None; or else says how it is unhealthy."""
    schedule, began = HealthSchedule(check), time.monotonic()
    while True:
        started = time.monotonic() - began
        result = await _probe(room, config, argv, schedule.timeout)
        if result.ok:
            return None
        if (pause := schedule.after_failure(started, time.monotonic() - began)) is None:
            break
        await asyncio.sleep(pause)
    timed_out = result.stopped_by == "timeout"
    how = f"took over {schedule.timeout:g} s" if timed_out else _ending(result)
    printed = _quoted(room, "The check printed:", result.stdout_bytes + result.stderr_bytes)
    return f"The image's HEALTHCHECK kept failing. The last check {how}.{printed}"


async def _watch_health(
    room: LinuxRoom, process: SpawnedProcess, config: ImageConfig, argv: list[str]
) -> None:
    """Returns when the room is healthy, or its entrypoint has ended."""
    assert config.healthcheck
    verdict = asyncio.create_task(_until_verdict(room, config, argv, config.healthcheck))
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
        raise _failure(room, process, cause, hint)


async def until_ready(room: LinuxRoom, process: SpawnedProcess, config: ImageConfig) -> None:
    """Waits for the health check, if there is one, and raises if the entrypoint has failed.

    With no check, an entrypoint that has done its work and exited with 0 has not failed.
    """
    probe = probe_command(config)
    most = _SETTLE_WITH_CHECK if probe else _SETTLE_WITHOUT_CHECK
    await commands.call_helper(room, room.exec_defaults.user, "settle", "/", most)
    await process.stream.sync()
    if probe:
        await _watch_health(room, process, config, probe)
    if process.stream.ended and (probe or process.stream.exit_code):
        when = "before it was healthy" if probe else "as it started"
        cause = f"The image's entrypoint {_ending(await process.wait(None))} {when}."
        raise _failure(room, process, cause, "To look around, start the room without entrypoint=.")


async def run(opened: OpenLinuxRoom, config: ImageConfig) -> None:
    """Starts the entrypoint, and returns when it is ready."""
    await until_ready(opened.room, await start(opened, config), config)


@asynccontextmanager
async def stopped(opened: OpenLinuxRoom, config: ImageConfig) -> AsyncIterator[None]:
    """Lets the entrypoint write out its data, before a block that saves only the room's files.

    If the block fails, the room runs on, and so the entrypoint starts again.
    """
    was_running = opened.processes.is_running(ENTRYPOINT)
    if was_running:
        process = opened.processes.get(ENTRYPOINT)
        process.signal(signal_number(config.stop_signal) or signal.SIGTERM)
        with suppress(WaitTimeoutError):
            await process.wait(_STOP_TIMEOUT)
    try:
        yield
    except Exception:
        if was_running and not (opened.room.why_closed or opened.processes.is_running(ENTRYPOINT)):
            with logging_failure(f"Starting the entrypoint of room {opened.room.id} again"):
                await start(opened, config)
        raise
