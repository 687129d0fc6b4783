"""Serves one connection from a room: plain requests, opaque tunnels and inspected tunnels.

A direct connection, from a client that knows no proxy, is a tunnel whose CONNECT is left out.
"""

import asyncio
import socket
from collections.abc import Callable, Sequence
from contextlib import closing, suppress

from sandroom.api.errors import StoreError
from sandroom.api.rules import HOST_LOOPBACK, WEB_PORTS
from sandroom.linux.sockets import AsyncSocket, ready, relay
from sandroom.network import http1
from sandroom.network.authority import authority
from sandroom.network.client_settings import RegistryHost
from sandroom.network.dialer import Route
from sandroom.network.egress import CONNECTION_ERRORS, Egress, Meter
from sandroom.network.exchange import BufferedSocket
from sandroom.network.forwarding import Forwarder
from sandroom.network.inside import ESTABLISHED, DialInside, serve_inside
from sandroom.network.policy import Destination, Refusal
from sandroom.network.requests import (
    Origin,
    Outbound,
    forwarded_origin,
    parse_destination,
    parse_request,
)
from sandroom.network.resolver import destination_of

_TLS_HANDSHAKE = b"\x16"
_SSH_GREETING = b"SSH-"
_CLIENT_SPEAKS_WITHIN = 0.25  # seconds, after which it may be waiting for the server


