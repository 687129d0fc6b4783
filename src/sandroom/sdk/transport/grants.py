"""Remembers the secrets and host functions that rooms were given, which no server stores."""

from collections.abc import KeysView
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from sandroom.api.operations import agents, rooms
from sandroom.api.operations.base import Operation
from sandroom.api.specs import Function, Secret


@dataclass(slots=True, repr=False)
class _Given:
    secrets: dict[str, Secret] = field(default_factory=dict)
    functions: dict[str, Function] = field(default_factory=dict)
    # The room's own counts, unless another caller has set the same name since. The server then
    # ignores what is here, so that it cannot undo a rotation or a revocation.
    revisions: dict[str, int] = field(default_factory=dict)

    def connected(self, op: rooms.ConnectRoom, revisions: dict[str, int]) -> None:
        expected = revisions if op.if_revisions is None else op.if_revisions

        def current(held: dict[str, Any], believed: dict[str, int]) -> dict[str, Any]:
            return {n: it for n, it in held.items() if believed.get(n, 0) == revisions.get(n, 0)}

        self.secrets = current(self.secrets, self.revisions) | current(op.secrets, expected)
        self.functions = current(self.functions, self.revisions) | current(op.functions, expected)
        self.revisions = dict(revisions)

    def secret_set(self, name: str, secret: Secret | None) -> None:
        self.revisions[name] = self.revisions.get(name, 0) + 1
        self.secrets.pop(name, None)
        if secret:
            self.secrets[name] = secret


class Grants:
    """Watches the calls that succeed. js/src/client/grants.js does the same."""

    def __init__(self) -> None:
        self._rooms: dict[str, _Given] = {}
        self._agents: dict[str, agents.ConnectAgent] = {}

    @property
    def rooms(self) -> KeysView[str]:
        return (self._rooms | self._agents).keys()

    def note(self, op: Operation[Any], result: Any) -> str | None:
        """Gives the room's id if the call gave it something."""
        if isinstance(op, rooms.CreateRoom) and (op.spec.secrets or op.spec.functions):
            self._rooms[result.id] = _Given(dict(op.spec.secrets), dict(op.spec.functions))
        elif isinstance(op, rooms.ForkRoom) and (parent := self._rooms.get(op.room)):
            copies = dict(parent.secrets), dict(parent.functions), dict(parent.revisions)
            self._rooms[result.id] = _Given(*copies)
        elif isinstance(op, rooms.ConnectRoom):
            self._rooms.setdefault(op.room, _Given()).connected(op, result.revisions)
        elif isinstance(op, rooms.SetSecret):
            self._rooms.setdefault(op.room, _Given()).secret_set(op.name, op.secret)
            return op.room
        elif isinstance(op, agents.CreateAgent):
            self._agents[result.id] = agents.ConnectAgent(agent=result.id, api_key=op.api_key)
        elif isinstance(op, agents.ConnectAgent):
            self._agents[op.agent] = op
        elif isinstance(op, agents.RunAgent) and op.repo:
            before = self._agents.get(op.agent) or agents.ConnectAgent(agent=op.agent)
            self._agents[op.agent] = replace(before, repo=op.repo, git_token=op.git_token)
            return op.agent
        else:
            if isinstance(op, rooms.CloseRoom | agents.CloseAgent):
                self.forget(op.room_id or "")
            return None
        return str(result.id)

    def forget(self, room: str) -> None:
        self._rooms.pop(room, None)
        self._agents.pop(room, None)

    def again(self, room: str) -> list[Operation[Any]]:
        """Gives the calls that give a room all of it again."""
        calls: list[Operation[Any]] = [self._agents[room]] if room in self._agents else []
        if (given := self._rooms.get(room)) and (given.secrets or given.functions):
            calls.append(
                rooms.ConnectRoom(
                    room=room,
                    secrets=dict(given.secrets),
                    functions=dict(given.functions),
                    if_revisions=dict(given.revisions),
                )
            )
        return calls
