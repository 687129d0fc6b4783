"""Fetches a file for a room from the host that a registry redirects it to.

The proxy follows the redirect itself, so the room gains no rule, and that host gets none of its
headers. It follows only a redirect that the registry gives for a bare path of its own, since a
query or a header such as X-Forwarded-Host can often make a server redirect to anywhere.
"""

import ipaddress
import socket
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from urllib.parse import unquote, urljoin, urlsplit

from sandroom.api.rules import HOST_LOOPBACK, WEB_PORTS, is_go_request, is_plain_path
from sandroom.network import http1
from sandroom.network.client_settings import RegistryHost
from sandroom.network.egress import Egress, Meter
from sandroom.network.exchange import BufferedSocket
from sandroom.network.policy import (
    Address,
    Destination,
    Policy,
    Refusal,
    is_inner_name,
    is_public,
)
from sandroom.network.proxy_settings import is_loopback
from sandroom.network.requests import Origin, Outbound, parse_destination
from sandroom.network.secrets import Masker

_REDIRECTS = (301, 302, 303, 307, 308)
_MAX_HOPS = 5
_ASKED_AGAIN_WITH = {b"accept", b"user-agent", b"authorization", b"x-jfrog-art-api"}
_ASKED_AGAIN_WITH |= {b"private-token", b"deploy-token", b"job-token"}
_FIXED_HEADERS = [(b"User-Agent", b"sandroom"), (b"Accept", b"*/*")]
_FIXED_HEADERS += [(b"Accept-Encoding", b"identity")]
# Accept-Ranges is not among these, since a range would be the room's own choice.
_PASSED_BACK = {b"content-type", b"content-length", b"content-encoding", b"transfer-encoding"}
_PASSED_BACK |= {b"content-disposition", b"last-modified", b"location", b"retry-after"}
_PRIVATE = [*map(ipaddress.ip_network, ("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16"))]
_PRIVATE += map(ipaddress.ip_network, ("100.64.0.0/10", "fc00::/7"))
# The metadata services that lie in those ranges: Alibaba's, Amazon's and Google's.
_METADATA = [*map(ipaddress.ip_network, ("100.100.100.200", "fd00:ec2::/32", "fd20:ce::254"))]
Answer = tuple[http1.Response, BufferedSocket]


def location_of(response: http1.Response, asked: Outbound) -> Outbound | None:
    """Gives the request that a redirect asks for, or None if it is no usable redirect."""
    stated = [value for name, value in response.headers if name.lower() == b"location"]
    if response.status not in _REDIRECTS or len(stated) != 1:
        return None
    with suppress(ValueError, Refusal):
        url = urlsplit(urljoin(f"{asked.origin}{asked.target}", stated[0].decode("ascii")))
        if url.scheme in ("http", "https"):
            origin = Origin(
                parse_destination(url.netloc, WEB_PORTS[url.scheme]), url.scheme == "https"
            )
            target = (url.path or "/") + (f"?{url.query}" if url.query else "")
            return Outbound(origin, target.replace(" ", "%20"), _FIXED_HEADERS)
    return None


def may_follow(asked: Outbound, target: Outbound, masker: Masker) -> bool:
    """Whether a redirect leads to a file on another host, which the room has not named."""
    host, path = target.origin.to.host, unquote(unquote(asked.path)).lower()
    if target.origin == asked.origin or host == HOST_LOOPBACK:
        return False  # the room can follow that itself
    if asked.origin.tls and not target.origin.tls:
        return False
    if asked.target != asked.path:
        return False
    if path.endswith("/"):
        return False  # an index's page, whose links are relative to its new address
    domain = ".".join(host.split(".")[-2:]) if host[-1].isalpha() else host
    if domain in path or "//" in path or not is_plain_path(asked.path):
        return False
    if is_go_request(target.path) and not is_go_request(asked.path):
        return False
    url = f"{target.origin}{target.target}"
    return all(masker.mask(text.encode()) == text.encode() for text in (url, unquote(url)))


