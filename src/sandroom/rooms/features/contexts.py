"""A room's contexts: the default one, and named ones with state of their own.

Each has an interpreter for each language, and a shell, which start on first use.
A session is a named context.
"""

import asyncio
import posixpath
import time
from typing import TYPE_CHECKING

from msgspec import UNSET
from msgspec.structs import replace

from sandroom.api.capture import Emit
from sandroom.api.checkpoints import SavedRunner, SavedShell
from sandroom.api.errors import ConflictError, InvalidRequestError, NotFoundError, suggestion
from sandroom.api.operations.contexts import (
    LANGUAGES,
    MAX_CONTEXTS,
    ContextInfo,
    ExecInShell,
    OpenContext,
)
from sandroom.api.operations.rooms import RunCell
from sandroom.api.results import Cell
from sandroom.api.specs import check_environment
from sandroom.api.threads import in_own_thread
from sandroom.protocol.stream import Stream
from sandroom.rooms.features import commands
from sandroom.rooms.features.cells import Interpreter
from sandroom.rooms.linux_room import LinuxRoom

if TYPE_CHECKING:
    from sandroom.rooms.features.shell import Shell

_PROGRAMS = {"javascript": "node", "typescript": "node", "r": "r"}  # that are not Python or bash

_LOST = SavedRunner(context=None, cells=0, stream=0, is_lost=True)


def _only_for_bash() -> InvalidRequestError:
    return InvalidRequestError("A context with a user or an env of its own runs only bash.")


def _shell_variables(op: RunCell) -> dict[str, str]:
    from sandroom.api import inputs

    return inputs.shell_variables(inputs.read(op, "bash"))


class Context:
    def __init__(self, room: LinuxRoom, info: ContextInfo | None = None) -> None:
        self.info = info
        self.cells = 0
        self._room = room
        self._python = Interpreter(room, info)
        self._shell: Shell | None = None
        self._lost_shell = not info and room.lost_variables
        self._others: dict[str, Interpreter] = {}  # by program, once it has been used
        self._lost_others = self._lost_shell  # what those that are not here yet have to report

    def _other(self, program: str) -> Interpreter:
        if program not in self._others:
            from sandroom.rooms.features.languages import INTERPRETERS

            self._others[program] = INTERPRETERS[program](self._room, self.info)
            if self._lost_others:
                self._others[program].adopt(_LOST, None)
        return self._others[program]

    @property
    def shell(self) -> "Shell":
        from sandroom.rooms.features.shell import Shell

        self._shell = self._shell or Shell(self._room, self.info, is_lost=self._lost_shell)
        return self._shell

    async def run(self, op: RunCell, emit: Emit | None) -> Cell:
        default_language = self.info.language if self.info else "python"
        name = default_language if op.language is None else op.language.lower()
        language = LANGUAGES.get(name)
        check_environment(op.env or {})
        self.cells += 1
        if language == "bash":
            command = ExecInShell(room=op.room, command=op.code, env=op.env, timeout=op.timeout)
            variables = await in_own_thread(lambda: _shell_variables(op)) if op.inputs else None
            return await self.shell.run(command, emit, variables)
        if language is None:
            raise InvalidRequestError(
                f"This room cannot run {op.language!r} cells.",
                suggestion(name, sorted(set(LANGUAGES.values()))) + " exec runs any program.",
            )
        if self.info and (self.info.user or self.info.env):
            raise _only_for_bash()
        interpreter = self._python if language == "python" else self._other(_PROGRAMS[language])
        return await interpreter.run(op, emit)

    def interrupt(self) -> None:
        for interpreter in (self._python, *self._others.values()):
            interpreter.interrupt()
        if self._shell:
            self._shell.interrupt()

    def saved_state(self) -> SavedRunner:
        unused = SavedShell(is_lost=True) if self._lost_shell else None
        shell = self._shell.saved_state() if self._shell else unused
        others = dict.fromkeys(_PROGRAMS.values() if self._lost_others else (), _LOST)
        others |= {program: other.saved_state(0) for program, other in self._others.items()}
        return replace(self._python.saved_state(self.cells), shell=shell, others=others)

    def adopt(self, runner: SavedRunner, streams: dict[int, Stream]) -> None:
        """Takes over what a saved room had, and removes its streams from `streams`."""
        self.cells = runner.cells
        self._python.adopt(runner, streams.pop(runner.stream, None))
        for program, other in runner.others.items():
            self._other(program).adopt(other, streams.pop(other.stream, None))
        if runner.shell:
            self.shell.adopt(runner.shell, streams.pop(runner.shell.stream, None))

    def lose_state(self, cells: int) -> None:
        """Has the next cell in each language say that an earlier instance's state is gone."""
        self.adopt(SavedRunner(context=self.info, cells=cells, stream=0, is_lost=True), {})
        self._lost_shell = self._lost_others = True

    async def close(self) -> None:
        if self._shell:
            self._shell.kill()
        await asyncio.gather(*(it.close() for it in (self._python, *self._others.values())))
        if self._shell:
            await self._shell.wait_closed()


