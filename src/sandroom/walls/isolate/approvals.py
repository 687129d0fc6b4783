"""A cell that has stopped for approval. js/src/isolate/approvals.js does the same.

The guest has only a promise for each call. The host holds the request, and runs exactly that.
"""

import copy
import hashlib
import os
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from sandroom.api import approvals
from sandroom.api.approvals import Answer
from sandroom.api.calls import BadArguments
from sandroom.api.errors import ConflictError, NotFoundError, SnapshotError, StoreError
from sandroom.api.results import PendingCall
from sandroom.api.settings import Settings
from sandroom.api.specs import Function, MissingFunction
from sandroom.linux.staging import sync
from sandroom.walls.isolate import values
from sandroom.walls.isolate.state import MAX_HELD, SavedCall, SavedCell

_RAN_ELSEWHERE = " Another copy of this isolate had it approved, so it may have run."
_PRUNED = ".pruned"  # its time is that of the last search for old records


class SpentCalls(Protocol):
    """The record that lets only one copy of a cell run each call. It blocks."""

    def spend(self, call: str) -> bool:
        """Records a call's id, and says whether this was the first time."""

    def is_spent(self, call: str) -> bool: ...


class SpentInHome:
    """An empty file for each call. The npm package uses the same ones under Node."""

    @property
    def _folder(self) -> Path:
        return Path(Settings.from_environment().home, "spent-calls-v1")

    def _prune(self) -> None:
        """Removes the records of calls that are too old to be approved, at most once a day."""
        marker, now = self._folder / _PRUNED, time.time()
        if marker.exists() and abs(now - marker.stat().st_mtime) < 86400:
            return
        marker.touch()
        for record in self._folder.iterdir():
            if record.stat().st_mtime < now - approvals.SPENT_KEPT_SECONDS:
                record.unlink()

    def spend(self, call: str) -> bool:
        with suppress(OSError):  # there is no folder yet, or another process is pruning
            self._prune()
        try:
            self._folder.parent.mkdir(0o700, parents=True, exist_ok=True)
            self._folder.mkdir(0o700, exist_ok=True)
            try:
                (self._folder / call).touch(exist_ok=False)
            except FileExistsError:
                return False
            sync(self._folder)
        except OSError as error:
            raise StoreError(f"The approval cannot be recorded, so nothing ran: {error}.") from None
        return True

    def is_spent(self, call: str) -> bool:
        return os.path.exists(self._folder / call)


def read_request(request: bytes) -> tuple[str, list[Any]]:
    """Gives a call's name and its arguments, as new objects that nothing else has seen."""
    match values.loads(request):
        case ["call", str(name), list(arguments)]:
            return name, arguments
    raise ValueError("it is not a call")


class HeldCall:
    """A call that waits. Its id covers its request and time, so no answer fits an altered one."""

    def __init__(self, saved: SavedCall, name: str, shown: dict[str, Any]) -> None:
        self.saved = saved
        covered = saved.nonce + b"%d " % saved.time + saved.request
        self.id = hashlib.sha256(covered).hexdigest()[:32]
        self.name = name
        self.shown = shown
        self.size = max(len(saved.request), approvals.size_of(shown))
        self.is_copied = False  # a snapshot or a fork has it too

    @classmethod
    def new(cls, number: int, request: bytes, name: str, shown: dict[str, Any]) -> "HeldCall":
        return cls(SavedCall(number, os.urandom(16), request, time.time()), name, shown)


def has_space(held: Mapping[int, HeldCall], size: int) -> bool:
    size += sum(call.size for call in held.values())
    return len(held) < MAX_HELD and size <= approvals.MAX_HELD_BYTES


def _check_saved(cell: SavedCell, call: SavedCall) -> None:
    alike = sum(each.number == call.number or each.nonce == call.nonce for each in cell.calls)
    size = sum(len(each.request) for each in cell.calls)
    if alike > 1 or call.number > cell.last_number or size > approvals.MAX_HELD_BYTES:
        raise ValueError("no host would have saved it")


class StoppedCell:
    """What the host needs to go on with a cell. `gas` is what it has used so far."""

    def __init__(self, calls: list[HeldCall], last_number: int, gas: int) -> None:
        self.calls = calls
        self.last_number = last_number
        self.gas = gas

    @classmethod
    def restored(cls, saved: SavedCell, functions: Mapping[str, Function]) -> "StoppedCell":
        """Shows each call anew, by the function that would run it now."""
        calls, can_check = [], True
        for each in saved.calls:
            try:
                _check_saved(saved, each)
                name, arguments = read_request(each.request)
                shown = approvals.by_position(arguments, {})
            except (ValueError, BadArguments):
                raise SnapshotError("The snapshot is damaged.", "Restore it from a copy.") from None
            if can_check and name in functions:
                try:
                    with suppress(BadArguments):  # the call will fail in the same way
                        shown = approvals.show(functions[name], arguments, {})
                except Exception:  # its client has gone, and each check would wait as long
                    can_check = False
            calls.append(call := HeldCall(each, name, shown))
            call.is_copied = True
        return cls(calls, saved.last_number, saved.gas)

    def save(self) -> SavedCell:
        for call in self.calls:
            call.is_copied = True
        return SavedCell([call.saved for call in self.calls], self.last_number, self.gas)

    def pending(self) -> list[PendingCall]:
        return [
            PendingCall(
                id=call.id,
                name=call.name,
                arguments=copy.deepcopy(call.shown),
                created=call.saved.time,
            )
            for call in self.calls
        ]

    def accept(
        self, answers: Mapping[str, Answer], functions: Mapping[str, Function], spent: SpentCalls
    ) -> dict[str, str | None]:
        """Gives None for each call that may run, and the code's error for each that was denied.

        If this raises, nothing has run and the cell still waits. Copies spend their calls in the
        same order, so of two that race with the same answers, one gets them all.
        """
        approvals.check_waiting(answers, {call.id for call in self.calls})
        answered = [call for call in self.calls if call.id in answers]
        approved = [call for call in answered if answers[call.id].is_approved]
        for call in approved:
            if call.name not in functions or isinstance(functions[call.name], MissingFunction):
                raise NotFoundError(
                    f"{call.name!r:.100} was approved, but is not granted.",
                    "Pass it in functions=.",
                )
            if call.is_copied and time.time() - call.saved.time > approvals.APPROVABLE_SECONDS:
                raise ConflictError(
                    f"Call {call.id} to {call.name} was saved, and is now over a year old.",
                    "A copy of this cell may have run it. Deny it, and run the code again.",
                )
        for call in approved:
            if call.is_copied and not spent.spend(call.id):
                raise ConflictError(
                    f"Call {call.id} to {call.name} was already approved in a copy of this cell.",
                    "It may have run. Go on with that copy, or deny the call in this one.",
                )
            call.is_copied = False
        errors: dict[str, str | None] = {}
        for call in answered:
            is_approved, reason = answers[call.id]
            note = _RAN_ELSEWHERE if call.is_copied and spent.is_spent(call.id) else ""
            errors[call.id] = None if is_approved else approvals.denial(call.name, reason) + note
        return errors
