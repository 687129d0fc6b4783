"""Reads the proxies and certificates with which the host's apt reaches each source."""

import shutil
from dataclasses import replace

from sandroom.network.certificate_files import read_certificates
from sandroom.network.client_settings import ANY_HOST, ClientSettings
from sandroom.network.proxy_settings import Proxies
from sandroom.network.registries import Registries, output_of
from sandroom.network.trust import host_trust

_FALSE = ("no", "false", "without", "off", "disable", "0")


def _options() -> dict[str, str]:
    if not (program := shutil.which("apt-config")):
        return {}
    listed = output_of(program, "dump", "--no-empty", "--format", "%f=%v%n", "Acquire")
    pairs = (line.partition("=") for line in listed.splitlines())
    return {name.lower().removeprefix("acquire::"): value for name, _, value in pairs}


def _proxies(options: dict[str, str], host: str) -> Proxies | None:
    """A setting for one host wins, and one for http also serves https."""
    usual = Proxies.from_environment()

    def stated(scheme: str) -> tuple[str, str]:
        own = options.get(f"{scheme}::proxy::{host}") or options.get(f"http::proxy::{host}")
        general = options.get(f"{scheme}::proxy") or options.get("http::proxy", "")
        return (own, "") if own else (general, usual.no_proxy)

    (http, no_proxy), (https, _) = stated("http"), stated("https")
    if not (http or https):
        return None
    urls = (http or usual.http, https or usual.https)
    http, https = ("" if url == "DIRECT" or url.lower() in _FALSE else url for url in urls)
    return Proxies(http, https, no_proxy)


def _client(options: dict[str, str], host: str) -> ClientSettings:
    def tls(name: str) -> str:
        keys = (f"https::{host}::{name}", f"https::{name}::{host}", f"https::{name}")
        return next((options[key] for key in keys if key in options), "")

    return ClientSettings(
        _proxies(options, host),
        host_trust().unknown_among(read_certificates(tls("cainfo"))),
        (tls("sslcert"), tls("sslkey") or None) if tls("sslcert") else None,
        frozenset([ANY_HOST] if tls("verify-peer").lower() in _FALSE else []),
    )


def add_apt_client(found: Registries) -> None:
    """Call it once the sources have been added."""
    options = _options()
    found.apt_proxies = _proxies(options, "")
    for to, host in found.hosts.items():
        client = _client(options, host.name)
        lent = client if found.lends_logins else client.without_login()
        found.hosts[to] = replace(host, client=lent, has_client=True)
