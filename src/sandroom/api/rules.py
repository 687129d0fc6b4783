"""The language of network rules: `[METHOD,...] [scheme://]host[:port][/path]`."""

import ipaddress
import re
from typing import Annotated, NamedTuple, NoReturn
from urllib.parse import unquote

from msgspec import Meta, Struct

from sandroom.api.errors import InvalidRequestError

HOST_LOOPBACK = "host.sandroom.internal"
WEB_PORTS = {"http": 80, "https": 443, "ws": 80, "wss": 443}
METHODS = frozenset({"GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"})
SSH_PORT = 22
SSH_USER = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}"
MAX_RULE_LENGTH = 2048
# The names that have an address in one room (network/names.py). They must fit a snapshot's record.
MAX_NAMES = 8192

Addresses = Annotated[dict[int, Annotated[str, Meta(max_length=253)]], Meta(max_length=MAX_NAMES)]

_NAME = re.compile(r"(?:[a-z0-9_][a-z0-9_-]{0,62}\.)*[a-z0-9_][a-z0-9_-]{0,62}")
_NUMERIC_END = re.compile(r"(?:^|\.)(?:[0-9]+|0x[0-9a-f]*)$")
_AUTHORITY = re.compile(r"(\[[^\]]*\]|[^:\[\]]*)(?::([0-9]{1,5}|\*))?")
_RULE = re.compile(
    r"(?:(?P<methods>[A-Za-z]+(?:, ?[A-Za-z]+)*) +)?(?:(?P<scheme>[A-Za-z]+)://)?"
    r"(?P<authority>[^/\s]+)(?P<path>/[!-~]*)?"
)
_SSH_RULE = re.compile(
    rf"(?P<methods>[A-Za-z, ]+ )?(?i:ssh)://(?:(?P<user>{SSH_USER})@)?(?P<rest>.*)", re.DOTALL
)
# Every request of Go's module protocol has one of these. An npm scope has more letters.
_GO_REQUEST = re.compile(r"@(?:v|latest)(?![\w-])", re.IGNORECASE)
_MISLEADING = re.compile(r"/\.{2,}(?:[/;?# ]|$)|[\\\x00-\x1f]")


def normalise_host(text: str) -> str:
    """Normalises a host name or an address. Raises ValueError for anything else."""
    if len(text) > 254:  # first, since IDNA is slow on a long name
        raise ValueError("the host name is too long")
    if text.startswith("[") and text.endswith("]") and "%" not in text:
        return str(ipaddress.IPv6Address(text[1:-1]))
    name = text.removesuffix(".").encode("idna").decode().lower()
    if _NUMERIC_END.search(name):  # resolvers read "0x7f.1" and "2130706433" as addresses
        return str(ipaddress.IPv4Address(name))
    if len(name) > 253 or not _NAME.fullmatch(name):
        raise ValueError(f"{text!r:.80} is not a host name")
    return name


def split_authority(text: str) -> tuple[str, str | None]:
    match = _AUTHORITY.fullmatch(text)
    if not match or (match[2] not in (None, "*") and not 0 < int(match[2]) < 65536):
        raise ValueError(f"{text!r:.80} is not a host with an optional port from 1 to 65535")
    return match[1], match[2]