class RedirectPolicy(Policy):
    """Lets a registry lead only as far inwards as it lies itself, and never to cloud metadata."""

    def __init__(self, room: Policy, *, is_private: bool, is_local: bool) -> None:
        super().__init__([])
        self._room = room
        self._is_private = is_private or is_local
        self._is_local = is_local

    def vouches_for(self, to: Destination) -> bool:
        return self._is_private or self._room.vouches_for(to)

    def check_address(
        self, to: Destination, address: Address, is_own: Callable[[Address], bool]
    ) -> None:
        if address.is_loopback or is_own(address):
            is_allowed = self._is_local
        else:
            is_private = any(address in network for network in _PRIVATE)
            is_metadata = any(address in network for network in _METADATA)
            is_allowed = self._is_private and is_private and not is_metadata
        if not is_allowed:
            self._room.check_address(to, address, is_own)


class Redirect(ExitStack):
    """Follows the redirect, if any, that answers one request. Leaving it closes its connections."""

    def __init__(
        self,
        egress: Egress,
        to: Destination,
        registry: RegistryHost,
        method: str,
        asked: Outbound,
        masker: Masker,
    ) -> None:
        """`asked` has the room's name for the registry at `to`, and the headers that were sent."""
        super().__init__()
        self._egress = egress
        self._to = to
        self._registry = registry
        self._method = method
        self._asked = asked
        self._masker = masker

    def _is_for_the_room(self, target: Outbound) -> bool:
        """Whether the room can follow it itself, and might have a login for it."""
        egress, to = self._egress, target.origin.to
        to = Destination(HOST_LOOPBACK, to.port) if is_loopback(to.host) else to
        try:
            egress.policy.decide(to, self._method, target.path)
        except Refusal:
            return False
        return bool(to in egress.registries or egress.vault.secrets_for(to))

    def _target_of(self, response: http1.Response, asked: Outbound) -> Outbound | None:
        target = location_of(response, asked)
        is_ours = target and may_follow(asked, target, self._masker)
        return target if target and is_ours and not self._is_for_the_room(target) else None

    async def _send(
        self, policy: Policy, to: Destination, registry: RegistryHost, request: Outbound
    ) -> Answer:
        """Sends one request, which is charged and recorded as one of the room's."""
        egress, meter, status = self._egress, Meter(self._egress), None
        egress.spend_request()
        route = await egress.dialer.open(policy, to, tls=request.origin.tls, registry=registry)
        server = BufferedSocket(self.enter_context(closing(route.sock)))
        self._masker.add(route.secrets)
        head = route.head(self._method, request)
        shown = f"{self._method} {request.origin}{request.path}"  # a query may hold a signature
        record_outcome = egress.audit.begin_action(
            "network.request", "request", shown, redirect=True
        )
        try:
            meter.sent(len(head))
            await server.sock.send(head)
            take = partial(http1.take_response, method=self._method)
            while (response := await server.head(take)).status < 200:
                pass
            status = response.status
            return response, server
        finally:
            record_outcome("completed" if status else "unknown", status=status, **meter.totals)

    async def _policy(self) -> RedirectPolicy:
        dialer, host = self._egress.dialer, self._to.host
        is_local, is_private = host == HOST_LOOPBACK, is_inner_name(host)
        if not is_local:
            with suppress(socket.gaierror):
                addresses = await dialer.resolve(host)
                is_local = any(each.is_loopback or dialer.is_own(each) for each in addresses)
                is_private = not any(map(is_public, addresses))
        return RedirectPolicy(self._egress.policy, is_private=is_private, is_local=is_local)

    async def follow(self, response: http1.Response) -> Answer | None:
        """Gives the answer that takes the place of `response`, or None if the room gets that."""
        if not (first := self._target_of(response, self._asked)):
            return None
        kept = [each for each in self._asked.headers if each[0].lower() in _ASKED_AGAIN_WITH]
        bare = Outbound(self._asked.origin, self._asked.path, kept)
        response, _ = await self._send(self._egress.policy, self._to, self._registry, bare)
        if not (target := self._target_of(response, bare)) or target.origin != first.origin:
            return None
        policy, (to, tls) = await self._policy(), target.origin
        client = self._registry.client.without_login()
        host = replace(self._registry, name=to.host, port=to.port, is_https=tls, client=client)
        for _hop in range(_MAX_HOPS):
            self.close()
            response, server = await self._send(policy, to, host, target)
            further = location_of(response, target)
            # Only the registry may name a new host. The room's rules decide on any other.
            if not further or further.origin != target.origin:
                headers = [each for each in response.headers if each[0].lower() in _PASSED_BACK]
                return response._replace(headers=headers, keeps_alive=False), server
            target = further
        raise Refusal(f"{to} redirects without end.", status=502)