class Contexts:
    def __init__(self, room: LinuxRoom) -> None:
        self._room = room
        self._main = Context(room)
        self._open: dict[str, Context] = {}

    def get(self, name: str | None) -> Context:
        """Returns the context of that name, or the room's default one for None."""
        if name is None:
            return self._main
        if name not in self._open:
            raise NotFoundError(
                f"The room has no context or session {name!r:.80}.", "It may have been closed."
            )
        return self._open[name]

    def describe(self) -> list[ContextInfo]:
        return [replace(it.info, cells=it.cells) for it in self._open.values() if it.info]

    def saved_state(self) -> list[SavedRunner]:
        return [context.saved_state() for context in (self._main, *self._open.values())]

    def adopt(self, runner: SavedRunner, streams: dict[int, Stream]) -> None:
        if runner.context:
            self._open[runner.context.id] = Context(self._room, runner.context)
        self.get(runner.context.id if runner.context else None).adopt(runner, streams)

    def reopen(self, named: list[ContextInfo]) -> None:
        """Opens those of the last instance's contexts that this one lacks, without their state."""
        for info in named:
            if info.id not in self._open:
                self._open[info.id] = Context(self._room, info)
                self._open[info.id].lose_state(info.cells)

    def start_afresh(self, named: list[ContextInfo]) -> None:
        """Opens the last instance's contexts, whose next cells say that their state is lost."""
        self._main.lose_state(0)
        self.reopen(named)

    async def _check(self, op: OpenContext, cwd: str) -> None:
        if op.language != "bash" and (op.user or op.env):
            raise _only_for_bash()
        check_environment(op.env or {})
        user = await commands.find_user(self._room, op.user)
        await commands.call_helper(self._room, user, "stat", f"{cwd}/.", limit=8192)

    async def open(self, op: OpenContext) -> ContextInfo:
        cwd = posixpath.normpath(self._room.path(op.cwd))
        wanted = ContextInfo(
            id=op.name,
            language=op.language,
            cwd=cwd,
            created=time.time(),
            user=op.user or UNSET,
            env=op.env or UNSET,
        )
        if op.name not in self._open:
            await self._check(op, cwd)
            if len(self._open) >= MAX_CONTEXTS:
                raise ConflictError(
                    f"A room has at most {MAX_CONTEXTS} contexts and sessions.", "Close one."
                )
            if op.user:  # its commands' own events name only the context
                self._room.audit.record("context.open", context=op.name, user=op.user)
            self._open.setdefault(op.name, Context(self._room, wanted))
        info = next(info for info in self.describe() if info.id == op.name)
        if wanted.user not in (UNSET, info.user) or wanted.env not in (UNSET, info.env):
            raise ConflictError(
                f"{op.name!r} is open already, with another user or env.", "Use another name."
            )
        return info

    async def restart(self, name: str) -> None:
        ended = self.get(name)
        self._open[name] = Context(self._room, ended.info)
        await ended.close()

    async def close(self, name: str) -> None:
        ended = self.get(name)
        del self._open[name]
        await ended.close()
