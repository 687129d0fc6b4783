"""Decides what a room may reach. No I/O: a name is judged before anything looks it up."""

import ipaddress
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from typing import NamedTuple

from sandroom.api.rules import HOST_LOOPBACK, Rule, is_go_request, join_authority

Address = ipaddress.IPv4Address | ipaddress.IPv6Address

_NAT64 = ipaddress.ip_network("64:ff9b::/47")  # the well-known prefix, and the local one
_GLOBAL_UNICAST = ipaddress.ip_network("2000::/3")
# What `is_global` lets through in some Python version: ranges that embed IPv4 or serve protocols,
# and Azure's host endpoint.
_NOT_PUBLIC = [
    ipaddress.ip_network(network)
    for network in ("2001::/23", "2002::/16", "192.0.0.0/24", "192.88.99.0/24", "168.63.129.16/32")
]
# Endings that the public DNS does not have, and that inner networks use.
_INNER_ENDINGS = {"internal", "local", "localdomain", "arpa", "corp", "home", "lan", "svc"}


class Refusal(Exception):
    """The proxy will not pass a request on. `rule`, if set, is what the caller has to allow."""

    def __init__(self, reason: str, rule: str | None = None, status: int = 403) -> None:
        super().__init__(reason)
        self.reason = reason
        self.rule = rule
        self.status = status

    def __str__(self) -> str:
        return self.reason + (f" The missing rule is '{self.rule}'." if self.rule else "")


class Destination(NamedTuple):
    host: str  # normalised
    port: int

    def __str__(self) -> str:
        return join_authority(self.host, self.port)

    @property
    def is_host_loopback(self) -> bool:
        return self.host in (HOST_LOOPBACK, "127.0.0.1", "::1")

    @property
    def as_rule(self) -> str:
        plain = self.port in (80, 443) and self.host != HOST_LOOPBACK and ":" not in self.host
        return self.host if plain else str(self)


def is_public(address: Address) -> bool:
    if address.version == 6:
        is_isatap = address.packed[10:12] == b"\x5e\xfe"  # a tunnel to an IPv4 address
        if is_isatap or address not in _GLOBAL_UNICAST:
            return False
    if not address.is_global or address.is_multicast:
        return False
    return not any(address in network for network in _NOT_PUBLIC)


def is_inner_name(host: str) -> bool:
    return "." not in host or host.rpartition(".")[2] in _INNER_ENDINGS


def _names_the_machine(host: str) -> bool:
    """Whether the name means the loopback or the metadata service of whoever resolves it."""
    first, last = host.partition(".")[0], host.rpartition(".")[2]
    is_metadata = first in ("metadata", "instance-data") and (is_inner_name(host) or last == "goog")
    return is_metadata or "localhost" in (first, last)


def without_dns64(addresses: Sequence[Address]) -> list[Address]:
    """Drops the answers that a DNS64 resolver made from IPv4 ones, unless there are no others."""
    originals = {address.packed for address in addresses if address.version == 4}
    real = [
        address
        for address in addresses
        if address.version == 4
        or is_public(address)
        or not (address in _NAT64 or address.packed[12:] in originals)
    ]
    return real or list(addresses)


class Policy:
    """A room's allow-list."""

    def __init__(self, rules: Sequence[Rule], vouched: Collection[str] | None = None) -> None:
        """`vouched` has the names that the host's owner has spelled out. By default, all are."""
        self._rules = rules
        self._vouched = self.hosts if vouched is None else vouched

    @property
    def hosts(self) -> set[str]:
        """The names and addresses that the rules spell out."""
        return {rule.host for rule in self._rules if not rule.host.startswith("*")}

    @property
    def needs_inspection(self) -> bool:
        return any(rule.needs_inspection for rule in self._rules)

    def covers(self, to: Destination) -> bool:
        return any(rule.covers(*to) for rule in self._rules)

    def decide_name(self, host: str) -> None:
        """Raises Refusal unless a rule allows some port of the host."""
        if any(rule.covers_host(host) for rule in self._rules):
            return
        reason = f"This room may not reach {host}."
        if not self._rules:
            reason = f"This room's network is shut, so it may not reach {host}."
        raise Refusal(reason, f"{host}:PORT" if host == HOST_LOOPBACK else host)

    def decide(self, to: Destination, method: str | None = None, path: str = "") -> bool:
        """Raises Refusal unless a rule allows the request.

        Without a method it decides on a tunnel, and returns whether that must be inspected.
        """
        rules = [rule for rule in self._rules if rule.covers(*to)]
        if not rules:
            raise Refusal(f"This room may not reach {to}.", to.as_rule)
        if method is None:
            return all(rule.needs_inspection for rule in rules)
        if not any(rule.permits(method, path) for rule in rules):
            if is_go_request(path) and any(rule.refuses_go for rule in rules):
                reason = "registries=True does not open a Go proxy, which can reach any server."
                raise Refusal(reason, f"GET {to.as_rule}")
            raise Refusal(
                f"This room may reach {to}, but not with {method} {path[:200]}.",
                f"{method} {to.as_rule}{path[:200]}",
            )
        return False

    def allows_any_address(self, to: Destination) -> bool:
        return any(rule.any_address and rule.covers(*to) for rule in self._rules)

    def for_dialling(self, to: Destination, method: str | None = None, path: str = "") -> "Policy":
        """Gives the policy that judges the addresses of a request, or without a method a tunnel.

        A registry's rule may lead to a private address, but only for what that rule allows itself.
        Otherwise `*` beside it would open a company's mirror to any method.
        """
        lenient = [rule for rule in self._rules if rule.any_address and rule.covers(*to)]
        if not lenient or (method and any(rule.permits(method, path) for rule in lenient)):
            return self
        return self._without_registries

    @cached_property
    def _without_registries(self) -> "Policy":
        return Policy([rule for rule in self._rules if not rule.any_address], self._vouched)

    def vouches_for(self, to: Destination) -> bool:
        return to.host in self._vouched or self.allows_any_address(to)

    def check_unresolved(self, to: Destination) -> None:
        """Judges a name that only the host's proxy can resolve, by its form."""
        if _names_the_machine(to.host) or (is_inner_name(to.host) and not self.vouches_for(to)):
            raise Refusal(f"{to} is not a public name, and this host cannot check its address.")

    def check_address(
        self, to: Destination, address: Address, is_own: Callable[[Address], bool]
    ) -> None:
        """Raises Refusal unless `to` may be reached at the address that it resolved to."""
        exact = Destination(str(address), to.port)
        is_named = any(rule.host == exact.host and rule.covers(*exact) for rule in self._rules)
        if is_named or self.allows_any_address(to):
            return
        if not is_public(address) or is_own(address):
            missing = Destination(HOST_LOOPBACK, to.port) if address.is_loopback else exact
            raise Refusal(f"{to} is at {address}, which is not a public address.", str(missing))
