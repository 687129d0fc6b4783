"""Sends a room's HTTP requests on: checks each, connects, puts secrets in, and records it."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from sandroom.network import http1
from sandroom.network.client_settings import RegistryHost
from sandroom.network.dialer import Route
from sandroom.network.egress import CONNECTION_ERRORS, Egress, Meter
from sandroom.network.exchange import BufferedSocket, Exchange, Substitute
from sandroom.network.policy import Destination, Policy, Refusal
from sandroom.network.requests import Origin, Outbound

_READS = ("GET", "HEAD")


class _Upstream(NamedTuple):
    """A kept-alive connection to a server, and the policy that allowed it."""

    origin: Origin
    policy: Policy
    registry: RegistryHost | None
    route: Route
    server: BufferedSocket

    @property
    def is_verified(self) -> bool:
        return self.origin.tls and (not self.registry or self.registry.is_verified)


async def _explain_missing_login(
    cause: str, otherwise: Substitute | None, response: http1.Response
) -> tuple[http1.Response, BufferedSocket] | None:
    if response.status in (401, 403):
        raise Refusal(cause)
    return await otherwise(response) if otherwise else None


class Forwarder:
    """Forwards the requests of one client connection, and keeps its last server connection."""

    def __init__(self, egress: Egress, room: BufferedSocket) -> None:
        self._egress = egress
        self._room = room
        self._upstream: _Upstream | None = None

    async def forward(
        self, request: http1.Request, origin: Origin, outbound: Outbound, shown: str
    ) -> Exchange:
        """Sends a request to `origin`, and its response to the room. The ledger calls it `shown`.

        It raises Refusal only before anything is sent. A later failure is in the result.
        """
        egress, method, path = self._egress, request.method, outbound.path
        is_allowed = egress.while_allowed(lambda: egress.policy.decide(origin.to, method, path))
        with is_allowed, ExitStack() as redirects:
            egress.spend_request()
            upstream = await self._connect(origin, method, path)
            # Secrets go in after the wait for a connection, in case one is revoked meanwhile.
            headers, used, masker, withheld = egress.vault.inject(
                origin.to, upstream.is_verified, method, path, outbound.headers, egress.logins
            )
            outbound = Outbound(outbound.origin, outbound.target, headers)
            masker.add(upstream.route.secrets)

            substitute: Substitute | None = None
            registry = upstream.registry
            if registry and registry.follows(method, path) and not request.length:
                from sandroom.network.redirects import Redirect

                redirect = Redirect(egress, origin.to, registry, method, outbound, masker)
                substitute = redirects.enter_context(redirect).follow
            if withheld:
                substitute = partial(_explain_missing_login, withheld, substitute)

            meter = Meter(egress)
            exchange = Exchange(request, self._room, upstream.server, meter, masker, substitute)
            await self._run(exchange, upstream.route.head(method, outbound), shown, used)
        if not exchange.server_reusable:
            self.close()
        return exchange

    async def _run(self, exchange: Exchange, head: bytes, shown: str, secrets: list[str]) -> None:
        """Runs the exchange between its two entries in the ledger."""
        record_outcome = self._egress.audit.begin_action(
            "network.request", "request", shown, secrets=secrets or None
        )
        try:
            await exchange.run(head)
        except CONNECTION_ERRORS as error:
            exchange.failure = self._egress.note_failure(shown, error)
        finally:
            totals = exchange.meter.totals
            unanswered = "unknown" if totals["sent"] else "refused"
            outcome = "completed" if exchange.status else unanswered
            reason = exchange.failure.reason if exchange.failure else None
            record_outcome(outcome, status=exchange.status, reason=reason, **totals)

    def _registry_for(self, to: Destination, method: str) -> RegistryHost | None:
        """A client certificate is a login, and like the others is lent only for reading."""
        registry = self._egress.registries.get(to)
        if registry and method not in _READS:
            return replace(registry, client=registry.client.without_login())
        return registry

    async def _connect(self, origin: Origin, method: str, path: str) -> _Upstream:
        """Reuses the last connection, unless new rules require its address to be checked again."""
        registry = self._registry_for(origin.to, method)
        policy = self._egress.policy.for_dialling(origin.to, method, path)
        last = self._upstream
        if last and last[:3] == (origin, policy, registry) and last.route.sock.is_idle():
            return last
        self.close()
        route = await self._egress.dialer.open(policy, origin.to, tls=origin.tls, registry=registry)
        route.sock.start_watching()
        self._upstream = _Upstream(origin, policy, registry, route, BufferedSocket(route.sock))
        return self._upstream

    def close(self) -> None:
        """Closes the connection to the server. The next request would open another."""
        if self._upstream:
            self._upstream.route.sock.close()
            self._upstream = None
