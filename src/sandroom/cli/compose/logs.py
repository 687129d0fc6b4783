"""Prints the output of a stack's services, a line at a time, each after its service's name."""

import re
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

from sandroom.api.errors import RoomClosedError, SandroomError
from sandroom.api.operations.base import MAX_COUNT
from sandroom.api.results import Denial, Output
from sandroom.api.settings import printable
from sandroom.api.threads import run_together
from sandroom.cli.console import MAX_NAMED
from sandroom.cli.running.attach import report_denials, write_all
from sandroom.sdk.handles.async_compose import AsyncCompose

_LONGEST_LINE = 64 << 10
_COLOUR = re.compile(r"(\x1b\[[0-9;]{0,32}m)")
_RESET = "\x1b[0m"


class Lines:
    """Splits a service's output into lines. Its two streams never share one."""

    def __init__(self) -> None:
        self._unfinished: dict[str, bytes] = {}

    def feed(self, output: Output) -> list[bytes]:
        lines = []
        for stream, data in output.pieces:
            *whole, rest = (self._unfinished.pop(stream, b"") + data).split(b"\n")
            lines += whole
            if len(rest) > _LONGEST_LINE:
                lines.append(rest)
            elif rest:
                self._unfinished[stream] = rest
        return lines

    def flush(self) -> list[bytes]:
        rest, self._unfinished = self._unfinished, {}
        return list(rest.values())


def shown(line: bytes) -> str:
    """Keeps colours, and escapes every other control, so that no service can write as another."""
    parts = _COLOUR.split(line.removesuffix(b"\r").decode(errors="replace"))
    text = "".join(part if number % 2 else printable(part) for number, part in enumerate(parts))
    return text + _RESET if len(parts) > 1 else text


async def _print_service(
    stack: AsyncCompose, service: str, prefix: str, follow: bool, tail: int | None
) -> None:
    def show(lines: Sequence[bytes]) -> None:
        write_all(1, "".join(f"{prefix}{shown(line)}\n" for line in lines).encode())

    lines, offset, has_ended = Lines(), 0, False
    backlog: deque[bytes] = deque(maxlen=tail)
    end = (await stack.read_logs(service, MAX_COUNT)).offset  # it may print on for ever
    while offset < end:
        output = await stack.read_logs(service, offset)
        backlog += lines.feed(output)
        offset, has_ended = output.offset, output.ended
    if has_ended or not follow:
        backlog += lines.flush()
    show(backlog)
    try:
        while follow and not has_ended:
            output = await stack.read_logs(service, offset, wait=True)
            show(lines.feed(output))
            offset, has_ended = output.offset, output.ended
    finally:
        show(lines.flush())


async def print_logs(
    stack: AsyncCompose,
    services: Sequence[str],
    *,
    follow: bool,
    tail: int | None = None,
    with_prefix: bool = True,
) -> None:
    """With `follow`, it returns when each service has exited, or the stack has been closed."""
    width = max(map(len, services))

    async def print_service(service: str) -> None:
        prefix = f"{service:{width}}  | " if with_prefix else ""
        try:
            await _print_service(stack, service, prefix, follow, tail)
        except RoomClosedError as error:
            if type(error) is not RoomClosedError:  # it was lost, which is no ordinary end
                raise

    await run_together(map(print_service, services))


async def print_denials(stack: AsyncCompose, services: Sequence[str]) -> None:
    """Names what the network has refused the services of late, with the flag that allows it."""
    denials: list[Denial] = []
    for service in services:
        with suppress(SandroomError):  # a mere notice, for which a token may lack the scope
            for event in await stack[service].events(type="network.denied", limit=100):
                detail = event.detail
                denials.append(Denial(detail["target"], detail["reason"], detail.get("rule")))
    report_denials(list(dict.fromkeys(denials))[-MAX_NAMED:])
