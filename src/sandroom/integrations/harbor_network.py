"""Decides what a Harbor task may reach: what it asks for, within what its caller allows. No I/O."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from sandroom.api.errors import ForbiddenError
from sandroom.api.rules import HOST_LOOPBACK, Rule
from sandroom.api.specs import Network
from sandroom.api.tenants import contains


def default_ceiling(*, is_embedded: bool) -> Network:
    """The most that a task gets unless a policy file says otherwise: public hosts, and packages.

    On a server that is ports 80 and 443, since a tenant may by default allow no others. No login
    is lent, or a task could fetch private packages and send them out.
    """
    return Network(["*:*" if is_embedded else "*"], registries="anonymous")


def _spelled_out(rule: Rule) -> Iterator[str]:
    methods = f"{','.join(sorted(rule.methods))} " if rule.methods else ""
    host = f"[{rule.host}]" if ":" in rule.host else rule.host
    for port in ["*"] if rule.ports is None else sorted(rule.ports):
        yield f"{methods}{host}:{port}{rule.path}"


def _common_rules(host: str, ceiling: Network) -> Iterator[str]:
    """Yields the rules for as much of the host, which may be a wildcard, as the ceiling allows."""
    for rule in ceiling.rules():
        if contains(rule, narrowed := replace(rule, host=host)):
            yield from _spelled_out(narrowed)
        elif contains(Rule(host, None), rule):
            yield from _spelled_out(rule)


def for_allowlist(hosts: Sequence[str], ceiling: Network) -> Network:
    """Gives the network for a task's `allowed_hosts`, which name no ports.

    A rule that names an address opens it even if it is private. So only the caller can name one.
    """
    allow: list[str] = []
    for host in hosts:
        if not (rules := list(_common_rules(host, ceiling))):
            example = f"{host}:PORT" if host == HOST_LOOPBACK else host
            example = f"[{host}]" if ":" in host else example
            raise ForbiddenError(
                f"The task's allowed_hosts has {host!r:.120}, which this run does not allow.",
                f"Add {example!r:.130} to `allow` under [network], in the file of --ek policy=.",
            )
        allow += rules
    return replace(ceiling, allow=list(dict.fromkeys(allow)), registries=False)
