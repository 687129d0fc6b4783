"""What the operator lets a tenant do. No I/O."""

import ipaddress
import re
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple

from msgspec import Meta, Struct
from msgspec.structs import asdict, replace

from sandroom.api.errors import ForbiddenError, InvalidRequestError, suggestion
from sandroom.api.limits import MOST_IN_MEMORY, Limits, Quota
from sandroom.api.rules import HOST_LOOPBACK, Rule, is_ssh_rule, parse_rule
from sandroom.api.specs import Network
from sandroom.api.units import parse_seconds, parse_size

SCOPES = (
    *("rooms", "exec", "files", "doors", "snapshots", "images"),
    *("databases", "agents", "audit", "usage", "approvals"),
)
OPERATOR = "operator"  # a scope that no token has by default: every tenant's metrics and usage
SHARED_KERNEL = (
    "Several tenants may use containers, which share the host's kernel. Between strangers, run "
    "`sandroom tenant set NAME --wall gvisor`, and the server with SANDROOM_WALL=gvisor."
)
_NAME = re.compile(r"[a-z0-9][a-z0-9._-]{0,62}")
ASK_OPERATOR = "Ask the operator, who can change that with `sandroom tenant set`."
_CEILINGS = Limits(
    memory="4GiB",
    cpus=4,
    processes=4096,
    disk="20GiB",
    output="64MiB",
    timeout="1h",
    idle="unlimited",
    lifetime="1d",
)
Count = Annotated[int, Meta(ge=0, le=10**9)]


def tenant_name(text: str) -> str:
    if not _NAME.fullmatch(text.lower()):
        raise InvalidRequestError(
            f"{text!r:.80} cannot name a tenant.", "Use up to 63 letters, digits and ._-"
        )
    return text.lower()


def check_scope(scope: str) -> None:
    if scope not in (known := (*SCOPES, OPERATOR)):
        raise InvalidRequestError(f"There is no scope {scope!r}.", suggestion(scope, known))


def _is_special(host: str) -> bool:
    """Whether a host is an address or the host's loopback, which no wildcard covers.

    Naming an address lets a room reach it even if it is private.
    """
    try:
        return host == HOST_LOOPBACK or bool(ipaddress.ip_address(host))
    except ValueError:
        return False


def contains(outer: Rule, inner: Rule) -> bool:
    """Whether `outer` allows all that `inner` does."""
    by_wildcard = outer.host.startswith("*") and inner.host.endswith(outer.host[1:])
    by_prefix = outer.path.endswith("*") and (inner.path or "/*").startswith(outer.path[:-1])
    return (
        (outer.host == inner.host or (by_wildcard and not _is_special(inner.host)))
        and (outer.ports is None or (inner.ports is not None and inner.ports <= outer.ports))
        and (not outer.methods or (bool(inner.methods) and inner.methods <= outer.methods))
        and (outer.path in ("", inner.path) or (by_prefix and bool(inner.path)))
    )


