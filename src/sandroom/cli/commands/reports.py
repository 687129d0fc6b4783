"""The `ls`, `rm` and `usage` commands, for the server in SANDROOM_URL or else SANDROOM_HOME."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, get_args

import click
from msgspec.structs import asdict

from sandroom.api.errors import ConflictError, NotFoundError
from sandroom.api.metering import GIB, STORAGE_KINDS, Period, RateCard, StorageUsage, UsageRow
from sandroom.api.operations import logs as log_ops
from sandroom.api.operations import rooms as ops
from sandroom.api.settings import Settings
from sandroom.api.tenants import tenant_name
from sandroom.api.units import format_size
from sandroom.cli.flags import parse_time
from sandroom.cli.tables import json_flag, print_csv, print_json, print_table, when
from sandroom.cli.wrap import REVIEW_LABEL
from sandroom.sdk.transport.holders import locate
from sandroom.sdk.transport.link import finish
from sandroom.sdk.transport.routing import DEFAULT_LINK, call_now, default_client

_MOST_CLOSED = 1000


def _rooms_of_this_machine() -> list[dict[str, Any]]:
    from sandroom.rooms.run_store import RunStore

    records = RunStore(Settings.from_environment())
    try:
        created = records.read(lambda database: database.open_rooms())
    finally:
        records.close()
    return [
        {
            "id": e.room,
            "tenant": e.tenant,
            "wall": e.detail.pop("wall"),
            "created": e.time,
            "doors": e.detail,
        }
        for e in created
    ]


def _kept_until(room: dict[str, Any]) -> str:
    if not room["kept"]:
        return "no"
    return f"until {when(room['expires'])}" if room["expires"] else "yes"


def _list_closed_rooms(*, as_json: bool) -> None:
    rooms = call_now(None, log_ops.ListClosedRooms(first=_MOST_CLOSED))
    if as_json:
        return print_json(rooms)
    rows = [(r.id, r.name, r.wall or "", when(r.closed), r.reason) for r in rooms]
    print_table(("id", "name", "wall", "closed", "reason"), rows)


@click.command("ls")
@click.option(
    "--closed", is_flag=True, help=f"List the last {_MOST_CLOSED} rooms that closed instead."
)
@json_flag
def list_rooms(closed: bool, as_json: bool) -> None:
    """List the open rooms and the kept ones."""
    if closed:
        return _list_closed_rooms(as_json=as_json)
    found: list[dict[str, Any]]
    if default_client():
        found = [asdict(r) | {"wall": r.enforced.wall} for r in call_now(None, ops.ListRooms())]
    else:
        kept = call_now(None, ops.ListRooms())  # this process has no other rooms
        found = [room | {"state": "running", "kept": False} for room in _rooms_of_this_machine()]
        found += [asdict(r) | {"wall": r.enforced.wall, "tenant": "local"} for r in kept]
        found.sort(key=lambda room: room["created"])
    if as_json:
        return print_json(found)
    second = "state" if default_client() else "tenant"
    rows = [
        (r["id"], r[second], r["wall"], when(r["created"]), _kept_until(r), " ".join(r["doors"]))
        for r in found
    ]
    print_table(("id", second, "wall", "created", "kept", "doors"), rows)


def _refuse_reviewed(room: str) -> None:
    with suppress(NotFoundError):
        if REVIEW_LABEL in finish(locate(DEFAULT_LINK.sync, ops.GetRoom(room=room)))[1].labels:
            raise ConflictError(
                f"{room} belongs to `wrap --review`, and closing it would lose its changes.",
                "End that wrap instead, which keeps them.",
            )


@click.command("rm")
@click.argument("rooms", metavar="ROOM...", nargs=-1, required=True)
def remove_rooms(rooms: Sequence[str]) -> None:
    """Destroy rooms with their files.

    Each ROOM is the id of a kept room, a shared one or a server's.
    """
    for room in rooms:
        try:
            if not default_client():
                _refuse_reviewed(room)
            finish(locate(DEFAULT_LINK.sync, ops.CloseRoom(room=room)))
        except NotFoundError as error:
            if not default_client():
                error.hint = (
                    "Another process's room can be closed only if that has called share_rooms(). "
                    "For a server's rooms, set SANDROOM_URL and SANDROOM_TOKEN."
                )
            raise


def _usage_rows(tenant: str | None, since: float, until: float, by: Period) -> list[UsageRow]:
    op = log_ops.ListUsage(since=since, until=until, by=by, all_tenants=tenant is not None)
    if default_client():
        return [row for row in call_now(None, op) if tenant in (None, row.tenant)]
    from sandroom.rooms.run_store import RunStore
    from sandroom.store.usage import report

    records = RunStore(Settings.from_environment())
    try:
        return records.read(lambda _: report(records.sql, tenant, op))
    finally:
        records.close()


def _storage_rows(tenant: str | None) -> list[StorageUsage]:
    from sandroom.cli.storage_report import stored_here

    if default_client():
        rows = call_now(None, log_ops.ListStorage(all_tenants=tenant is not None))
    else:
        rows = stored_here(Settings.from_environment())
    return [row for row in rows if tenant in (None, row.tenant)]


def _show_storage(tenant: str | None, *, as_csv: bool, as_json: bool) -> None:
    from sandroom.cli.storage_report import print_storage

    rows = _storage_rows(tenant)
    if as_json:
        return print_json(rows)
    if not as_csv:
        return print_storage(rows)
    cells = [
        (row.tenant, row.bytes, row.quota, *(row.kinds.get(kind, 0) for kind in STORAGE_KINDS))
        for row in rows
    ]
    print_csv(("tenant", "bytes", "quota", *STORAGE_KINDS), cells)


@click.command()
@click.option(
    "--tenant",
    metavar="NAME",
    help="Show only this tenant. On a server, that needs a token with the operator scope.",
)
@click.option(
    "--since",
    default="1970-01-01",
    metavar="WHEN",
    help="Count from this date in UTC. It can be an age, such as 7d.",
)
@click.option("--until", default="9999-01-01", metavar="WHEN", help="Count up to this date or age.")
@click.option(
    "--by",
    type=click.Choice(get_args(Period), case_sensitive=False),
    default="total",
    show_default=True,
    help="Show a row for each such period.",
)
@click.option("--rates", metavar="FILE", help="Add costs, with the prices in this TOML rate card.")
@click.option("--storage", is_flag=True, help="Show what is stored now, and the quota, instead.")
@click.option("--csv", "as_csv", is_flag=True, help="Print the rows as CSV.")
@json_flag
def usage(
    tenant: str | None,
    since: str,
    until: str,
    by: Period,
    rates: str | None,
    storage: bool,
    as_csv: bool,
    as_json: bool,
) -> None:
    """Show what rooms have used.

    For each tenant and wall, this shows the rooms that started, their time awake, and their CPU
    time, memory and network traffic.
    """
    if storage:
        return _show_storage(tenant and tenant_name(tenant), as_csv=as_csv, as_json=as_json)
    card = RateCard.load(rates) if rates else None
    rows = _usage_rows(
        tenant and tenant_name(tenant),
        parse_time("--since", since, UTC),
        parse_time("--until", until, UTC),
        by,
    )
    rows = card.priced(rows) if card else rows
    if as_json:
        return print_json(rows)
    starts = [datetime.fromtimestamp(row.time, UTC).strftime("%Y-%m-%dT%H:%MZ") for row in rows]
    if as_csv:
        cells = [
            [*(asdict(row) | {"time": t}).values()] for row, t in zip(rows, starts, strict=True)
        ]
        return print_csv(UsageRow.__struct_fields__, cells)
    has_cost = any(row.cost is not None for row in rows)
    headings = ["tenant", "wall", "from", "rooms", "awake s", "cpu s", "memory GiB s", "network"]
    if has_cost:
        headings.append("cost")
    cells = []
    for row, start in zip(rows, starts, strict=True):
        line = [row.tenant, row.wall, start, row.rooms, f"{row.awake_seconds:.1f}"]
        line += [f"{row.cpu_seconds:.2f}", f"{row.memory_seconds / GIB:.3f}"]
        line.append(format_size(row.network_sent + row.network_received))
        if has_cost:
            line.append(f"{row.cost or 0:.6f} {row.currency}")
        cells.append(line)
    print_table(headings, cells)