async def _first_to_speak(*sides: AsyncSocket, timeout: float | None = None) -> AsyncSocket | None:
    """Waits until one of the sockets has something to read, or has ended."""
    waits = [asyncio.create_task(ready(side.socket.fileno())) for side in sides]
    try:
        await asyncio.wait(waits, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        return next((side for side, wait in zip(sides, waits, strict=True) if wait.done()), None)
    finally:
        for wait in waits:
            wait.cancel()
        await asyncio.wait(waits)


class ProxyConnection:
    """The proxy's side of one client connection. It checks and audits each request."""

    def __init__(
        self,
        egress: Egress,
        sock: AsyncSocket,
        forwarded_port: int | None = None,
        dial_inside: DialInside | None = None,
    ) -> None:
        """With `forwarded_port`, the proxy stands in for the server at that port of the host."""
        self._forwarded_port = forwarded_port
        self._dial_inside = dial_inside
        self.refusal: Refusal | None = None  # set if the proxy answered in the server's place
        self._egress = egress
        self._room = BufferedSocket(sock)
        self._tunnel: Origin | None = None  # set while a CONNECT tunnel is being inspected
        self._forwarder = Forwarder(egress, self._room)
        self._subject = ("request", "")  # (kind, target) for the ledger
        self._speaks_http = True  # as far as is known, so that it can be sent a status
        self._awaits_established = False  # its CONNECT has no answer yet

    async def serve(self, dialled: bytes | None = None) -> None:
        """`dialled` is the sockaddr that the client of a direct connection asked for."""
        try:
            if (forwarded := self._forwarded_registry) and forwarded.is_https:
                await self._room.sock.start_tls(authority().context_for(forwarded.name))
            goes_on = dialled is None or await self._serve_direct(dialled)
            while goes_on:
                goes_on = await self._serve_request()
        except http1.Malformed as error:
            await self._refuse(Refusal(f"The request is not HTTP/1.1: {error}.", status=400))
        except Refusal as refusal:
            await self._refuse(refusal)
        except StoreError:
            await self._refuse(Refusal("The audit log cannot be written.", status=503))
        finally:
            self._room.sock.stop_watching()
            self._forwarder.close()

    @property
    def _forwarded_registry(self) -> RegistryHost | None:
        return self._egress.registries.get(Destination(HOST_LOOPBACK, self._forwarded_port or 0))

    async def _serve_direct(self, dialled: bytes) -> bool:
        self._subject, self._speaks_http = ("tunnel", "an unknown address"), False
        to = destination_of(self._egress, dialled)
        await self._egress.audit.throttle.wait()
        return await self._connect(to)

    async def _serve_request(self) -> bool:
        """Serves one request. Returns whether the connection can take another."""
        self._subject = ("request", str(self._tunnel or ""))
        request = await self._room.head(http1.take_request)
        self._speaks_http = True
        is_to_proxy = not (self._tunnel or self._forwarded_port)
        dial = self._dial_inside
        if request.method == "SSH" and is_to_proxy and dial:
            await self._serve_git(request)
            return False
        if is_to_proxy and dial and await serve_inside(request, self._room, dial):
            return False
        await self._egress.audit.throttle.wait()
        if request.method == "CONNECT" and is_to_proxy:
            self._awaits_established = True
            return await self._connect(parse_destination(request.target))
        return await self._forward(request)

    async def _serve_git(self, request: http1.Request) -> None:
        from sandroom.network import git_ssh

        await self._egress.audit.throttle.wait()
        try:
            command = git_ssh.parse_command(request)
            git_ssh.defer_to_own_ssh(self._egress, command)
        except Refusal as refusal:  # no denial, since the room's own ssh is tried next
            return await self._answer(refusal)
        self._subject = ("tunnel", command.url)
        with self._egress.while_allowed(lambda: git_ssh.check(self._egress, command)):
            self._egress.spend_request()
            try:
                await git_ssh.serve(self._egress, command, self._room.sock)
            except Refusal as failure:  # the ledger has it already
                await self._answer(failure)

    async def _establish(self) -> None:
        if self._awaits_established:
            self._awaits_established = False
            await self._room.sock.send(ESTABLISHED)

    async def _connect(self, to: Destination) -> bool:
        """Serves a tunnel. Returns True if requests inside the tunnel are to be inspected."""
        self._subject = ("tunnel", str(to))
        sock = self._room.sock
        sock.stop_watching()  # a plain request may have come first
        if not self._egress.must_inspect(to):
            try:
                await self._pass_through(to, lambda: self._egress.must_inspect(to))
                return False
            except Refusal:  # a private registry can still be read, request by request
                if not self._egress.policy.allows_any_address(to):
                    raise
        if self._room.unread:
            raise Refusal("Data came before the tunnel was open.", status=400)
        await self._establish()
        may_be_other = to.port not in WEB_PORTS.values() and not self._egress.policy.decide(to)
        if may_be_other and await self._serve_other_protocol(to):
            return False
        self._tunnel = Origin(to, await sock.receive(1, socket.MSG_PEEK) == _TLS_HANDSHAKE)
        if self._tunnel.tls:
            try:
                await sock.start_tls(authority().context_for(to.host))
            except OSError:
                why = f"The client named another host than {to.host}, or distrusts the proxy."
                await self._egress.audit.refuse_action("network.denied", *self._subject, reason=why)
                return False
        return True

    async def _serve_other_protocol(self, to: Destination) -> bool:
        """Relays a tunnel to a host with a secret, if its server greets first, as ssh's does.

        An HTTP or TLS server never does, so the room cannot use this to avoid inspection. Returns
        False, with nothing sent, if the tunnel is to be inspected.
        """
        egress, sock = self._egress, self._room.sock
        client_greeted = await _first_to_speak(sock, timeout=_CLIENT_SPEAKS_WITHIN)
        if client_greeted and await sock.receive(4, socket.MSG_PEEK) != _SSH_GREETING:
            return False
        # The rules may be replaced meanwhile, so `egress.policy` is read at each check.
        return await self._pass_through(
            to, lambda: egress.policy.decide(to), rivals=[] if client_greeted else [sock]
        )

    async def _pass_through(
        self,
        to: Destination,
        must_inspect: Callable[[], bool],
        rivals: Sequence[AsyncSocket] | None = None,
    ) -> bool:
        """Relays a tunnel's bytes without reading them, until it has to be inspected.

        With `rivals`, nothing is relayed before the server has spoken. If one of them speaks
        first, it returns False.
        """
        egress = self._egress

        def check() -> None:
            if must_inspect():
                raise Refusal("The tunnel now has to be inspected.")

        with egress.while_allowed(check):
            egress.spend_request()
            policy, registry = egress.policy.for_dialling(to), egress.registries.get(to)
            route = await egress.dialer.open(policy, to, tls=False, tunnel=True, registry=registry)
            with closing(route.sock):
                return await self._relay(route, rivals)

    async def _relay(self, route: Route, rivals: Sequence[AsyncSocket] | None) -> bool:
        audit, meter = self._egress.audit, Meter(self._egress)
        record_outcome = audit.begin_action("network.tunnel", *self._subject, inspected=False)
        outcome, reason = "unknown", None
        try:
            if rivals is not None and await _first_to_speak(route.sock, *rivals) in rivals:
                outcome, reason = "refused", "The client spoke first, and so is inspected."
                return False
            await self._establish()
            meter.sent(len(self._room.unread))
            await route.sock.send(bytes(self._room.unread))
            await relay(self._room.sock, route.sock, meter.sent, meter.received)
            outcome = "completed"
        except CONNECTION_ERRORS as error:
            reason = self._egress.note_failure(self._subject[1], error).reason
        finally:
            if outcome == "unknown":  # or the client would take what it has got for the whole
                self._room.sock.reset_on_close()
            record_outcome(outcome, inspected=False, reason=reason, **meter.totals)
        return True

    def _address(self, request: http1.Request) -> tuple[Origin, Outbound]:
        """Validates a request. Gives the server to connect to, and what to ask it for.

        At a forwarded port, that is the host's loopback, under the name that the room used for it.
        """
        if not (port := self._forwarded_port):
            outbound = parse_request(request, self._tunnel)
            return outbound.origin, outbound
        tls = bool(self._forwarded_registry and self._forwarded_registry.is_https)
        named = forwarded_origin(request, port)._replace(tls=tls)
        return Origin(Destination(HOST_LOOPBACK, port), tls), parse_request(request, named)

    async def _forward(self, request: http1.Request) -> bool:
        """Sends a request to its server. Returns whether the connection can take another."""
        origin, outbound = self._address(request)
        shown = f"{request.method} {origin}{outbound.path}"  # a query may hold a token
        self._subject = ("request", shown)
        self._room.sock.start_watching()
        exchange = await self._forwarder.forward(request, origin, outbound, shown)
        if exchange.failure and not exchange.answered:
            await self._answer(exchange.failure)
        elif not exchange.failure and not exchange.room_reusable and request.length:
            await self._linger()
        return exchange.room_reusable

    async def _refuse(self, refusal: Refusal) -> None:
        event = "network.failed" if refusal.status == 502 else "network.denied"
        await self._egress.audit.refuse_action(
            event, *self._subject, reason=refusal.reason, rule=refusal.rule
        )
        await self._answer(refusal)

    async def _answer(self, refusal: Refusal) -> None:
        self.refusal = refusal
        if not self._speaks_http:
            return self._room.sock.reset_on_close()
        # The status line has the text too: it is all that most clients show of a refused CONNECT.
        text = f"Sandroom: {refusal}".encode("ascii", "replace")
        headers = [
            (b"Content-Type", b"text/plain"),
            (b"Content-Length", b"%d" % (len(text) + 1)),
            (b"Connection", b"close"),
        ]
        head = http1.write_head(b"HTTP/1.1 %d %b" % (refusal.status, text), headers)
        await self._room.sock.send(head + text + b"\n")
        await self._linger()

    async def _linger(self) -> None:
        """Discards what the client still sends, for up to a second.

        Closing with unread data resets the connection, and the client would lose its answer.
        """
        self._room.sock.end_sending()
        with suppress(TimeoutError):
            async with asyncio.timeout(1):
                while await self._room.sock.receive():
                    pass