class TenantPolicy(
    Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True
):
    """Stored as JSON, in format 2 of the store."""

    max_rooms: Count = 100  # with databases and agents
    max_snapshots: Count = 100
    max_images: Count = 100
    max_storage: int | str = "100GiB"
    max_buffered: int | str = "512MiB"  # of its output, in the memory of one server process
    rate: Annotated[float, Meta(gt=0, le=1e9)] = 2000  # calls a second
    queue: Count = 32  # requests that may wait for a room
    queue_seconds: Annotated[float, Meta(ge=0, le=3600)] = 5
    limits: Limits = Limits()  # ceilings
    walls: tuple[str, ...] | None = None  # None is all
    allow: tuple[str, ...] = ("*",)
    registries: bool = True  # and packages=
    sudo: bool = True  # a room's own code may become the room's root
    mounts: tuple[str, ...] = ()  # host paths, exactly; read-only or copy-on-write
    writable_mounts: tuple[str, ...] = ()
    host_access: bool = False  # any host path, port or address

    def __post_init__(self) -> None:
        if Network(allow=self.allow).ssh_rules():
            raise InvalidRequestError("Only host_access lends a tenant the server's SSH logins.")
        parse_size("max_storage", self.max_storage)
        parse_size("max_buffered", self.max_buffered)
        for path in (*self.mounts, *self.writable_mounts):
            if not path.startswith("/"):
                raise InvalidRequestError(f"The mount {path!r} is not an absolute path.")

    @property
    def storage_quota(self) -> int | None:
        return parse_size("max_storage", self.max_storage)

    @property
    def ceilings(self) -> Limits:
        stated = {name: value for name, value in asdict(self.limits).items() if value is not None}
        return replace(_CEILINGS, **stated)

    def fit_limits(self, limits: Limits, quota: Quota, *, counts_gas: bool) -> Limits:
        """Lowers a default or "unlimited" to its ceiling, and refuses a number above it."""
        ceilings, lowered = self.ceilings, {}
        highest = ceilings.resolve()
        for name in Limits.__struct_fields__:
            maximum, wanted = getattr(highest, name), getattr(quota, name)
            if name == "gas" and not counts_gas:
                continue
            if maximum is not None and (wanted is None or wanted > maximum):
                if name in quota.explicit:
                    raise ForbiddenError(
                        f"limits.{name} is above this tenant's ceiling of "
                        f"{getattr(ceilings, name)}.",
                        ASK_OPERATOR,
                    )
                lowered[name] = maximum
        return replace(limits, **lowered)

    @property
    def most_files_in_memory(self) -> int | None:
        """The largest disk that may be held in RAM, where it would add to the memory ceiling."""
        memory = self.ceilings.resolve().memory
        return memory and max(memory, MOST_IN_MEMORY)

    def under_ceilings(self, amounts: Mapping[str, Any]) -> dict[str, Any]:
        """Lowers the limits that Sandroom chooses for work on the tenant's behalf."""
        highest = self.ceilings.resolve()
        pairs = {name: (amount, getattr(highest, name)) for name, amount in amounts.items()}
        return {name: min(filter(None, pair), default=None) for name, pair in pairs.items()}

    def fit_seconds(self, name: str, stated: float | str) -> float | str:
        wanted = parse_seconds(name, stated)
        maximum = parse_seconds(name, getattr(self.ceilings, name))
        if maximum and wanted and wanted > maximum:
            raise ForbiddenError(
                f"The {name} is above this tenant's ceiling of {maximum:g} s.", ASK_OPERATOR
            )
        return wanted or maximum or stated

    def check_rule(self, text: str) -> None:
        rule = None if is_ssh_rule(text) else parse_rule(text)
        is_granted = rule and any(contains(parse_rule(granted), rule) for granted in self.allow)
        if not (self.host_access or is_granted):
            raise ForbiddenError(f"This tenant may not allow {text!r:.120}.", ASK_OPERATOR)

    def check_network(self, network: Network) -> None:
        for text in network.allow:
            self.check_rule(text)
        if network.registries:
            self.check_registries()

    def check_registries(self) -> None:
        if not self.registries:
            raise ForbiddenError("This tenant may not use package registries.", ASK_OPERATOR)

    def check_sudo(self) -> None:
        if not self.sudo:
            raise ForbiddenError("This tenant's rooms may not have sudo=True.", ASK_OPERATOR)

    def check_host_path(self, path: str, *, writable: bool = False) -> None:
        granted = self.writable_mounts if writable else (*self.mounts, *self.writable_mounts)
        if not (self.host_access or path in granted):
            use = "write to" if writable else "use"
            raise ForbiddenError(
                f"This tenant may not {use} {path!r:.120} on the server.",
                "room.upload() sends files from your side.",
            )

    def check_count(self, noun: str, count: int) -> None:
        if count >= (maximum := getattr(self, f"max_{noun}s")):
            raise ForbiddenError(
                f"This tenant has its {maximum} {noun}s.", f"Remove one. Or: {ASK_OPERATOR}"
            )


class Tenant(NamedTuple):
    """Whom a room is made for."""

    name: str
    policy: TenantPolicy | None = None  # None for the host's own program, which may do anything


class TokenInfo(Struct, frozen=True, kw_only=True):
    id: str
    tenant: str
    scopes: tuple[str, ...]
    created: float
    expires: float | None
    revoked: bool
    note: str
