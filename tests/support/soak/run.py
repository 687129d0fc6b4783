"""The stages of a soak: a warm-up, a stretch on one process, and then faults of every kind."""

import time
from collections import Counter
from random import Random

import sandroom
from sandroom import Room
from support.soak import faults, holdings, records
from support.soak.excuses import FULL_DISK, Excuses
from support.soak.host import Filler, reap_orphans
from support.soak.load import Load
from support.soak.tally import Tally, listed
from support.soak.tasks import KINDS, Tenant, printed
from support.soak.writers import KeptRoomWriter, all_writers

_TENANTS = ("first", "second", "third")
_WARM_UP, _ONE_PROCESS = 0.1, 0.7  # the shares of the lifecycles at which those stages end
_PROGRESS_INTERVAL = 15
_LONGEST_STALL = 120
# The server remembers 1,024 closed rooms of each tenant, so until then its memory has to grow.
_FILLS_CACHES = 5000
_MEMORY_RELEASE = 11  # seconds within which the server gives freed memory back
_LIMITS_RENEWAL = 1.2  # seconds within which a room's disk can use space that was freed


class Run:
    def __init__(self, server, listener, seed, clients):
        self.tally, self.excuses, self.random = Tally(), Excuses(), Random(seed)
        self.clients = clients
        self.walls = server.until_ready()
        self.tenants = [Tenant(server, name, listener) for name in _TENANTS]
        own = self._own = Tenant(server, "writers", listener)
        self.writers = all_writers(own)
        # It is written to only just before SIGTERM saves it, so each SIGKILL finds it asleep.
        self._sleeper = KeptRoomWriter("a room that a restart saved", own)
        self._server = server
        self._filler = Filler(server.home)
        self._is_stopping = False
        self._next_progress = 0
        self._holdings, self._struck = {}, Counter()

    def stop_early(self):
        self._is_stopping = True

    def go(self, lifecycles, fault_count):
        self.tally.say(f"Walls: {', '.join(sorted(self.walls))}.")
        try:
            self._stages(lifecycles, fault_count)
            self._server.stop()
            seen = records.check_audit_trail(self._server, self.tally)
        except Exception as error:
            self.tally.judge("the soak could not go on", error, set())
            seen = Counter()
        records.check_log(self._server, self.tally, self.excuses)
        self._report(seen)

    def _stages(self, lifecycles, fault_count):
        self.tally.say("Warming up, with each kind of work.")
        with Load(self, first=[kind for kind in KINDS if kind.wall in self.walls]):
            self._until(lifecycles * _WARM_UP)
        self._go_idle(may_have_leftovers=False)
        judges_memory = self.tally.lifecycles >= _FILLS_CACHES
        if not judges_memory:
            self.tally.say("The warm-up was too short for memory to be judged.")
        before = holdings.baseline(self._server, _MEMORY_RELEASE if judges_memory else 1)
        self._holdings[f"At {self.tally.lifecycles:,}"] = holdings.amounts(before)

        self.tally.say("A stretch with no restart.")
        with Load(self):
            self._until(lifecycles * _ONE_PROCESS)
        self._go_idle(may_have_leftovers=False)
        self._compare(before, "with no restart", judges_memory)

        self.tally.say("Faults.")
        left = range(self.tally.lifecycles, max(lifecycles, self.tally.lifecycles + 1))
        moments = sorted(self.random.choices(left, k=fault_count))
        with Load(self, write_pace=1):
            for moment, fault in zip(
                moments, faults.schedule(self.random, fault_count), strict=True
            ):
                if self._until(moment):
                    self._strike(fault)
            self._until(lifecycles)
        for writer in (*self.writers, self._sleeper):
            # The first call may only learn of a loss.
            if not any(writer.write(self.tally, self.excuses) for _ in range(2)):
                self.tally.fail(f"the writer to {writer.name} did not recover")
        self._go_idle(may_have_leftovers=True)
        self._compare(before, "after the faults", judges_memory=False)

    def _until(self, lifecycles):
        """Waits for that count, and says whether the soak is to go on."""
        count, counted_at = self.tally.lifecycles, time.monotonic()
        while self.tally.lifecycles < lifecycles and not self._is_stopping:
            time.sleep(0.05)
            assert self._server.process.poll() is None, "The server has died."
            reap_orphans(but=self._server.process.pid)
            if self.tally.lifecycles > count:
                count, counted_at = self.tally.lifecycles, time.monotonic()
            assert time.monotonic() - counted_at < _LONGEST_STALL, "No task ends any more."
            if time.monotonic() > self._next_progress:
                self._next_progress = time.monotonic() + _PROGRESS_INTERVAL
                self.tally.say(f"The server has {holdings.resident_mib(self._server)} MiB.")
        return not self._is_stopping

    def _strike(self, fault):
        if fault is faults.restart:
            self._sleeper.write(self.tally, self.excuses)
        window = self.excuses.open(faults.FAULTS[fault])
        fault(self._server, self._filler, self.random)
        walls = self._server.until_ready()
        if FULL_DISK in window.faults:
            time.sleep(_LIMITS_RENEWAL)
        window.ended = time.time()
        self._struck[fault.__name__] += 1
        self.tally.say(f"{fault.__name__} took {window.ended - window.began:.1f} s.")
        if walls != self.walls:
            self.tally.fail(f"after {fault.__name__}, a wall is missing", str(walls))
        # The next fault must not hide what this one has done.
        try:
            with Room(client=self._own.client, storage="disk") as room:
                printed(room.exec("echo recovered > note"))
        except Exception as error:
            self.tally.judge(f"the first room after {fault.__name__}", error, set())
        self._until(self.tally.lifecycles + 10 * self.clients)

    def _go_idle(self, *, may_have_leftovers):
        """A call that a fault cuts short can leave a room or a snapshot that no client knows of."""
        for writer in (*self.writers, self._sleeper):
            writer.close()
        for tenant in (*self.tenants, self._own):
            if tenant.client.rooms():
                time.sleep(1)  # the room of a request that has hung up may still be closing
            rooms, snapshots = tenant.client.rooms(), sandroom.snapshots(client=tenant.client)
            if (rooms or snapshots) and not may_have_leftovers:
                self.tally.fail("rooms or snapshots were left behind", f"{rooms} {snapshots}")
            for stack in sandroom.Compose.stacks(client=tenant.client):
                sandroom.Compose.connect(stack.id, client=tenant.client).close()
            for room in rooms:
                tenant.http.delete(f"/api/rooms/{room.id}")
            for snapshot in snapshots:
                sandroom.remove_snapshot(snapshot, client=tenant.client)
        holdings.empty_pools(self._own.client, self.walls)

    def _compare(self, before, when, judges_memory):
        after = holdings.settled(self._server, before, judges_memory=judges_memory)
        self._holdings[f"At {self.tally.lifecycles:,}, {when}"] = holdings.amounts(after)
        for name, detail in holdings.grown(before, after, judges_memory=judges_memory).items():
            self.tally.fail(f"a leak {when}: {name}", detail)

    def _report(self, seen):
        self.tally.report()
        print(f"Faults: {listed(self._struck)}.")
        writes = sum(writer.acknowledged for writer in (*self.writers, self._sleeper))
        print(f"Writes that were acknowledged, and checked: {writes:,}.")
        print(f"Rooms in the audit trail, with those of failed tasks and writers: {listed(seen)}.")
        for number, (when, found) in enumerate(self._holdings.items()):
            if not number:
                print(f"\n{'':30}", *found, sep="  ")
            print(f"{when:30}", *(f"{n:{len(name)}}" for name, n in found.items()), sep="  ")
        self.tally.report_failures()
