"""A room's interpreters: the default one, and named contexts with variables of their own."""

import posixpath
import time

from msgspec.structs import replace

from sandroom.api.checkpoints import SavedRunner
from sandroom.api.errors import ConflictError, NotFoundError
from sandroom.api.operations.contexts import MAX_CONTEXTS, ContextInfo, OpenContext
from sandroom.protocol.stream import Stream
from sandroom.rooms.features import commands
from sandroom.rooms.features.cells import Interpreter
from sandroom.rooms.linux_room import LinuxRoom


class Contexts:
    def __init__(self, room: LinuxRoom) -> None:
        self._room = room
        self._main = Interpreter(room)
        self._open: dict[str, Interpreter] = {}

    def get(self, name: str | None) -> Interpreter:
        """Returns the context of that name, or the room's default interpreter for None."""
        if name is None:
            return self._main
        if name not in self._open:
            raise NotFoundError(f"The room has no context {name!r:.80}.")
        return self._open[name]

    def describe(self) -> list[ContextInfo]:
        return [replace(it.context, cells=it.cells) for it in self._open.values() if it.context]

    def saved_state(self) -> list[SavedRunner]:
        return [interpreter.saved_state() for interpreter in (self.get(None), *self._open.values())]

    def adopt(self, runner: SavedRunner, stream: Stream | None) -> None:
        if runner.context:
            self._open[runner.context.id] = Interpreter(self._room, runner.context)
        self.get(runner.context.id if runner.context else None).adopt(runner, stream)

    def start_afresh(self, named: list[ContextInfo]) -> None:
        """Opens the last instance's contexts, whose next cells say that their state is lost."""
        for context in (None, *named):
            cells = context.cells if context else 0
            self.adopt(SavedRunner(context=context, cells=cells, stream=0, is_lost=True), None)

    async def open(self, op: OpenContext) -> ContextInfo:
        room, cwd = self._room, posixpath.normpath(self._room.path(op.cwd))
        if op.name not in self._open:
            await commands.call_helper(
                room, room.exec_defaults.user, "stat", f"{cwd}/.", limit=8192
            )
            if len(self._open) >= MAX_CONTEXTS:
                raise ConflictError(f"A room has at most {MAX_CONTEXTS} contexts.", "Close one.")
            info = ContextInfo(id=op.name, language=op.language, cwd=cwd, created=time.time())
            self._open.setdefault(op.name, Interpreter(room, info))
        return next(info for info in self.describe() if info.id == op.name)

    async def restart(self, name: str) -> None:
        ended = self.get(name)
        self._open[name] = Interpreter(self._room, ended.context)
        await ended.close()

    async def close(self, name: str) -> None:
        ended = self.get(name)
        del self._open[name]
        await ended.close()
