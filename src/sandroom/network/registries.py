"""The package registries as a room sees them, and those of the host's pip, uv and apt."""

import netrc
import os
import re
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

from msgspec.structs import replace

from sandroom.api.audit import without_logins
from sandroom.api.errors import PackageError
from sandroom.api.rules import HOST_LOOPBACK, WEB_PORTS, Rule, normalise_host
from sandroom.api.specs import PRIVATE_FOLDER
from sandroom.linux.host.apt_logins import apt_login
from sandroom.linux.host.apt_pins import pins_for_room
from sandroom.linux.host.apt_sources import APT_FOLDER, sources_for_room
from sandroom.network.certificate_files import read_certificates
from sandroom.network.client_settings import ClientSettings, RegistryHost
from sandroom.network.pip_settings import host_pip_settings
from sandroom.network.policy import Destination
from sandroom.network.proxy_settings import Proxies, borrowed
from sandroom.network.registry_paths import READ_METHODS, RegistryLogin, registry_paths
from sandroom.network.requests import LOOPBACK_NAMES
from sandroom.network.trust import host_trust
from sandroom.network.uv_settings import UvIndex, host_client, host_indexes, uv_config

_MIN_TOKEN_LENGTH = 24
_MAX_SOURCES = 100
# A run of a URL's path that is too long and too mixed to be a word.
_TOKEN = re.compile(r"(?=[A-Za-z]{0,64}(?:\d|[a-z][A-Z]))[A-Za-z\d]{16,}|[0-9a-f-]{36}")
_TOOL_TIMEOUT = 60
_FIRST_UNPRIVILEGED_PORT = 1024
CONFIG_FOLDER = f"{PRIVATE_FOLDER}/config"
MAVENRC = "/etc/mavenrc"
URL = re.compile(r"https?://\S+")
# On these, the path begins with a bucket, and anybody can have one whose requests they see.
_OBJECT_STORE = re.compile(
    r"storage\.googleapis\.com|s3(?:[.-][a-z0-9.-]+)?\.amazonaws\.com(?:\.cn)?"
)


def _destination(address: str) -> Destination:
    url = urlsplit(address)
    name = url.netloc.rpartition("@")[2].removesuffix(f":{url.port}")
    to = Destination(normalise_host(name), url.port or WEB_PORTS[url.scheme])
    is_local = to.is_host_loopback or to.host == "localhost"
    return Destination(HOST_LOOPBACK, to.port) if is_local else to


def _with_login(address: str, user: str, password: str) -> str:
    url = urlsplit(address)
    if "@" in url.netloc or not (user and password):
        return address
    login = f"{quote(user, safe='')}:{quote(password, safe='')}"
    return url._replace(netloc=f"{login}@{url.netloc}").geturl()


def with_netrc_login(address: str, *, by_port: bool = False) -> str:
    """Adds the login that .netrc has for exactly that host, and never its `default` entry."""
    url, path = urlsplit(address), os.environ.get("NETRC") or Path.home() / ".netrc"
    with suppress(OSError, UnicodeError, netrc.NetrcParseError):
        machine = url.netloc if by_port else url.hostname or ""
        if machine != "default" and (entry := netrc.netrc(path).hosts.get(machine)):
            return _with_login(address, entry[0], entry[2] or "")
    return address


def _read_rule(to: Destination, path: str, *, only_below: bool = False) -> Rule:
    """Makes the rule for reading from a registry, whose URL has that path."""
    pattern = f"{path}*" if only_below else ""
    if not pattern and _OBJECT_STORE.fullmatch(to.host):
        pattern = f"/{path.lstrip('/').partition('/')[0]}/*"
    return Rule(to.host, frozenset([to.port]), READ_METHODS, pattern, refuses_go=True)


