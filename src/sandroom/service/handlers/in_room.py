"""Handlers that work in a room's instance. The dispatcher has found it, and audits the call."""

from sandroom.api import results
from sandroom.api.capture import Emit
from sandroom.api.operations import rooms as ops
from sandroom.rooms.features import commands, files
from sandroom.rooms.open_room import OpenLinuxRoom, OpenRoom
from sandroom.service.handler import handles


@handles(ops.Exec, in_room=True, streams=True)
async def execute(opened: OpenLinuxRoom, op: ops.Exec, emit: Emit | None) -> results.Result:
    return await commands.execute(opened.room, op, emit)


@handles(ops.RunCell, in_room=True, streams=True)
async def run_cell(opened: OpenLinuxRoom, op: ops.RunCell, emit: Emit | None) -> results.Cell:
    return await opened.contexts.get(op.context).run(op, emit)


@handles(ops.InterruptCell, in_room=True)
async def interrupt_cell(opened: OpenLinuxRoom, op: ops.InterruptCell) -> None:
    opened.contexts.get(op.context).interrupt()


@handles(ops.Spawn, in_room=True)
async def spawn(opened: OpenLinuxRoom, op: ops.Spawn) -> results.ProcessInfo:
    return await opened.processes.spawn(op)


@handles(ops.ReadOutput, in_room=True)
async def read_output(opened: OpenLinuxRoom, op: ops.ReadOutput) -> results.Output:
    return await opened.processes.get(op.process).read(op.offset, peek=op.peek)


@handles(ops.WriteInput, in_room=True)
async def write_input(opened: OpenLinuxRoom, op: ops.WriteInput) -> None:
    await opened.processes.get(op.process).write(op.data, op.end)


@handles(ops.Resize, in_room=True)
async def resize(opened: OpenLinuxRoom, op: ops.Resize) -> None:
    opened.processes.get(op.process).stream.resize(op.rows, op.columns)


@handles(ops.Signal, in_room=True)
async def send_signal(opened: OpenLinuxRoom, op: ops.Signal) -> None:
    opened.processes.get(op.process).signal(op.signal)


@handles(ops.Wait, in_room=True)
async def wait(opened: OpenLinuxRoom, op: ops.Wait) -> results.Result:
    return await opened.processes.get(op.process).wait(op.timeout)


@handles(ops.ReadFile, in_room=True)
async def read_file(opened: OpenLinuxRoom, op: ops.ReadFile) -> bytes:
    return await files.read_file(opened.room, op)


@handles(ops.WriteFile, in_room=True)
async def write_file(opened: OpenLinuxRoom, op: ops.WriteFile) -> None:
    await files.write_file(opened.room, op)


@handles(ops.ListFiles, in_room=True)
async def list_files(opened: OpenLinuxRoom, op: ops.ListFiles) -> list[results.FileInfo]:
    return await files.list_files(opened.room, op)


@handles(ops.Stat, in_room=True)
async def stat_file(opened: OpenLinuxRoom, op: ops.Stat) -> results.FileInfo:
    return await files.stat_file(opened.room, op)


@handles(ops.DescribeFiles, in_room=True)
async def describe_files(opened: OpenLinuxRoom, op: ops.DescribeFiles) -> list[results.FileDetails]:
    from sandroom.rooms.features import file_details

    return await file_details.describe_files(opened.room, op)


@handles(ops.MakeFolder, in_room=True)
async def make_folder(opened: OpenLinuxRoom, op: ops.MakeFolder) -> None:
    await files.make_folder(opened.room, op)


@handles(ops.MakeLink, in_room=True)
async def make_link(opened: OpenLinuxRoom, op: ops.MakeLink) -> None:
    await files.make_link(opened.room, op)


@handles(ops.Move, in_room=True)
async def move(opened: OpenLinuxRoom, op: ops.Move) -> None:
    await files.move(opened.room, op)


@handles(ops.Remove, in_room=True)
async def remove(opened: OpenLinuxRoom, op: ops.Remove) -> None:
    await files.remove(opened.room, op)


@handles(ops.StartWatch, in_room=True)
async def start_watch(opened: OpenLinuxRoom, op: ops.StartWatch) -> str:
    return await opened.watches.start(op)


@handles(ops.ReadWatch, in_room=True)
async def read_watch(opened: OpenLinuxRoom, op: ops.ReadWatch) -> list[results.FileEvent]:
    return await opened.watches.read(op)


@handles(ops.SetNetwork, in_room=True)
async def set_network(opened: OpenRoom, op: ops.SetNetwork) -> None:
    await opened.network.change(op.network, extend=op.extend)


@handles(ops.ReadChanges, in_room=True)
async def read_changes(opened: OpenLinuxRoom, op: ops.ReadChanges) -> results.ChangeReport:
    return await opened.changes.read(op.target)


@handles(ops.SettleChanges, in_room=True)
async def settle_changes(opened: OpenLinuxRoom, op: ops.SettleChanges) -> None:
    await opened.changes.settle(op)
