"""Long-lived rooms, databases and snapshots, to which numbers are appended through every fault."""

import time
from contextlib import suppress

import sandroom
from sandroom import Database, Room
from support.soak.client_work import call_tool
from support.soak.excuses import code_of
from support.soak.tasks import printed, value


def check(found, required, last_tried):
    """A number whose call failed may be there or not. Nothing else may be, and none twice."""
    assert not (lost := required - set(found)), f"Acknowledged writes are gone: {sorted(lost)}"
    assert found == sorted(set(found)), f"Writes are repeated or out of order: {found}"
    assert all(0 < number <= last_tried for number in found), f"Nobody wrote these: {found}"


class Writer:
    """Reads all of its numbers back after each one that it appends.

    A subclass has `_open`, `_append` and `_read`. After a loss it starts anew, but a kept room
    whose disk has reported one must go on working.
    """

    is_kept = False
    interval = 0.4  # seconds between two writes

    def __init__(self, name, tenant, **options):
        self.name = name
        self.acknowledged = 0
        self._tenant = tenant
        self._options = {"client": tenant.client, **options}
        self._handle = None
        self._tried = 0
        self._required = set()
        self._last_worked = time.time()

    def write(self, tally, excuses):
        """Returns whether the write and the check worked."""
        began = time.time()
        try:
            self._handle = self._handle or self._open()
            self._tried += 1
            self._append(self._tried)
            self.acknowledged += 1
            self._required.add(self._tried)
            check(found := self._read(), self._required, self._tried)
        except Exception as error:
            # A loss shows only at the next call, which can come after the fault is over.
            allowed = excuses.allowed_since(self._last_worked, is_kept=self.is_kept)
            tally.judge(f"the writer to {self.name}", error, allowed)
            if code_of(error) in ("room_lost", "writes_lost", "wrong_result"):
                self._required = set()
                if not (self._options.get("keep") and code_of(error) == "writes_lost"):
                    self._handle = None
            return False
        self._required, self._last_worked = set(found), began
        return True

    def close(self):
        if self._handle:
            self._handle.close()
        self._handle, self._required = None, set()


class RoomWriter(Writer):
    def _open(self):
        return Room(**self._options)

    def _append(self, number):
        printed(self._handle.exec(f"echo {number} >> numbers"))

    def _read(self):
        return [int(word) for word in self._handle.read_file("numbers").split()]


class KeptRoomWriter(RoomWriter):
    is_kept = True
    interval = 0.1


class IsolateWriter(RoomWriter):
    def _append(self, number):
        value(self._handle.run(f"(globalThis.numbers ??= []).push({number})"))

    def _read(self):
        return value(self._handle.run("numbers"))


class DatabaseWriter(Writer):
    def _open(self):
        database = Database(**self._options)
        database.execute("CREATE TABLE numbers (n int)")
        return database

    def _append(self, number):
        self._handle.execute(f"INSERT INTO numbers VALUES ({number})")

    def _read(self):
        return [n for (n,) in self._handle.query("SELECT n FROM numbers ORDER BY n").rows]


class WorkbenchWriter(Writer):
    """An MCP client has no id, so nothing but an error can tell it that its room is a new one."""

    def _open(self):
        return self.name

    def _append(self, number):
        call_tool(self._tenant, self.name, "run_command", command=f"echo {number} >> numbers")

    def _read(self):
        text = call_tool(self._tenant, self.name, "read_file", path="numbers")
        return [int(word) for word in text.split()]

    def close(self):
        call_tool(self._tenant, self.name, "reset")
        self._required = set()


class SnapshotWriter(Writer):
    """Each snapshot is made from the one before it, which is then removed."""

    interval = 1

    def _open(self):
        with Room(**self._options) as room:
            return room.snapshot()

    def _append(self, number):
        with Room(snapshot=self._handle, **self._options) as room:
            printed(room.exec(f"echo {number} >> numbers"))
            earlier, self._handle = self._handle, room.snapshot()
            self._required.add(number)
        sandroom.remove_snapshot(earlier, client=self._tenant.client)

    def _read(self):
        with Room(snapshot=self._handle, **self._options) as room:
            return [int(word) for word in room.read_file("numbers").split()]

    def close(self):
        if self._handle:
            with suppress(sandroom.NotFoundError):
                sandroom.remove_snapshot(self._handle, client=self._tenant.client)
        self._handle, self._required = None, set()


def all_writers(tenant):
    return [
        KeptRoomWriter("a kept room", tenant, keep=True),
        RoomWriter("a room in memory", tenant),
        KeptRoomWriter("another kept room", tenant, keep=True),
        RoomWriter("a room on disk", tenant, storage="disk"),
        IsolateWriter("an isolate", tenant, wall="isolate"),
        DatabaseWriter("PostgreSQL", tenant, engine="postgres"),
        DatabaseWriter("SQLite on disk", tenant, engine="sqlite", storage="disk"),
        WorkbenchWriter("a workbench", tenant),
        SnapshotWriter("snapshots", tenant),
    ]
