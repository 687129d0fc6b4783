"""How one of the host's tools connects to its registries: its own proxies and certificates."""

import functools
import os
import ssl
from dataclasses import dataclass, replace

from sandroom.api.rules import Rule, join_authority
from sandroom.network.proxy_settings import Proxies
from sandroom.network.trust import TrustStore

ANY_HOST = "*"
Certificate = tuple[str, str | None]  # its file, and that of its key if they are apart


@functools.lru_cache(maxsize=16)
def _context(
    trust: TrustStore, authorities: bytes, verifies: bool, own: Certificate | None, stamp: int
) -> ssl.SSLContext:
    context = trust.new_context(authorities)
    if not verifies:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    if own:
        context.load_cert_chain(*own, password="")  # or OpenSSL would ask at the terminal
    return context


@dataclass(frozen=True)
class ClientSettings:
    proxies: Proxies | None = None  # in place of the environment's
    authorities: bytes = b""  # PEM, beside those that the host trusts
    certificate: Certificate | None = None  # with which it logs in
    unverified: frozenset[str] = frozenset()  # HOST, HOST:PORT or ANY_HOST

    def verifies(self, host: str, port: int) -> bool:
        return self.unverified.isdisjoint((ANY_HOST, host, join_authority(host, port)))

    def context(self, trust: TrustStore, *, verifies: bool = True) -> ssl.SSLContext:
        if verifies and not (self.authorities or self.certificate):
            return trust.context
        try:
            stamp = os.stat(self.certificate[0]).st_mtime_ns if self.certificate else 0
            return _context(trust, self.authorities, verifies, self.certificate, stamp)
        except OSError:
            cause = "the host's client certificate is missing, malformed or locked by a password"
            raise OSError(0, cause) from None

    def without_login(self) -> "ClientSettings":
        return replace(self, certificate=None)


@dataclass(frozen=True)
class RegistryHost:
    """A host and port that a tool's settings name."""

    name: str  # as they have it, which differs from the room's name for the host's loopback
    port: int
    is_https: bool
    follows_redirects: bool = False
    client: ClientSettings = ClientSettings()
    has_client: bool = False  # False for a tool of which Sandroom reads no such settings
    paths: tuple[Rule, ...] = ()  # those of the registries on it

    def follows(self, method: str, path: str) -> bool:
        """Whether the proxy follows a redirect that answers this request."""
        return self.follows_redirects and any(rule.permits(method, path) for rule in self.paths)

    @property
    def is_verified(self) -> bool:
        return self.client.verifies(self.name, self.port)

    @property
    def has_own_tls(self) -> bool:
        """Whether a room's client could not shake hands with it, so that the proxy has to."""
        client = self.client
        return self.is_https and bool(
            client.authorities or client.certificate or not self.is_verified
        )

    def shared_with(self, other: "RegistryHost") -> "RegistryHost":
        """Joins the settings of two tools that use one host. If either verifies it, both do."""
        follows = self.follows_redirects and other.follows_redirects
        paths = self.paths + other.paths
        if not (self.has_client and other.has_client):
            kept = other if other.has_client else self
            return replace(kept, follows_redirects=follows, paths=paths)
        first, second = self.client, other.client
        client = ClientSettings(
            first.proxies or second.proxies,
            first.authorities + second.authorities,
            first.certificate or second.certificate,
            frozenset() if other.is_verified else first.unverified,
        )
        return replace(self, follows_redirects=follows, client=client, paths=paths)
