"""Serves a request to the proxy that is really for the room itself, or for one of its peers.

NO_PROXY sends most clients around the proxy, but BusyBox's wget never reads it, and an image or a
service can set its own. The socket is one of the room's, so it reaches only what the room does.
No rule, secret or budget applies.
"""

import os
from collections.abc import Awaitable, Callable
from contextlib import closing

from sandroom.linux.sockets import AsyncSocket, relay
from sandroom.network import http1
from sandroom.network.exchange import BufferedSocket
from sandroom.network.policy import Destination, Refusal
from sandroom.network.requests import parse_request, target_of, wants_websocket

# Connects from inside the room, or gives None if the destination is for the rules to decide.
DialInside = Callable[[Destination], Awaitable[AsyncSocket | None]]
ESTABLISHED = b"HTTP/1.1 200 Connection established\r\n\r\n"


def _uncounted(size: int) -> None:
    """These bytes do not leave the room's networks."""


async def serve_inside(request: http1.Request, client: BufferedSocket, dial: DialInside) -> bool:
    """Relays the rest of the connection, or returns False if the request is for the outside."""
    if not (to := target_of(request)):
        return False
    try:
        server = await dial(to)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else error
        raise Refusal(f"{to} cannot be reached: {cause}.", status=502) from None
    if not server:
        return False
    with closing(server):
        if request.method != "CONNECT":
            outbound = parse_request(request, None)
            headers = [(b"Host", outbound.origin.authority.encode()), *outbound.headers]
            if not wants_websocket(request):  # the next request may be for another host
                headers.append((b"Connection", b"close"))
            version = "HTTP/1.0" if request.is_http10 else "HTTP/1.1"
            start = f"{request.method} {outbound.target} {version}".encode()
            await server.send(http1.write_head(start, headers))
        else:
            await client.sock.send(ESTABLISHED)
        await server.send(bytes(client.unread))
        await relay(client.sock, server, _uncounted, _uncounted)
    return True
