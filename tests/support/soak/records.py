"""Checks what the server itself has written down: its log, and its audit trail."""

import sqlite3
from collections import Counter
from contextlib import closing

from support.soak.excuses import FULL_DISK, RESTART

_EXPECTED = {"tenants.share_kernel", "wall.weakened"}
_EXPECTED_AFTER = {"stacks.lost": RESTART}
_ENDINGS = """
SELECT json_extract(max(iif(type = 'room.created', detail, NULL)), '$.wall') AS wall,
    max(type IN ('room.closed', 'room.lost')), room
FROM events GROUP BY room HAVING wall IS NOT NULL"""


def check_log(server, tally, excuses):
    """A full disk explains any warning, but for one with a traceback, which is a bug's."""
    for entry in server.complaints():
        event, text = entry["event"], entry.get("traceback") or entry.get("message") or str(entry)
        faults = excuses.faults_between(entry["time"], entry["time"])
        is_explained = event in _EXPECTED or faults & {FULL_DISK, _EXPECTED_AFTER.get(event)}
        if "Traceback" in text or not is_explained:
            tally.fail(f"the server's log: {event}", text)


def check_audit_trail(server, tally):
    """Every room that began must have ended. Returns how many there were, by wall."""
    walls = Counter()
    with closing(sqlite3.connect(server.home / "store/sandroom.db")) as store:
        for wall, has_ended, room in store.execute(_ENDINGS):
            walls[wall] += 1
            if not has_ended:
                tally.fail("the audit trail has no end for a room", room)
    return walls
