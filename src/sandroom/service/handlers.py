"""One handler for each operation, with the name of its audit event."""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, TypeVar

from sandroom.engine import commands, files
from sandroom.engine.cells import Interpreter
from sandroom.engine.engine import Engine
from sandroom.engine.linux_room import LinuxRoom
from sandroom.engine.processes import Processes, Spawned
from sandroom.engine.room import LiveRoom
from sandroom.engine.watches import Watches
from sandroom.model import operations as ops
from sandroom.model import results
from sandroom.model.capture import Emit
from sandroom.model.errors import NotFoundError
from sandroom.model.specs import check_secret_name

F = TypeVar("F", bound=Callable[..., Awaitable[Any]])


class Caller(NamedTuple):
    tenant: str
    scopes: frozenset[str] | None = None  # None is all


class Handler(NamedTuple):
    function: Callable[..., Awaitable[Any]]
    in_room: bool  # called as (room, op); otherwise as (engine, caller, op)
    event: str | None = None
    streams: bool = False  # takes `emit` too
    wakes: bool = True
    any_wall: bool = False  # otherwise an isolate room has its own, in isolate_handlers.py


HANDLERS: dict[type[ops.Operation[Any]], Handler] = {}


def _in_room(
    operation: type[ops.OnRoom[Any]], event: str | None = None, **how: bool
) -> Callable[[F], F]:
    def register(function: F) -> F:
        HANDLERS[operation] = Handler(function, True, event, **how)
        return function

    return register


def _in_engine(operation: type[ops.Operation[Any]]) -> Callable[[F], F]:
    def register(function: F) -> F:
        HANDLERS[operation] = Handler(function, False)
        return function

    return register


_in_room(ops.Exec, "exec", streams=True)(commands.execute)
_in_room(ops.ReadFile, "file.read")(files.read_file)
_in_room(ops.WriteFile, "file.write")(files.write_file)
_in_room(ops.ListFiles)(files.list_files)
_in_room(ops.Stat)(files.stat_file)
_in_room(ops.MakeFolder, "file.mkdir")(files.make_folder)
_in_room(ops.MakeLink, "file.link")(files.make_link)
_in_room(ops.Move, "file.move")(files.move)
_in_room(ops.Remove, "file.remove")(files.remove)


@_in_engine(ops.CreateRoom)
async def _create_room(engine: Engine, caller: Caller, op: ops.CreateRoom) -> results.RoomInfo:
    return (await engine.create(caller.tenant, op.spec)).info


@_in_engine(ops.GetRoom)
async def _get_room(engine: Engine, caller: Caller, op: ops.GetRoom) -> results.RoomInfo:
    return engine.describe(caller.tenant, op.room)


@_in_engine(ops.CloseRoom)
async def _close_room(engine: Engine, caller: Caller, op: ops.CloseRoom) -> None:
    if room := engine.find(caller.tenant, op.room):
        await room.close()


@_in_room(ops.SleepRoom, wakes=False, any_wall=True)
async def _sleep(room: LiveRoom, op: ops.SleepRoom) -> None:
    room.sleep()


@_in_room(ops.RunCell, "run", streams=True)
async def _run_cell(room: LinuxRoom, op: ops.RunCell, emit: Emit | None) -> results.Cell:
    return await room.part(Interpreter).run(op, emit)


@_in_room(ops.InterruptCell, "run.interrupt")
async def _interrupt(room: LinuxRoom, op: ops.InterruptCell) -> None:
    room.part(Interpreter).interrupt()


def _process(room: LinuxRoom, op: ops.OnProcess[Any]) -> Spawned:
    return room.part(Processes).get(op.process)


@_in_room(ops.Spawn, "process.spawn")
async def _spawn(room: LinuxRoom, op: ops.Spawn) -> results.ProcessInfo:
    return await room.part(Processes).spawn(op)


@_in_room(ops.ListProcesses, wakes=False)
async def _list_processes(room: LinuxRoom, op: ops.ListProcesses) -> list[results.ProcessInfo]:
    return room.part(Processes).describe()


@_in_room(ops.ReadOutput)
async def _read_output(room: LinuxRoom, op: ops.ReadOutput) -> results.Output:
    return await _process(room, op).read(op.offset)


@_in_room(ops.WriteInput)
async def _write_input(room: LinuxRoom, op: ops.WriteInput) -> None:
    await _process(room, op).write(op.data, op.end)


@_in_room(ops.Resize)
async def _resize(room: LinuxRoom, op: ops.Resize) -> None:
    _process(room, op).stream.resize(op.rows, op.columns)


@_in_room(ops.Signal, "process.signal")
async def _signal(room: LinuxRoom, op: ops.Signal) -> None:
    _process(room, op).signal(op.signal)


@_in_room(ops.Wait)
async def _wait(room: LinuxRoom, op: ops.Wait) -> results.Result:
    return await _process(room, op).wait(op.timeout)


@_in_room(ops.StartWatch)
async def _start_watch(room: LinuxRoom, op: ops.StartWatch) -> str:
    return await room.part(Watches).start(op)


@_in_room(ops.ReadWatch)
async def _read_watch(room: LinuxRoom, op: ops.ReadWatch) -> list[results.FileEvent]:
    return await room.part(Watches).read(op)


@_in_room(ops.StopWatch)
async def _stop_watch(room: LinuxRoom, op: ops.StopWatch) -> None:
    room.part(Watches).stop(op.watch)


@_in_room(ops.SetNetwork, "network.changed", any_wall=True)
async def _set_network(room: LiveRoom, op: ops.SetNetwork) -> None:
    await room.network.set_network(op.network)


@_in_room(ops.SetSecret, wakes=False, any_wall=True)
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


# Doors import what they need on first use: a room without them starts sooner.


@_in_room(ops.Expose, "port.expose")
async def _expose(room: LinuxRoom, op: ops.Expose) -> str:
    from sandroom.engine.ports import Ports

    return await room.part(Ports).expose(op.port)


@_in_room(ops.Unexpose, "port.unexpose")
async def _unexpose(room: LinuxRoom, op: ops.Unexpose) -> None:
    from sandroom.engine.ports import Ports

    await room.part(Ports).unexpose(op.port)


@_in_room(ops.ReadChanges, "mount.changes")
async def _read_changes(room: LinuxRoom, op: ops.ReadChanges) -> results.ChangeReport:
    from sandroom.engine.changes import Changes

    return await room.part(Changes).read(op.target)


@_in_room(ops.SettleChanges)
async def _settle_changes(room: LinuxRoom, op: ops.SettleChanges) -> None:
    from sandroom.engine.changes import Changes

    await room.part(Changes).settle(op)


@_in_engine(ops.ListEvents)
async def _list_events(engine: Engine, caller: Caller, op: ops.ListEvents) -> list[results.Event]:
    return await engine.records.query(
        lambda db: db.events(caller.tenant, op.room, op.type, op.limit)
    )


@_in_engine(ops.ListActions)
async def _list_actions(
    engine: Engine, caller: Caller, op: ops.ListActions
) -> list[results.Action]:
    return await engine.records.query(
        lambda db: db.actions(
            tenant=caller.tenant, room=op.room, outcome=op.outcome, reconciled=op.reconciled
        )
    )


@_in_engine(ops.Reconcile)
async def _reconcile(engine: Engine, caller: Caller, op: ops.Reconcile) -> results.Action:
    return await engine.records.query(lambda db: db.reconcile(caller.tenant, op.action, op.note))
