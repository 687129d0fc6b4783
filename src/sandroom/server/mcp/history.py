"""What a workbench had, for a later server. It is kept in the audit log."""

import hashlib
from collections.abc import Iterable

from sandroom.api.audit import Audit
from sandroom.api.operations.logs import ListEvents
from sandroom.rooms.run_store import RunStore

_EVENT = "workbench.changed"


class History:
    """A client has no room's id, so only this can tell a lost workbench from a new one."""

    def __init__(self, store: RunStore, tenant: str, label: str) -> None:
        self._store = store
        self._tenant = tenant
        # It stands where an event has its room, which the log is indexed by.
        self._id = f"wb-{hashlib.sha256(ascii(label).encode()).hexdigest()[:16]}"

    def record(self, parts: Iterable[str]) -> None:
        audit = Audit(self._store.journal.append, self._tenant, self._id)
        audit.record_end(_EVENT, parts=sorted(parts))

    async def last_parts(self) -> set[str]:
        events = await self._store.events(self._tenant, ListEvents(room=self._id, limit=1))
        return {part for event in events for part in event.detail["parts"]}
