"""An isolate's fetch. It goes through the same proxy as any room's traffic."""

import asyncio
import socket
from contextlib import closing
from functools import partial

from sandroom.api.errors import FunctionError, UnsupportedError
from sandroom.api.specs import Network
from sandroom.api.units import format_size
from sandroom.linux.sockets import AsyncSocket
from sandroom.network import http1
from sandroom.network.exchange import BufferedSocket
from sandroom.network.proxy import ProxyConnection
from sandroom.rooms.doors.network import NetworkDoor
from sandroom.rooms.room import LiveRoom

_MAX_BODY = 32 << 20


def _request(method: str, url: str, headers: list[tuple[str, str]], body: bytes | None) -> bytes:
    """Builds the request, and parses it back to check that no field injected another."""
    length = [] if body is None else [("content-length", str(len(body)))]
    try:
        fields = [(n.encode("latin-1"), v.encode("latin-1")) for n, v in [*headers, *length]]
        head = http1.write_head(f"{method} {url} HTTP/1.1".encode("latin-1"), fields)
        read = http1.take_request(rest := bytearray(head))
    except (UnicodeError, http1.Malformed):
        read = None
    if not read or rest or method == "CONNECT" or read.length != len(body or b""):
        raise FunctionError("fetch cannot send this method, URL or header.")
    if [name for name, _ in read.headers] != [name for name, _ in fields]:
        raise FunctionError("fetch cannot send a header with a line break.")
    return head + (body or b"")


class FetchDoor(NetworkDoor):
    """The network door of an isolate, which has `fetch` in place of sockets."""

    def __init__(self, room: LiveRoom) -> None:
        super().__init__(room)
        self._max_body = min(room.quota.memory or _MAX_BODY, _MAX_BODY)

    async def set_network(self, network: Network) -> None:
        if network.registries:
            raise UnsupportedError("An isolate has no package clients.", "Use modules=.")
        self._egress.set_network(network)
        self._record_rules(network)

    async def fetch(
        self, method: str, url: str, headers: list[tuple[str, str]], body: bytes | None
    ) -> object:
        """Returns [status, reason, headers, body], as guest/isolate/prelude/fetch.js expects."""
        request = _request(method, url, headers, body)
        ours, theirs = map(AsyncSocket, socket.socketpair())
        proxy = ProxyConnection(self._egress, theirs)
        serving = asyncio.create_task(proxy.serve())
        serving.add_done_callback(lambda _: theirs.close())
        sending = asyncio.create_task(ours.send(request))  # an answer may come before its end
        with closing(ours):
            try:
                response = await self._response(BufferedSocket(ours), method)
            except (OSError, http1.Malformed):
                response = None
            finally:
                serving.cancel()
                sending.cancel()
                await asyncio.gather(serving, sending, return_exceptions=True)
        if proxy.refusal or not response:
            raise FunctionError(f"fetch failed: {proxy.refusal or 'The connection broke.'}")
        return response

    async def _response(self, peer: BufferedSocket, method: str) -> list[object]:
        while (head := await peer.head(partial(http1.take_response, method=method))).status < 200:
            pass
        reader, body = http1.Body(head.length), bytearray()
        while True:
            body += reader.take(peer.unread)
            if max(len(body), head.length) > self._max_body:
                raise FunctionError(f"The response is larger than {format_size(self._max_body)}.")
            if reader.done:
                break
            if data := await peer.sock.receive():
                peer.unread += data
            elif head.length == http1.UNTIL_CLOSE:
                break
            else:
                raise ConnectionResetError
        fields = [[name.decode("latin-1"), value.decode("latin-1")] for name, value in head.headers]
        return [head.status, head.reason.decode("latin-1"), fields, body]
