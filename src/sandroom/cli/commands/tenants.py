"""The `token` and `tenant` commands, which edit the server's access store in SANDROOM_HOME."""

import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
from msgspec.structs import asdict

from sandroom.api.limits import Limits
from sandroom.api.settings import Settings, printable
from sandroom.api.specs import checked
from sandroom.api.tenants import SCOPES, TenantPolicy, check_scope, tenant_name
from sandroom.api.toml_files import known_keys, read_table, reading_toml
from sandroom.api.units import parse_seconds
from sandroom.cli.flags import F, limit_flags, with_flags
from sandroom.cli.tables import json_flag, print_json, print_table, when
from sandroom.store.access import CACHE_SECONDS, Access
from sandroom.store.backends import open_store
from sandroom.walls.catalog import capabilities, permitted_walls


def _access() -> Access:
    return Access(open_store(Settings.from_environment()))


def _split_commas(values: Sequence[str]) -> list[str]:
    return [part.strip().lower() for value in values for part in value.split(",")]


@click.group()
def token() -> None:
    """Manage the tokens that clients of a server use.

    Only the tokens' hashes are stored.
    """


@token.command()
@click.option(
    "--tenant",
    "name",
    required=True,
    metavar="NAME",
    help="Make the token for this tenant, which is created if it is new.",
)
@click.option(
    "--scope",
    "scopes",
    multiple=True,
    metavar="NAME",
    help=f"Give the token only this scope. By default it has {', '.join(SCOPES)}. "
    "The scope operator, which reads every tenant's metrics and usage, must be named.",
)
@click.option(
    "--expires-in",
    metavar="TIME",
    default="unlimited",
    help="Let the token expire after this time, such as 90d. By default it never does.",
)
@click.option("--note", default="", help="Store a note of what it is for.")
def create(name: str, scopes: Sequence[str], expires_in: str, note: str) -> None:
    """Make a token, and print it.

    Keep it, since it cannot be shown again.
    """
    wanted = _split_commas(scopes) or SCOPES
    for scope in wanted:
        check_scope(scope)
    seconds = parse_seconds("--expires-in", expires_in)
    click.echo(_access().create_token(tenant_name(name), wanted, seconds, printable(note)))


@token.command("ls")
@click.option("--tenant", "name", metavar="NAME", help="List only this tenant's tokens.")
@json_flag
def list_tokens(name: str | None, as_json: bool) -> None:
    """List the tokens, without their secret values."""
    found = _access().tokens(name and tenant_name(name))
    if as_json:
        return print_json(found)
    rows = [
        (
            t.id,
            t.tenant,
            when(t.created),
            "revoked" if t.revoked else when(t.expires),
            "default" if t.scopes == SCOPES else ",".join(t.scopes),
            t.note,
        )
        for t in found
    ]
    print_table(("id", "tenant", "created", "expires", "scopes", "note"), rows)


@token.command()
@click.argument("which", metavar="ID_OR_TOKEN")
def revoke(which: str) -> None:
    """Revoke a token.

    Give its id from `sandroom token ls`, or the token itself. When this returns, servers refuse
    it. One that cannot reach its database may accept it for up to 15 minutes more.
    """
    _access().revoke(printable(which))
    time.sleep(CACHE_SECONDS)


@click.group()
def tenant() -> None:
    """Manage what a server's tenants may do."""


def _read_policy(path: str) -> TenantPolicy:
    with reading_toml(Path(path)) as table:
        fields = known_keys(table, TenantPolicy.__struct_fields__, "the terms")
        if isinstance(limits := fields.get("limits"), dict):
            fields["limits"] = read_table(limits, Limits, "[limits]")
        return read_table(fields, TenantPolicy, "the terms")


def _ceiling_flags(command: F) -> F:
    ceilings = {
        n: ("MOST", f"Set the highest {n} limit that its rooms may have.")
        for n in Limits.__struct_fields__
    }
    return with_flags(command, *limit_flags(ceilings))


