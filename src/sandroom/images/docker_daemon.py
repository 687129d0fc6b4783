"""Reads what the host's Docker is set up for: mirrors, insecure registries and certificates.

Docker need not be installed or running.
"""

import ipaddress
import os
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import msgspec

from sandroom.api.diagnostics import logger
from sandroom.api.rules import WEB_PORTS, join_authority
from sandroom.network.certificate_files import read_certificates
from sandroom.network.client_settings import ClientSettings
from sandroom.network.policy import Destination
from sandroom.network.proxy_settings import Proxies, borrowed
from sandroom.network.trust import TrustStore

SYSTEM_FOLDER = Path("/etc/docker")


def _folders() -> list[Path]:
    """Lists those of rootless Docker, of Docker Desktop and of the system's Docker."""
    config = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    desktop = os.environ.get("DOCKER_CONFIG") or os.path.expanduser("~/.docker")
    return [Path(config, "docker"), Path(desktop), SYSTEM_FOLDER]


class _Proxies(msgspec.Struct, rename="kebab"):
    http_proxy: str = ""
    https_proxy: str = ""
    no_proxy: str = ""


class DaemonConfig(msgspec.Struct, rename="kebab"):
    registry_mirrors: list[str] | None = None
    insecure_registries: list[str] | None = None
    proxies: _Proxies | None = None

    def _mirrors(self) -> list[tuple[str, str, str]]:
        """Gives each mirror's scheme, its host and port, and its path."""
        mirrors = []
        for text in self.registry_mirrors or ():
            with suppress(ValueError, KeyError):
                url = urlsplit(text)
                host, port = url.hostname or "", url.port or WEB_PORTS[url.scheme]
                authority = host if port == 443 and "." in host else join_authority(host, port)
                mirrors += [(url.scheme, authority, url.path)] if host else []
        return mirrors

    @property
    def mirrors(self) -> str:
        """In the form of SANDROOM_REGISTRY_MIRRORS."""
        return ",".join(authority + path for _, authority, path in self._mirrors())

    def names_as_insecure(self, to: Destination) -> bool:
        named = {entry.rpartition("://")[2].rstrip("/") for entry in self.insecure_registries or ()}
        named |= {authority for scheme, authority, _ in self._mirrors() if scheme == "http"}
        return str(to) in named or (to.port in (80, 443) and to.host in named)

    @property
    def insecure_ranges(self) -> list[ipaddress.IPv4Network | ipaddress.IPv6Network]:
        ranges = []
        for entry in self.insecure_registries or ():
            with suppress(ValueError):
                ranges += [ipaddress.ip_network(entry, strict=False)] if "/" in entry else []
        return ranges

    def client_for(self, to: Destination, trust: TrustStore) -> ClientSettings:
        """Gives the proxies, and the certificates in certs.d. Blocks."""
        own = self.proxies or _Proxies()
        stated = Proxies(own.http_proxy, own.https_proxy, own.no_proxy)
        names = [str(to), to.host] if to.port == 443 else [str(to)]
        folders = [top / "certs.d" / name for top in _folders() for name in names]
        files = [file for each in folders if os.path.isdir(each) for file in sorted(each.glob("*"))]
        texts = (read_certificates(str(file)) for file in files if file.suffix == ".crt")
        pairs = [(str(f), str(f.with_suffix(".key"))) for f in files if f.suffix == ".cert"]
        return ClientSettings(
            borrowed(stated if stated.http or stated.https else None),
            trust.unknown_among(b"\n".join(texts)),
            next((pair for pair in pairs if os.access(pair[1], os.R_OK)), None),
        )


def read_daemon_config() -> DaemonConfig:
    """Reads the first daemon.json that there is. A broken one is passed over, with a warning."""
    for path in (folder / "daemon.json" for folder in _folders()):
        try:
            return msgspec.json.decode(
                path.read_text("utf-8-sig").strip() or "{}", type=DaemonConfig
            )
        except OSError:
            continue
        except (msgspec.DecodeError, UnicodeError) as error:
            logger.warning("Pulls do without %s, which is malformed: %s", path, error)
    return DaemonConfig()
