"""QEMU's control socket. What comes from it is bounded, since QEMU may have been taken over."""

import asyncio
import json
import socket
from typing import Any

from sandroom.linux.sockets import AsyncSocket

_MAX_LINE = 1 << 16
_TIMEOUT = 120


class Qmp:
    """A QMP client. Every failure is an OSError."""

    def __init__(self, channel: socket.socket) -> None:
        self._sock = AsyncSocket(channel)
        self._unread = b""
        self._is_open = False

    async def _reply(self) -> Any:
        while True:
            line, is_whole, rest = self._unread.partition(b"\n")
            if not is_whole:
                if len(line) > _MAX_LINE or not (data := await self._sock.receive()):
                    raise ConnectionResetError("QEMU ended")
                self._unread += data
                continue
            self._unread = rest
            try:
                match json.loads(line):
                    case {"return": value}:
                        return value
                    case {"error": error}:
                        raise OSError(f"{error!s:.300}")
            except (ValueError, RecursionError):
                raise OSError("QEMU sent something that is not JSON") from None

    async def call(
        self, command: str, arguments: dict[str, Any] | None = None, fd: int | None = None
    ) -> Any:
        if not self._is_open:
            self._is_open = True
            await self.call("qmp_capabilities")
        request = json.dumps({"execute": command, "arguments": arguments or {}}).encode()
        socket.send_fds(self._sock.socket, [request], [] if fd is None else [fd])
        async with asyncio.timeout(_TIMEOUT):
            return await self._reply()

    async def status(self, command: str) -> object:
        reply = await self.call(command)
        return reply.get("status") if isinstance(reply, dict) else None

    def close(self) -> None:
        self._sock.close()