@dataclass
class Registries:
    """The rules, secrets, variables and files that let a room install packages."""

    tool: str = "registry"  # whose settings these are, which keeps the tools' markers apart
    rules: list[Rule] = field(default_factory=list)
    # Hosts that the tools are pointed at, and that only the caller's own rules can open.
    unopened: list[Rule] = field(default_factory=list)
    secrets: dict[str, RegistryLogin] = field(default_factory=dict)  # by their markers in `env`
    env: dict[str, str] = field(default_factory=dict)
    config_files: dict[str, str] = field(default_factory=dict)  # may name secrets, as `env` does
    files: dict[str, str] = field(default_factory=dict)  # the same, for the host's system only
    links: dict[str, str] = field(default_factory=dict)  # symlinks to make, and their targets
    failures: dict[str, str] = field(default_factory=dict)  # why a tool's settings are missing
    # Indexes on the host's loopback. The room reaches them at the same address as the host does,
    # since package managers write that address into lock files.
    forwarded_ports: set[int] = field(default_factory=set)
    local_links: list[str] = field(default_factory=list)  # folders of the host
    local_index: str | None = None
    pip_indexes: list[str] = field(default_factory=list)  # the main one first
    is_pip_default: bool = False  # whether pip's main index is the public one
    has_token_in_url: bool = False  # in a path or a query, where no secret can stand for it
    lends_logins: bool = True  # if not, those that are kept apart from a URL are not even read
    hosts: dict[Destination, RegistryHost] = field(default_factory=dict)
    client: ClientSettings | None = None  # the tool's, for the URLs that are added from now on
    # For hosts that no tool's settings name, such as an image's own package sources.
    pip_proxies: Proxies | None = None
    apt_proxies: Proxies | None = None

    @property
    def has_login(self) -> bool:
        return bool(self.secrets) or self.has_token_in_url

    def update(self, other: "Registries") -> None:
        """Adds what another tool is set up for."""
        self.rules += other.rules
        self.unopened += other.unopened
        self.secrets |= other.secrets
        self.env |= other.env
        self.files |= other.files
        self.config_files |= other.config_files
        self.links |= other.links
        self.failures |= other.failures
        self.forwarded_ports |= other.forwarded_ports
        self.apt_proxies = self.apt_proxies or other.apt_proxies
        for to, host in other.hosts.items():
            self._add_host(to, host)

    def _add_host(self, to: Destination, host: RegistryHost) -> None:
        self.hosts[to] = self.hosts[to].shared_with(host) if to in self.hosts else host

    def allow_public(self, rules: Sequence[Rule], proxies: Proxies | None = None) -> None:
        """Adds rules from `public_sources`. Plain HTTP is taken to be apt's."""
        self.rules += rules
        for to in (Destination(rule.host, port) for rule in rules for port in rule.ports or ()):
            own = proxies or (self.apt_proxies if to.port == 80 else None)
            client = ClientSettings(own or borrowed(self.pip_proxies))
            self.hosts.setdefault(to, RegistryHost(*to, to.port != 80, client=client))

    def rules_beside(self, allowed: Sequence[Rule]) -> list[Rule]:
        """Gives the rules to add to the caller's. A host that those name may be private."""
        named = [
            rule
            for rule in self.unopened
            if any(each.covers(rule.host, port) for each in allowed for port in rule.ports or ())
        ]
        return self.rules + named

    def require(self, tool: str) -> None:
        """Raises PackageError if the tool's settings could not be read."""
        if tool in self.failures:
            raise PackageError(self.failures[tool], f"Check that {tool} works on the host.")

    def add_login(self, value: str, *addresses: str) -> str:
        """Makes `value` a secret for reading from the URLs' registries. Returns its marker.

        One value has one marker, since pip and uv remember a single login for each host.
        """
        same = (marker for marker, login in self.secrets.items() if login.value == value)
        marker = next(same, f"<{self.tool} login {len(self.secrets)}>")
        login = self.secrets.get(marker)
        hosts, paths = ([*login.hosts], [*login.paths]) if login else ([], [])
        for address in addresses:
            hosts.append(f"GET,HEAD {(to := _destination(address))}")
            paths.append(registry_paths(self.tool, to, urlsplit(address).path))
        self.secrets[marker] = RegistryLogin(value, hosts, tuple(paths))
        return marker

    def add_user_name(self, name: str, *addresses: str) -> str:
        """Like `add_login`. A short name stays plain, since the index's own pages may have it."""
        return name if len(name) < _MIN_TOKEN_LENGTH else self.add_login(name, *addresses)

    def use_uv_as_pip(self) -> None:
        """Points uv at pip's indexes, for Sandroom's own installs, where it reads no config."""
        settings = {"UV_DEFAULT_INDEX": self.pip_indexes[:1], "UV_INDEX": self.pip_indexes[1:]}
        self.env |= {name: " ".join(urls) for name, urls in settings.items() if urls}

    def allow_url(
        self,
        address: str,
        *,
        with_login: bool = True,
        only_below: bool = False,
        is_default: bool = False,
    ) -> str:
        """Allows reading from the URL's host. Returns the URL that the room should use.

        A login in the URL becomes a secret. `only_below` limits the rule to the URL's path.
        `is_default` marks a tool's public registry, where anybody can publish, so that its
        redirects are not followed.
        """
        url, to = urlsplit(address), _destination(address)
        authority = url.netloc.rpartition("@")[2]
        self.has_token_in_url |= bool(url.query or _TOKEN.search(url.path))
        if to.host == HOST_LOOPBACK:
            if to.port >= _FIRST_UNPRIVILEGED_PORT and url.hostname in LOOPBACK_NAMES:
                self.forwarded_ports.add(to.port)
            else:
                authority = str(to)
        self.rules.append(
            replace(_read_rule(to, url.path, only_below=only_below), any_address=True)
        )
        client = self.client or ClientSettings()
        host = RegistryHost(
            (url.hostname or "") if to.host == HOST_LOOPBACK else to.host,
            to.port,
            is_https=url.scheme == "https",
            follows_redirects=not is_default,
            client=client if self.lends_logins else client.without_login(),
            has_client=self.client is not None,
            paths=(registry_paths(self.tool, to, url.path),),
        )
        self._add_host(to, host)
        login = [""] if with_login and url.password and not url.username else []
        for part in (url.username, url.password) if with_login else ():
            if part and part == url.username and url.password and len(part) < _MIN_TOKEN_LENGTH:
                login.append(part)  # a plain name, which the index's own pages may contain
            elif part:
                login.append(self.add_login(unquote(part), address))
        if login:
            authority = f"{':'.join(login)}@{authority}"
        return url._replace(netloc=authority).geturl()


