"""One room's calls that wait for approval, and the answers to them."""

import asyncio
import json
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import msgspec

from sandroom.api.approvals import MAX_HELD_BYTES, Answer, check_waiting
from sandroom.api.audit import Audit
from sandroom.api.errors import ConflictError
from sandroom.api.results import PendingCall

_MAX_WAITING = 16  # in a Linux room, where each takes one of the door's connections
_REMEMBERED = 1024


class _Waiting(NamedTuple):
    call: PendingCall
    size: int
    answer: asyncio.Future[Answer]


class Approvals:
    """It belongs to the event loop. Each call gets one answer, which is recorded first."""

    def __init__(self, audit: Audit) -> None:
        self.for_resume: dict[str, Answer] = {}  # the answers that an isolate has yet to get
        self._audit = audit
        self._waiting: dict[str, _Waiting] = {}
        self._verdicts: dict[str, bool] = {}  # of the latest answers, for a caller that retries
        self._listeners: list[Callable[[bytes], object]] = []
        self._waited = 0.0
        self._waiting_since = 0.0

    def pending(self) -> list[PendingCall]:
        return sorted((each.call for each in self._waiting.values()), key=lambda call: call.created)

    def seconds_waited(self) -> float:
        """For how long in all at least one call has waited."""
        return self._waited + (time.monotonic() - self._waiting_since if self._waiting else 0)

    def has_space(self, size: int) -> bool:
        size += sum(waiting.size for waiting in self._waiting.values())
        return len(self._waiting) < _MAX_WAITING and size <= MAX_HELD_BYTES

    @contextmanager
    def sent_to(self, listener: Callable[[bytes], object]) -> Iterator[None]:
        """Gives each new call, as JSON, to the newest listener only, so one caller is asked."""
        self._listeners.append(listener)
        try:
            yield
        finally:
            self._listeners.remove(listener)

    def ask(self, call: PendingCall, size: int = 0) -> asyncio.Future[Answer]:
        self._audit.record_end("approval.requested", target=call.name, call=call.id)
        if not self._waiting:
            self._waiting_since = time.monotonic()
        answer = asyncio.get_running_loop().create_future()
        self._waiting[call.id] = _Waiting(call, size, answer)
        self._verdicts.pop(call.id, None)
        if self._listeners:
            self._listeners[-1](msgspec.json.encode(call))
        return answer

    def _remove(self, call_id: str) -> _Waiting:
        if len(self._waiting) == 1:
            self._waited = self.seconds_waited()
        return self._waiting.pop(call_id)

    def withdraw(self, call_id: str) -> None:
        """Takes back a call whose code has ended, unless it has been answered."""
        if call_id in self._waiting:
            name = self._remove(call_id).call.name
            self._audit.record_end("approval.withdrawn", target=name, call=call_id)

    def replace_all(self, calls: Sequence[PendingCall]) -> None:
        """Takes the calls of an isolate's cell as they are now."""
        ids = {call.id for call in calls}
        for call_id in self._waiting.keys() - ids:
            self.withdraw(call_id)
        self.for_resume = {name: each for name, each in self.for_resume.items() if name in ids}
        for call in calls:
            if call.id not in self._waiting and call.id not in self.for_resume:
                self.ask(call)

    def _record(self, call: PendingCall, answer: Answer, by: str) -> None:
        verb = "approved" if answer.is_approved else "denied"
        arguments = json.dumps(self._without_secrets(call.arguments), ensure_ascii=False)
        self._audit.record_action(
            f"approval.{verb}",
            "approval",
            call.name,
            "completed" if answer.is_approved else "refused",
            note=f"Call {call.id} was {verb} by {by}: {arguments}",
            call=call.id,
            by=by,
            reason=answer.reason or None,
            arguments=arguments,
        )

    def _without_secrets(self, value: object) -> object:
        """Redacts before JSON's escapes could keep a secret from being found."""
        if isinstance(value, dict):
            return {self._audit.redact(k): self._without_secrets(v) for k, v in value.items()}
        if isinstance(value, list):
            return [self._without_secrets(item) for item in value]
        return self._audit.redact(value)

    def answer(self, answers: Mapping[str, Answer], by: str, *, for_resume: bool) -> None:
        """Checks all the answers before it applies any. One that was given already is ignored."""
        new = {name: each for name, each in answers.items() if name not in self._verdicts}
        check_waiting(new, self._waiting)
        for name in answers.keys() - new.keys():
            if self._verdicts[name] != answers[name].is_approved:
                verb = "approved" if self._verdicts[name] else "denied"
                raise ConflictError(f"Call {name} was {verb} already.", "An answer is final.")
        for name, answer in new.items():
            self._record(self._waiting[name].call, answer, by)
            self._remove(name).answer.set_result(answer)
            if for_resume:
                self.for_resume[name] = answer
            self._verdicts[name] = answer.is_approved
            if len(self._verdicts) > _REMEMBERED:
                del self._verdicts[next(iter(self._verdicts))]
