"""One handler for each operation on rooms, with the name of its audit event."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from msgspec.structs import replace

from sandroom.api import results
from sandroom.api.capture import Emit
from sandroom.api.errors import InvalidRequestError, NotFoundError
from sandroom.api.metering import UsageRow
from sandroom.api.operations import rooms as ops
from sandroom.api.specs import RoomSpec, check_secret_name
from sandroom.api.units import parse_seconds
from sandroom.rooms.engine import Engine
from sandroom.rooms.features import commands, files
from sandroom.rooms.features.contexts import Contexts
from sandroom.rooms.features.processes import Processes, Spawned
from sandroom.rooms.features.sleep_timer import SleepTimer
from sandroom.rooms.features.watches import Watches
from sandroom.rooms.linux_room import LinuxRoom
from sandroom.rooms.room import LiveRoom
from sandroom.service.authority import check_on_room
from sandroom.service.registry import Caller, in_engine, in_room

in_room(ops.Exec, "exec", streams=True)(commands.execute)
in_room(ops.ReadFile, "file.read")(files.read_file)
in_room(ops.WriteFile, "file.write")(files.write_file)
in_room(ops.ListFiles)(files.list_files)
in_room(ops.Stat)(files.stat_file)
in_room(ops.MakeFolder, "file.mkdir")(files.make_folder)
in_room(ops.MakeLink, "file.link")(files.make_link)
in_room(ops.Move, "file.move")(files.move)
in_room(ops.Remove, "file.remove")(files.remove)


@in_engine(ops.CreateRoom)
async def _create_room(engine: Engine, caller: Caller, op: ops.CreateRoom) -> results.RoomInfo:
    return (await engine.create(caller.tenant, op.spec)).info


@in_engine(ops.GetRoom)
async def _get_room(engine: Engine, caller: Caller, op: ops.GetRoom) -> results.RoomInfo:
    return await engine.describe(caller.tenant, op.room)


@in_engine(ops.CloseRoom)
async def _close_room(engine: Engine, caller: Caller, op: ops.CloseRoom) -> None:
    if room := engine.find(caller.tenant, op.room):
        await room.close()
    elif isinstance(why := await engine.why_gone(caller.tenant, op.room), NotFoundError):
        raise why


@in_engine(ops.ListRooms)
async def _list_rooms(engine: Engine, caller: Caller, op: ops.ListRooms) -> list[results.RoomInfo]:
    return [room.info for room in engine.rooms(caller.tenant)]


@in_room(ops.SetLifetime, "room.lifetime", wakes=False, any_wall=True)
async def _set_lifetime(room: LiveRoom, op: ops.SetLifetime) -> results.RoomInfo:
    room.set_lifetime(parse_seconds("lifetime", op.lifetime))
    return room.info


@in_engine(ops.GetUsage)
async def _get_usage(engine: Engine, caller: Caller, op: ops.GetUsage) -> results.Usage:
    return await engine.usage(caller.tenant, op.room)


@in_engine(ops.GetVersions)
async def _get_versions(engine: Engine, caller: Caller, op: ops.GetVersions) -> results.Versions:
    from sandroom.rooms.versions import versions_of

    return await versions_of(await engine.open_room(caller.tenant, op.room), engine.walls)


@in_engine(ops.ForkRoom)
async def _fork(engine: Engine, caller: Caller, op: ops.ForkRoom) -> results.RoomInfo:
    room = await engine.open_room(caller.tenant, op.room)
    check_on_room(caller, op, room.spec)
    return (await engine.fork(room)).info


@asynccontextmanager
async def _one_more_snapshot(engine: Engine, caller: Caller) -> AsyncIterator[None]:
    """Those under way count too."""
    under_way = engine.snapshots.under_way
    others = under_way[caller.tenant]
    under_way[caller.tenant] += 1
    try:
        if caller.policy:
            held = await asyncio.to_thread(engine.snapshots.list, caller.tenant)
            caller.policy.check_count("snapshot", len(held) + others)
        yield
    finally:
        under_way[caller.tenant] -= 1


@in_engine(ops.TakeSnapshot)
async def _snapshot(engine: Engine, caller: Caller, op: ops.TakeSnapshot) -> results.Snapshot:
    room = await engine.open_room(caller.tenant, op.room)
    async with _one_more_snapshot(engine, caller):
        return await engine.snapshots.take(room, op.expires_in, op.files_only)


@in_engine(ops.ListSnapshots)
async def _list_snapshots(
    engine: Engine, caller: Caller, op: ops.ListSnapshots
) -> list[results.Snapshot]:
    return await asyncio.to_thread(engine.snapshots.list, caller.tenant)


@in_engine(ops.RemoveSnapshot)
async def _remove_snapshot(engine: Engine, caller: Caller, op: ops.RemoveSnapshot) -> None:
    await engine.snapshots.remove(caller.tenant, op.snapshot)


@in_engine(ops.ReadSnapshot)
async def _read_snapshot(engine: Engine, caller: Caller, op: ops.ReadSnapshot) -> bytes:
    return await engine.snapshots.read(caller.tenant, op.snapshot, op.offset, op.length)


@in_engine(ops.ImportSnapshot)
async def _import_snapshot(
    engine: Engine, caller: Caller, op: ops.ImportSnapshot
) -> results.Snapshot:
    async with _one_more_snapshot(engine, caller):
        return await engine.snapshots.take_in(caller.tenant, op.upload, op.expires_in)


@in_room(ops.SleepRoom, wakes=False, any_wall=True)
async def _sleep(room: LiveRoom, op: ops.SleepRoom) -> None:
    if op.to_disk and op.after is not None:
        raise InvalidRequestError("Pass either after or to_disk.")
    if op.to_disk:
        await room.sleep_on_disk()
    elif op.after is None:
        room.sleep()
    else:
        room.part(SleepTimer).set(parse_seconds("after", op.after))


@in_room(ops.SetLabels, wakes=False, any_wall=True)
async def _set_labels(room: LiveRoom, op: ops.SetLabels) -> results.RoomInfo:
    merged = {**room.spec.labels, **op.labels}
    checked = RoomSpec(labels={name: text for name, text in merged.items() if text is not None})
    room.spec = replace(room.spec, labels=checked.labels)
    return room.info


@in_room(ops.RunCell, "run", streams=True)
async def _run_cell(room: LinuxRoom, op: ops.RunCell, emit: Emit | None) -> results.Cell:
    return await room.part(Contexts).get(op.context).run(op, emit)


@in_room(ops.InterruptCell, "run.interrupt")
async def _interrupt(room: LinuxRoom, op: ops.InterruptCell) -> None:
    room.part(Contexts).get(op.context).interrupt()


def _process(room: LinuxRoom, op: ops.OnProcess[Any]) -> Spawned:
    return room.part(Processes).get(op.process)


@in_room(ops.Spawn, "process.spawn")
async def _spawn(room: LinuxRoom, op: ops.Spawn) -> results.ProcessInfo:
    return await room.part(Processes).spawn(op)


@in_room(ops.ListProcesses, wakes=False)
async def _list_processes(room: LinuxRoom, op: ops.ListProcesses) -> list[results.ProcessInfo]:
    return room.part(Processes).describe()


@in_room(ops.ReadOutput)
async def _read_output(room: LinuxRoom, op: ops.ReadOutput) -> results.Output:
    return await _process(room, op).read(op.offset)


@in_room(ops.WriteInput)
async def _write_input(room: LinuxRoom, op: ops.WriteInput) -> None:
    await _process(room, op).write(op.data, op.end)


@in_room(ops.Resize)
async def _resize(room: LinuxRoom, op: ops.Resize) -> None:
    _process(room, op).stream.resize(op.rows, op.columns)


@in_room(ops.Signal, "process.signal")
async def _signal(room: LinuxRoom, op: ops.Signal) -> None:
    _process(room, op).signal(op.signal)


@in_room(ops.Wait)
async def _wait(room: LinuxRoom, op: ops.Wait) -> results.Result:
    return await _process(room, op).wait(op.timeout)


@in_room(ops.StartWatch)
async def _start_watch(room: LinuxRoom, op: ops.StartWatch) -> str:
    return await room.part(Watches).start(op)


@in_room(ops.ReadWatch)
async def _read_watch(room: LinuxRoom, op: ops.ReadWatch) -> list[results.FileEvent]:
    return await room.part(Watches).read(op)


@in_room(ops.StopWatch, wakes=False)
async def _stop_watch(room: LinuxRoom, op: ops.StopWatch) -> None:
    room.part(Watches).stop(op.watch)


@in_room(ops.SetNetwork, "network.changed", any_wall=True)
async def _set_network(room: LiveRoom, op: ops.SetNetwork) -> None:
    await room.network.set_network(op.network)


@in_room(ops.SetSecret, wakes=False, any_wall=True)
async def _set_secret(room: LiveRoom, op: ops.SetSecret) -> None:
    check_secret_name(op.name)
    door = room.network
    if op.secret:
        room.audit.record("secret.set", name=op.name, hosts=op.secret.hosts)
    elif not door.has_known(op.name):
        raise NotFoundError(f"The room has no secret {op.name!r}.", "Check the name.")
    else:
        room.audit.record_end("secret.revoked", name=op.name)
    door.set_secret(op.name, op.secret)
    secrets = {name: s for name, s in {**room.spec.secrets, op.name: op.secret}.items() if s}
    env = {name: value for name, value in room.spec.env.items() if name != op.name}
    room.spec = replace(room.spec, secrets=secrets, env=env)


# Doors import what they need on first use: a room without them starts sooner.


@in_room(ops.Expose, "port.expose")
async def _expose(room: LinuxRoom, op: ops.Expose) -> str:
    from sandroom.rooms.doors.ports import Ports

    url = await room.part(Ports).expose(op.port)
    room.ports.add(op.port)
    return url


@in_room(ops.Unexpose, "port.unexpose")
async def _unexpose(room: LinuxRoom, op: ops.Unexpose) -> None:
    from sandroom.rooms.doors.ports import Ports

    room.ports.discard(op.port)
    await room.part(Ports).unexpose(op.port)


@in_room(ops.ReadChanges, "mount.changes")
async def _read_changes(room: LinuxRoom, op: ops.ReadChanges) -> results.ChangeReport:
    from sandroom.rooms.features.changes.tracker import Changes

    return await room.part(Changes).read(op.target)


@in_room(ops.SettleChanges)
async def _settle_changes(room: LinuxRoom, op: ops.SettleChanges) -> None:
    from sandroom.rooms.features.changes.tracker import Changes

    await room.part(Changes).settle(op)


@in_engine(ops.ListUsage)
async def _list_usage(engine: Engine, caller: Caller, op: ops.ListUsage) -> list[UsageRow]:
    from sandroom.store import usage

    engine.usage_counter.write()
    tenant = None if op.all_tenants else caller.tenant
    rows = await engine.records.query(
        lambda _: usage.report(engine.records.sql, tenant, op.since, op.until, op.by, op.first)
    )
    return engine.rates.priced(rows) if engine.rates else rows


@in_engine(ops.ListEvents)
async def _list_events(engine: Engine, caller: Caller, op: ops.ListEvents) -> list[results.Event]:
    return await engine.records.query(
        lambda db: db.events(caller.tenant, op.room, op.type, op.limit, op.since, op.first)
    )


@in_engine(ops.ListActions)
async def _list_actions(
    engine: Engine, caller: Caller, op: ops.ListActions
) -> list[results.Action]:
    return await engine.records.query(
        lambda db: db.actions(
            op.since,
            op.first,
            tenant=caller.tenant,
            room=op.room,
            outcome=op.outcome,
            reconciled=op.reconciled,
        )
    )


@in_engine(ops.Reconcile)
async def _reconcile(engine: Engine, caller: Caller, op: ops.Reconcile) -> results.Action:
    return await engine.records.query(lambda db: db.reconcile(caller.tenant, op.action, op.note))