def public_sources(text: str) -> list[Rule]:
    """Makes rules for the URLs in `text`: read-only, and only at public addresses."""
    rules = []
    without_comments = "\n".join(line.partition("#")[0] for line in text.splitlines())
    for address in URL.findall(without_comments)[:_MAX_SOURCES]:
        with suppress(ValueError):
            url = urlsplit(address)
            host = normalise_host(url.hostname or "")
            # A rule that names an address, or the host's loopback, would open just that.
            if host != HOST_LOOPBACK and not host.rpartition(".")[2].isdigit():
                to = Destination(host, url.port or WEB_PORTS[url.scheme])
                rules.append(_read_rule(to, url.path))
    return rules


def output_of(*command: str, **env: str) -> str:
    """Runs one of the host's tools. It runs in /, so that a project's files cannot open a door."""
    try:
        done = subprocess.run(
            command,
            cwd="/",
            env=os.environ | env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=_TOOL_TIMEOUT,
        )
    except subprocess.TimeoutExpired:
        raise PackageError(f"{command[0]} did not end in {_TOOL_TIMEOUT} s.") from None
    if done.returncode:
        raise PackageError(f"{command[0]} failed: {without_logins(done.stderr.strip())[-300:]}")
    return done.stdout


def read_config(path: Path) -> str:
    """Returns a tool's file, or "" if this account has none there."""
    is_readable = path.is_absolute() and os.path.isfile(path) and os.access(path, os.R_OK)
    return path.read_text(encoding="utf-8-sig") if is_readable else ""


def _local_path(location: str) -> str:
    return unquote(urlsplit(location).path) if location.startswith("file:") else location


def add_pip(found: Registries) -> None:
    pip = host_pip_settings(output_of)
    found.pip_proxies = Proxies(pip.proxy, pip.proxy) if pip.proxy else None
    found.client = ClientSettings(
        found.pip_proxies,
        host_trust().unknown_among(read_certificates(pip.cert)),
        (os.path.expanduser(pip.client_cert), None) if pip.client_cert else None,
        frozenset(pip.trusted_hosts),
    )

    def allow(url: str) -> str:
        if urlsplit(url).hostname in pip.default_hosts:
            return found.allow_url(url, is_default=True)
        return found.allow_url(with_netrc_login(url) if found.lends_logins else url)

    indexes = [allow(url) for url in pip.indexes if URL.match(url)]
    links = [allow(url) for url in pip.links if URL.match(url)]
    for url in pip.file_hosts:
        allow(url)
    local = (os.path.abspath(_local_path(link)) for link in pip.links if not URL.match(link))
    found.local_links = [path for path in local if os.path.isdir(path)]
    if pip.indexes and not URL.match(pip.indexes[0]):
        found.local_index = _local_path(pip.indexes[0])
    found.pip_indexes = indexes
    found.is_pip_default = pip.is_default
    unencrypted = [urlsplit(url) for url in indexes + links if url.startswith("http:")]
    settings = {
        "PIP_INDEX_URL": indexes[:1],
        "PIP_EXTRA_INDEX_URL": indexes[1:],
        "PIP_FIND_LINKS": links,
        "PIP_TRUSTED_HOST": [url.netloc.rpartition("@")[2] for url in unencrypted],
        "PIP_NO_INDEX": [] if indexes else ["1"],
    }
    found.env |= {name: " ".join(values) for name, values in settings.items() if values}


def add_uv(found: Registries) -> None:
    """Configures uv by a file, since `uv add` copies an index from a variable to pyproject.toml."""
    found.client, indexes = host_client(), []
    for index in host_indexes():
        if URL.match(index.url):
            url = with_netrc_login(index.url_with_login) if found.lends_logins else index.url
            indexes.append(replace(index, url=found.allow_url(url)))
    if not indexes:
        indexes = [UvIndex(url) for url in found.pip_indexes[1:]]
    if not any(index.default for index in indexes) and not found.is_pip_default:
        indexes += [UvIndex(url, default=True) for url in found.pip_indexes[:1]]
    if indexes:
        found.config_files[f"{CONFIG_FOLDER}/uv/uv.toml"] = uv_config(indexes)
        found.env["XDG_CONFIG_DIRS"] = f"{CONFIG_FOLDER}:/etc/xdg"


def add_apt(found: Registries) -> None:
    def allow(url: str) -> str:
        if not found.lends_logins:
            return found.allow_url(url, with_login=False)
        return found.allow_url(_with_login(url, *apt_login(APT_FOLDER, url)))

    found.env["DEBIAN_FRONTEND"] = "noninteractive"
    found.files |= sources_for_room(APT_FOLDER, allow)
    found.files |= pins_for_room(APT_FOLDER)
