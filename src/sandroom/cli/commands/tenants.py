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
    """Manage the server's tokens. Only their hashes are stored."""


@token.command()
@click.option("--tenant", "name", required=True, metavar="NAME", help="It is made if it is new.")
@click.option(
    "--scope",
    "scopes",
    multiple=True,
    metavar="NAME",
    help=f"By default all of: {', '.join(SCOPES)}. Also: operator.",
)
@click.option("--expires-in", metavar="TIME", default="unlimited", help="Such as 90d.")
@click.option("--note", default="", help="What it is for.")
def create(name: str, scopes: Sequence[str], expires_in: str, note: str) -> None:
    """Make a token, and print only that. It cannot be shown again."""
    wanted = _split_commas(scopes) or SCOPES
    for scope in wanted:
        check_scope(scope)
    seconds = parse_seconds("--expires-in", expires_in)
    click.echo(_access().create_token(tenant_name(name), wanted, seconds, printable(note)))


@token.command("ls")
@click.option("--tenant", "name", metavar="NAME")
@json_flag
def list_tokens(name: str | None, as_json: bool) -> None:
    """List tokens."""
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
    """Revoke a token. When this returns, no server accepts it."""
    _access().revoke(printable(which))
    time.sleep(CACHE_SECONDS)


@click.group()
def tenant() -> None:
    """Manage what tenants may do."""


def _read_policy(path: str) -> TenantPolicy:
    with reading_toml(Path(path)) as table:
        fields = known_keys(table, TenantPolicy.__struct_fields__, "the terms")
        if isinstance(limits := fields.get("limits"), dict):
            fields["limits"] = read_table(limits, Limits, "[limits]")
        return read_table(fields, TenantPolicy, "the terms")


def _ceiling_flags(command: F) -> F:
    ceilings = {n: ("MOST", f"The ceiling on limits.{n}.") for n in Limits.__struct_fields__}
    return with_flags(command, *limit_flags(ceilings))


@tenant.command("set")
@click.argument("name")
@click.option("--file", metavar="FILE", help="Start from the terms in this TOML file.")
@click.option("--max-rooms", type=int, help="Open at once, with databases and agents.")
@click.option("--max-snapshots", type=int)
@click.option("--max-images", type=int)
@click.option("--max-storage", metavar="SIZE", help="All that it stores, with its rooms' disks.")
@click.option("--max-buffered", metavar="SIZE", help="Its output in the server's memory.")
@click.option("--rate", type=float, help="Calls a second.")
@click.option("--queue", type=int, help="Requests that may wait for a room.")
@click.option("--queue-seconds", type=float, help="How long each may wait.")
@_ceiling_flags
@click.option("--wall", "walls", multiple=True, metavar="NAME", help="A wall that it may use.")
@click.option("--allow", multiple=True, metavar="RULE", help="The widest network rules, or none.")
@click.option(
    "--registries/--no-registries", default=None, help="Package registries, and packages=."
)
@click.option("--sudo/--no-sudo", default=None, help="sudo in its rooms and build steps.")
@click.option(
    "--mount",
    "mounts",
    multiple=True,
    metavar="PATH",
    help="A host path that it may read, or none.",
)
@click.option(
    "--writable-mount",
    "writable_mounts",
    multiple=True,
    metavar="PATH",
    help="One that it may write to, or none.",
)
@click.option(
    "--host-access/--no-host-access",
    default=None,
    help="Any host path, port and address: as good as your account.",
)
def set_policy(name: str, file: str | None, **flags: Any) -> None:
    """Change a tenant's terms. What is not named stays. Open rooms keep their old terms."""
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
    """List tenants. With --json, all their terms."""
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