@tenant.command("set")
@click.argument("name")
@click.option(
    "--file",
    metavar="FILE",
    help="Replace all of the tenant's terms with those in this TOML file. Other options "
    "then apply on top.",
)
@click.option(
    "--max-rooms",
    type=int,
    help="Limit its open rooms, with databases and agents. The default is 100.",
)
@click.option("--max-snapshots", type=int, help="Limit its snapshots. The default is 100.")
@click.option("--max-images", type=int, help="Limit its images. The default is 100.")
@click.option(
    "--max-storage",
    metavar="SIZE",
    help="Limit all that it stores, with its rooms' disks. The default is 100GiB.",
)
@click.option(
    "--max-buffered",
    metavar="SIZE",
    help="Limit its output that waits in the server's memory. The default is 512MiB.",
)
@click.option("--rate", type=float, help="Limit its calls each second. The default is 2000.")
@click.option(
    "--queue", type=int, help="Let this many of its requests wait for a room. The default is 32."
)
@click.option(
    "--queue-seconds",
    type=float,
    help="Let each such request wait this many seconds. The default is 5.",
)
@_ceiling_flags
@click.option(
    "--wall",
    "walls",
    multiple=True,
    metavar="NAME",
    help="Let it use only the walls that you name. By default it may use all.",
)
@click.option(
    "--allow",
    multiple=True,
    metavar="RULE",
    help='Set the widest network rules that its rooms may have, or "none". The default '
    "is *, which is any public host.",
)
@click.option(
    "--registries/--no-registries",
    default=None,
    help="Say whether its rooms may use package registries and install packages. By "
    "default they may.",
)
@click.option(
    "--sudo/--no-sudo",
    default=None,
    help="Say whether its rooms and build steps may use sudo. By default they may.",
)
@click.option(
    "--mount",
    "mounts",
    multiple=True,
    metavar="PATH",
    help='Let it mount this host path read-only or copy-on-write. "none" clears the list.',
)
@click.option(
    "--writable-mount",
    "writable_mounts",
    multiple=True,
    metavar="PATH",
    help='Let it mount this host path for writing. "none" clears the list.',
)
@click.option(
    "--host-access/--no-host-access",
    default=None,
    help="Say whether it may use any host path, port and address, which is as much as "
    "your own account can do. By default it may not.",
)
def set_policy(name: str, file: str | None, **flags: Any) -> None:
    """Change what a tenant may do.

    NAME is the tenant. Terms that you do not name stay as they are, and rooms that are already open
    keep their old terms.
    """
    stated = {key: value for key, value in flags.items() if value not in (None, ())}
    ceilings = {key: stated.pop(key) for key in Limits.__struct_fields__ if key in stated}
    if "walls" in stated:
        stated["walls"] = _split_commas(stated["walls"])
    for key in stated.keys() & {"allow", "mounts", "writable_mounts"}:
        entries = [entry for entry in stated[key] if entry.lower() != "none"]
        stated[key] = entries if key == "allow" else [*map(os.path.abspath, entries)]
    from_file = _read_policy(file) if file else None

    def change(before: TenantPolicy) -> TenantPolicy:
        base = from_file or before
        limits = Limits(**asdict(base.limits) | ceilings)
        changed = checked("terms", asdict(base) | stated | {"limits": limits}, TenantPolicy)
        for wall in permitted_walls(changed):
            capabilities(wall)  # raises for an unknown name
        return changed

    _access().change_policy(tenant_name(name), change)
    time.sleep(CACHE_SECONDS)


def _with_defaults(policy: TenantPolicy) -> dict[str, Any]:
    return asdict(policy) | {"limits": policy.ceilings, "walls": permitted_walls(policy)}


@tenant.command("ls")
@json_flag
def list_tenants(as_json: bool) -> None:
    """List the tenants and their main terms.

    With --json, all of their terms are shown.
    """
    found = _access().tenants()
    if as_json:
        return print_json({name: _with_defaults(policy) for name, policy in found.items()})
    rows = [
        (
            name,
            t.max_rooms,
            f"{t.rate:g}/s",
            t.ceilings.memory,
            ",".join(permitted_walls(t)),
            "host access" if t.host_access else " ".join(t.allow) or "none",
        )
        for name, t in found.items()
    ]
    print_table(("tenant", "rooms", "rate", "memory", "walls", "network"), rows)
