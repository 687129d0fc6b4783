"""E2B's network settings, as a network that the tenant may have. It is never wider than asked."""

from typing import Any

from msgspec import Struct, field

from sandroom.api.specs import Network
from sandroom.server.e2b.fields import parse
from sandroom.server.e2b.sandbox import unsupported
from sandroom.service.handler import Caller

_EVERYWHERE = {"0.0.0.0/0", "::/0"}
_UNSUPPORTED = ("dnsServers", "egressProxy", "httpsPorts")


class Egress(Struct, kw_only=True, rename="camel", omit_defaults=True):
    allow_out: list[str] | None = None
    deny_out: list[str] | None = None
    internet: bool | None = field(default=None, name="allow_internet_access")


def parse_settings(settings: dict[str, Any]) -> Egress:
    if settings.get("rules"):
        raise unsupported("network rules that transform requests", "Its own API has secrets.")
    for name in _UNSUPPORTED:
        if settings.get(name):
            raise unsupported(f"the network setting {name}")
    return parse(settings, Egress)


def _all_allowed(caller: Caller) -> Network | None:
    """Gives the widest network that the caller's scopes and policy allow."""
    assert caller.policy and caller.scopes is not None
    if "doors" not in caller.scopes or not (caller.policy.allow or caller.policy.registries):
        return None
    return Network(allow=caller.policy.allow, registries=caller.policy.registries)


def _rule(entry: str) -> str:
    """Turns an entry of allow_out into a rule. A single address loses its prefix length."""
    if entry.count(":") > 1 and "[" not in entry and "://" not in entry:
        address = entry.removesuffix("/128")
        return entry if "/" in address else f"[{address}]"
    return entry.removesuffix("/32")


def network_of(egress: Egress, caller: Caller) -> Network | None:
    allowed, denied = egress.allow_out or [], set(egress.deny_out or ())
    if _EVERYWHERE & set(allowed):  # which in E2B wins over any denial
        return _all_allowed(caller)
    if allowed:
        return Network(allow=[_rule(entry) for entry in allowed])
    if egress.internet is False or "0.0.0.0/0" in denied:
        return None
    if denied:
        raise unsupported("denying only some addresses", "Name the hosts in allow_out instead.")
    return _all_allowed(caller)
