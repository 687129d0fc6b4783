"""Serves one connection from a room: plain requests, tunnels, and tunnels that it looks into."""

import asyncio
import socket
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress

import h11

from sandroom.egress.authority import authority
from sandroom.egress.dialler import Route
from sandroom.egress.exchange import Exchange, Peer
from sandroom.egress.gate import Gate, Meter
from sandroom.egress.policy import Destination, Refusal
from sandroom.egress.requests import Origin, Outbound, parse_destination, parse_request
from sandroom.linux.sockets import Wire, relay
from sandroom.model.errors import StoreError

_ESTABLISHED = b"HTTP/1.1 200 Connection established\r\n\r\n"
_TLS_HANDSHAKE = b"\x16"
_BROKEN = (OSError, h11.ProtocolError, Refusal)


class ProxyConnection:
    def __init__(self, gate: Gate, wire: Wire) -> None:
        self._gate = gate
        self._room = Peer(wire, h11.SERVER)
        self._tunnel: Origin | None = None  # set while we look into a CONNECT
        self._kept: tuple[tuple[Origin, object], Route, Peer] | None = None
        self._subject = ("request", "")  # (kind, target) for the ledger

    async def serve(self) -> None:
        try:
            while await self._serve_request():
                pass
        except h11.RemoteProtocolError as error:
            # Not h11's message, which quotes the request's headers.
            await self._refuse(
                Refusal("The request is not valid HTTP/1.1.", None, error.error_status_hint)
            )
        except Refusal as refusal:
            await self._refuse(refusal)
        except StoreError:
            await self._refuse(Refusal("The audit log cannot be written.", status=503))
        finally:
            self._drop_server()

    async def _serve_request(self) -> bool:
        self._subject = ("request", "")
        request = await self._room.next_event()
        if not isinstance(request, h11.Request):
            return False
        if request.method == b"CONNECT" and not self._tunnel:
            return await self._connect(parse_destination(request.target.decode()))
        await self._forward(parse_request(request, self._tunnel))
        return self._room.start_next()

    @contextmanager
    def _while_allowed(self, check: Callable[[], object]) -> Iterator[None]:
        task = asyncio.current_task()
        assert task
        check()
        self._gate.in_use[task] = check
        try:
            yield
        finally:
            del self._gate.in_use[task]

    async def _connect(self, to: Destination) -> bool:
        self._subject = ("tunnel", str(to))
        wire, early = self._room.wire, self._room.http.trailing_data[0]
        if not self._gate.must_inspect(to):
            await self._pass_through(to, early)
            return False
        if early:
            raise Refusal("Data came before the tunnel was open.", status=400)
        await wire.send(_ESTABLISHED)
        self._room = Peer(wire, h11.SERVER)
        self._tunnel = Origin(to, await wire.receive(1, socket.MSG_PEEK) == _TLS_HANDSHAKE)
        if self._tunnel.tls:
            try:
                await wire.start_tls(authority().context_for(to.host))
            except OSError:
                reason = f"The client named another host than {to.host}, or distrusts the proxy."
                await self._gate.audit.refuse_action(
                    "network.denied", *self._subject, reason=reason
                )
                return False
        return True

    async def _pass_through(self, to: Destination, early: bytes) -> None:
        gate, meter = self._gate, Meter(self._gate)

        def check() -> None:
            if gate.must_inspect(to):
                raise Refusal("The tunnel now has to be inspected.")

        with self._while_allowed(check):
            gate.spend_request()
            route = await gate.dialler.open(gate.policy, to, tls=False, tunnel=True)
            with closing(route.wire):
                settle = gate.audit.begin_action("network.tunnel", *self._subject, inspected=False)
                outcome, cut = "unknown", None
                try:
                    await self._room.wire.send(_ESTABLISHED)
                    meter.sent(len(early))
                    await route.wire.send(early)
                    await relay(self._room.wire, route.wire, meter.sent, meter.received)
                    outcome = "completed"
                except _BROKEN as error:
                    cut = str(error)
                finally:
                    settle(outcome, inspected=False, reason=cut, **meter.totals)

    async def _server_for(self, origin: Origin) -> tuple[Route, Peer]:
        key = (origin, self._gate.policy)  # under new rules, the address is vetted anew
        if not (self._kept and self._kept[0] == key and self._kept[1].wire.is_quiet()):
            self._drop_server()
            route = await self._gate.dialler.open(self._gate.policy, origin.to, tls=origin.tls)
            self._kept = (key, route, Peer(route.wire, h11.CLIENT))
        return self._kept[1:]

    def _drop_server(self) -> None:
        if self._kept:
            self._kept[1].wire.close()
            self._kept = None

    async def _forward(self, outbound: Outbound) -> None:
        gate, origin, method, path = self._gate, outbound.origin, outbound.method, outbound.path
        self._subject = ("request", f"{method} {origin}{path}")  # a query may hold a token
        with self._while_allowed(lambda: gate.policy.decide(origin.to, method, path)):
            gate.spend_request()
            route, server = await self._server_for(origin)
            # After the wait for the connection, so that a revocation during it counts.
            headers, used, masker = gate.vault.inject(*origin, method, path, outbound.headers)
            request = h11.Request(
                method=method,
                target=("" if route.proxy_headers is None else str(origin)) + outbound.target,
                headers=[
                    (b"Host", origin.authority.encode()),
                    *headers,
                    *(route.proxy_headers or []),
                ],
            )
            meter, cut = Meter(gate), None
            exchange = Exchange(self._room, server, meter, masker)
            settle = gate.audit.begin_action(
                "network.request", *self._subject, secrets=used or None
            )
            try:
                await exchange.run(request, outbound.has_body)
            except _BROKEN as error:
                cut = (
                    error
                    if isinstance(error, Refusal)
                    else Refusal("The connection broke.", None, 502)
                )
            finally:
                outcome = (
                    "completed"
                    if exchange.status
                    else "unknown"
                    if meter.totals["sent"]
                    else "refused"
                )
                settle(outcome, status=exchange.status, reason=cut and cut.reason, **meter.totals)
        if cut:
            await self._answer(cut)
            raise ConnectionAbortedError
        if not server.start_next() or server.http.trailing_data[0]:
            self._drop_server()

    async def _refuse(self, refusal: Refusal) -> None:
        event = "network.failed" if refusal.status == 502 else "network.denied"
        await self._gate.audit.refuse_action(
            event, *self._subject, reason=refusal.reason, rule=refusal.rule
        )
        await self._answer(refusal)

    async def _answer(self, refusal: Refusal) -> None:
        if self._room.http.our_state not in (h11.IDLE, h11.SEND_RESPONSE):
            return
        # Also in the status line, which is all that most clients show of a refused CONNECT.
        text = f"Sandroom: {refusal}".encode("ascii", "replace")
        head = (
            b"HTTP/1.1 %d %s\r\nContent-Type: text/plain\r\nX-Content-Type-Options: nosniff\r\n"
            b"Content-Length: %d\r\nConnection: close\r\n\r\n"
        ) % (refusal.status, text, len(text) + 1)
        await self._room.wire.send(head + text + b"\n")
        # Closing on unread data resets the connection, and the client would lose this answer.
        with suppress(TimeoutError):
            async with asyncio.timeout(1):
                socket.socket.shutdown(self._room.wire.socket, socket.SHUT_WR)
                while await self._room.wire.receive():
                    pass
