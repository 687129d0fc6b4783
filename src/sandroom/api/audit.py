"""One room's entries in the audit log and the ledger."""

import asyncio
import itertools
import re
import time
from collections.abc import Callable, Mapping
from typing import Any

from sandroom.api.errors import StoreError
from sandroom.api.results import Denial, Outcome, Result

LABELS = "labels"  # this type of journal entry is not an event: its detail is the room's labels
MAX_ROOM_NAME = 256  # characters. PostgreSQL refuses a row that has 2,700 bytes in an index.
_MAX_TEXT = 1000
_MAX_ITEMS = 1000  # as many as a room has network rules
_REMEMBERED_DENIALS, _DENIALS_IN_RESULT = 256, 20
_URL_LOGIN = re.compile(r"(?<=://)[^/\s@]{1,2000}@")

Append = Callable[[str, str, str, dict[str, Any]], None]
Settle = Callable[..., None]  # (outcome, **detail)


def without_logins(text: str) -> str:
    return _URL_LOGIN.sub("[redacted]@", text) if "@" in text else text


class UnwrittenError(StoreError):
    """An event could not be written. If it happens all the same, call `write_later`."""

    def __init__(
        self, message: str, hint: str = "", postpone: Callable[[], None] = lambda: None
    ) -> None:
        super().__init__(message, hint)
        self._postpone = postpone  # private, since an error's other attributes go to the client

    def write_later(self) -> None:
        self._postpone()


class Throttle:
    """A rate limiter that allows a burst. It keeps a room from filling the host's disk."""

    def __init__(self, burst: int, per_second: int) -> None:
        self._burst_seconds = burst / per_second
        self._interval = 1 / per_second
        self._busy_until = 0.0

    def take_turn(self) -> float:
        """Returns the seconds for which the caller has to wait."""
        now = time.monotonic()
        self._busy_until = max(self._busy_until, now) + self._interval
        return max(self._busy_until - now - self._burst_seconds, 0)

    async def wait(self) -> None:
        if delay := self.take_turn():
            await asyncio.sleep(delay)


class RecentDenials:
    """A room's latest network denials, for the results of the commands that ran meanwhile."""

    def __init__(self) -> None:
        self.count = 0
        self._counts: dict[Denial, int] = {}  # at the last time of each, in that order

    def add(self, denial: Denial) -> None:
        self.count += 1
        self._counts.pop(denial, None)
        self._counts[denial] = self.count
        if len(self._counts) > _REMEMBERED_DENIALS:
            del self._counts[next(iter(self._counts))]

    def since(self, count: int) -> list[Denial]:
        """Lists the distinct denials from when `count` had that value."""
        if count == self.count:
            return []
        return [denial for denial, last in self._counts.items() if last > count][
            :_DENIALS_IN_RESULT
        ]


class Audit:
    """Writes one room's events and actions, with its secrets redacted."""

    def __init__(self, append: Append, tenant: str, room: str, generation: int = 0) -> None:
        """`generation` keeps a kept room's actions apart from those of its earlier processes."""
        prefix = f"{room}-{generation}" if generation else room
        self._append = append
        self._tenant = tenant
        self._room = room
        self.hidden: list[str] = []
        self.denials = RecentDenials()
        self._actions = (f"{prefix}-{number}" for number in itertools.count(1))
        self._refusals = Throttle(200, 20)
        self.throttle = Throttle(50_000, 100)  # awaited before each action

    def hide(self, value: str) -> None:
        """Has a secret's value redacted from all later entries."""
        self.hidden = sorted({*self.hidden, value}, key=len, reverse=True)

    def redact(self, value: Any) -> Any:
        if isinstance(value, str):
            for secret in self.hidden:
                value = value.replace(secret, "[redacted]")
            is_cut = len(value) > 4 * _MAX_TEXT
            value = without_logins(value[: 4 * _MAX_TEXT])
            if is_cut or len(value) > _MAX_TEXT:
                value = value[:_MAX_TEXT] + "…"
            return value if value.isascii() else value.encode(errors="backslashreplace").decode()
        if isinstance(value, list | tuple):
            kept = [self.redact(item) for item in value[:_MAX_ITEMS]]
            left_out = len(value) - len(kept)
            return [*kept, f"… and {left_out} more"] if left_out else kept
        return value

    def record(self, event: str, /, **detail: Any) -> None:
        """Records what is about to happen.

        Raises StoreError, so that nothing happens unrecorded.
        """
        self._write(event, detail)

    def record_end(self, event: str, /, **detail: Any) -> None:
        """Records what has happened already, and so must not fail."""
        self._write_in_time(event, detail)

    def record_labels(self, labels: Mapping[str, str]) -> None:
        """Records the labels by which the room is known from now on, and after it has closed.

        Those with a colon are Sandroom's own, and hold such things as an E2B sandbox's secret.
        """
        kept = {self.redact(name): text for name, text in labels.items() if ":" not in name}
        self._write_in_time(LABELS, kept)

    def record_result(self, event: str, result: Result) -> None:
        self.record_end(
            f"{event}.done",
            exit_code=result.exit_code,
            stopped_by=result.stopped_by,
            gas_used=getattr(result, "gas_used", None),
            seconds=round(result.seconds, 6),
        )

    def _write_in_time(self, event: str, detail: dict[str, Any], **ledger: str) -> None:
        """Writes an event now, or else once the disk has space."""
        try:
            self._write(event, detail, **ledger)
        except UnwrittenError as error:
            error.write_later()

    def _write(self, event: str, detail: dict[str, Any], **ledger: str) -> None:
        clean = {key: self.redact(value) for key, value in detail.items() if value is not None}
        self._append(self._tenant, self._room, event, clean | ledger)

    def begin_action(self, event: str, kind: str, target: str, **detail: Any) -> Settle:
        """Records an action as pending, and returns the function that records its outcome.

        Call it before anything leaves the host. If the process dies first, the outcome is unknown.
        """
        entry = {"action": next(self._actions), "kind": kind}
        self._write(event, {"target": target, **detail}, **entry, outcome="pending")

        def settle(outcome: Outcome, **detail: Any) -> None:
            self._write_in_time(
                f"{event}.done", {"target": target, **detail}, **entry, outcome=outcome
            )

        return settle

    def record_action(
        self, event: str, kind: str, target: str, outcome: Outcome, **detail: Any
    ) -> None:
        """Records an action that has its outcome at once. Raises StoreError."""
        entry = {"action": next(self._actions), "kind": kind, "outcome": outcome}
        self._write(event, {"target": target, **detail}, **entry)

    def note_denial(self, target: str, reason: str, rule: str | None = None) -> None:
        """Has a network denial listed in the results of the commands that are running."""
        self.denials.add(Denial(*self.redact([target, reason, rule])))

    def note_refusal(self, event: str, kind: str, target: str, **detail: Any) -> float:
        """Records a refused action. Returns the seconds for which to hold the room's answer."""
        entry = {"action": next(self._actions), "kind": kind, "outcome": "refused"}
        self._write_in_time(event, {"target": target, **detail}, **entry)
        if event == "network.denied":
            self.note_denial(target, detail["reason"], detail.get("rule"))
        return self._refusals.take_turn()

    async def refuse_action(self, event: str, kind: str, target: str, **detail: Any) -> None:
        if delay := self.note_refusal(event, kind, target, **detail):
            await asyncio.sleep(delay)