def join_authority(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_plain_path(path: str) -> bool:
    """False if a server might resolve the path to another, as with /allowed/%2e%2e/other."""
    decoded = unquote(unquote(path))
    return not (_MISLEADING.search(decoded) or "#" in path or unquote(decoded) != decoded)


def is_go_request(path: str) -> bool:
    """True if a Go module proxy might answer the path, however often a server decodes it."""
    decoded = unquote(unquote(path))
    is_checksum_lookup = "@" in decoded.lower().partition("/lookup/")[2]
    return bool(_GO_REQUEST.search(decoded)) or is_checksum_lookup or unquote(decoded) != decoded


class Rule(Struct, frozen=True):
    host: str  # a name, an address, "*.suffix" or "*"
    ports: frozenset[int] | None  # None is any
    methods: frozenset[str] = frozenset()
    path: str = ""  # exact, or a prefix if it ends in "*"
    any_address: bool = False  # named by the host's own configuration, so it may be private
    # A Go proxy fetches from any server that a module's path names, and may share a mirror's host.
    refuses_go: bool = False

    @property
    def needs_inspection(self) -> bool:
        return bool(self.methods or self.path)

    def covers(self, host: str, port: int) -> bool:
        return (self.ports is None or port in self.ports) and self.covers_host(host)

    def covers_host(self, host: str) -> bool:
        if self.host.startswith("*"):
            return host != HOST_LOOPBACK and host.endswith(self.host[1:])
        return host == self.host

    def permits(self, method: str, path: str) -> bool:
        if self.methods and method not in self.methods:
            return False
        if self.refuses_go and is_go_request(path):
            return False
        if self.path.endswith("*"):
            return path.startswith(self.path[:-1]) and is_plain_path(path)
        return self.path in ("", path)


class SshRule(NamedTuple):
    """Lends the host's SSH login to a room's git. It opens no port."""

    user: str | None  # None is any
    rule: Rule


def _refuse(text: str, cause: object) -> NoReturn:
    raise InvalidRequestError(
        f"Bad network rule {text!r:.120}: {cause}.",
        'Rules look like "example.com", "*.example.com:8443" or "GET example.com/v1/*".',
    )


def _parse_host(pattern: str) -> str:
    if pattern == "*":
        return pattern
    if not pattern.startswith("*."):
        return normalise_host(pattern)
    # With a label in front, an address is no longer valid.
    return "*" + normalise_host("a" + pattern[1:])[1:]


def _trimmed(text: str) -> str:
    """Every rule passes here first, so no pattern sees a long text, or spaces around one."""
    if len(text) > MAX_RULE_LENGTH:  # the error leaves the text out, since it may hold a password
        _refuse("...", f"it is longer than {MAX_RULE_LENGTH:,} characters")
    return text.strip()


def parse_rule(text: str, *, any_port_by_default: bool = False) -> Rule:
    match = _RULE.fullmatch(text := _trimmed(text))
    if scp_like := re.fullmatch(r"([\w.-]+@[\w.-]+):/?([^\s/]*/\S+)", text):
        _refuse(text, "for git over SSH, write ssh://{}/{}".format(*scp_like.groups()))
    if not match:
        _refuse(text, "it is not [METHOD] host[:port][/path]")
    try:
        pattern, port = split_authority(match["authority"])
        host = _parse_host(pattern)
    except ValueError as error:
        _refuse(text, error)
    scheme, path = (match["scheme"] or "").lower(), match["path"] or ""
    methods = frozenset(re.findall("[A-Z]+", (match["methods"] or "").upper()))
    if unknown := methods - METHODS:
        _refuse(text, f"{min(unknown)} is not an HTTP method")
    if scheme and scheme not in WEB_PORTS:
        _refuse(text, f"{scheme}:// is not HTTP")
    if "*" in path[:-1] or "?" in path or not is_plain_path(path):
        _refuse(text, "a path is exact or ends in *, and has no query or dot segments")
    if path[1:2].isdigit() and path[1:].isdigit() and not host[-1].isalpha():
        _refuse(text, "address ranges are not supported")
    if host == HOST_LOOPBACK and port in (None, "*") and not any_port_by_default:
        _refuse(text, f"{HOST_LOOPBACK} needs one port")
    if port == "*" or (any_port_by_default and not port and not scheme):
        return Rule(host, None, methods, path)
    default_ports = [WEB_PORTS[scheme]] if scheme else [80, 443]
    ports = [int(port)] if port else default_ports
    return Rule(host, frozenset(ports), methods, path)


def is_ssh_rule(text: str) -> bool:
    return bool(_SSH_RULE.match(_trimmed(text)))


def parse_ssh_rule(text: str) -> SshRule:
    """Reads `[GET|POST] ssh://[user@]host[:port][/path]`. GET is a fetch, and POST a push."""
    match = _SSH_RULE.match(_trimmed(text))
    assert match
    authority, slash, path = match["rest"].lstrip().partition("/")
    if "@" in authority:  # the error leaves the text out, since it may hold a password
        _refuse("ssh://...@...", "only a plain user name may come before the @")
    port = "" if ":" in authority.rpartition("]")[2] else f":{SSH_PORT}"
    rule = parse_rule(f"{match['methods'] or ''}{authority}{port}{slash}{path}")
    if "*" in authority or rule.host == HOST_LOOPBACK or rule.methods - {"GET", "POST"}:
        _refuse(text, "an ssh:// rule names one host, as the host's ssh knows it, and GET or POST")
    return SshRule(match["user"], rule)
