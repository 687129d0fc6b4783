"""What the soak has done and what went wrong, and the report on both."""

import threading
import time
import traceback
from collections import Counter, defaultdict

from support.soak.excuses import codes_of


class Tally:
    """Any thread may call it."""

    def __init__(self):
        self.lifecycles = 0
        self.failures = defaultdict(list)  # the details of each, by a title
        self._began = time.monotonic()
        self._lock = threading.Lock()
        self._by_wall, self._by_kind, self._excused = Counter(), Counter(), Counter()
        self._seconds_by_kind = Counter()

    def say(self, text):
        minutes, seconds = divmod(int(time.monotonic() - self._began), 60)
        print(f"{minutes:3}:{seconds:02} {self.lifecycles:7,}  {text}", flush=True)

    def count(self, kind, walls, seconds):
        """Counts the rooms of a task that ran to its end with the right results."""
        with self._lock:
            self.lifecycles += len(walls)
            self._by_wall.update(walls)
            self._by_kind[kind] += len(walls)
            self._seconds_by_kind[kind] += seconds

    def fail(self, title, detail=""):
        with self._lock:
            self.failures[title].append(detail)
            if len(self.failures[title]) == 1:
                self.say(f"FAILED: {title}")

    def judge(self, work, error, allowed):
        codes = codes_of(error)
        if unexplained := codes - allowed:
            title = f"{work}: {', '.join(sorted(unexplained))}"
            self.fail(title, "".join(traceback.format_exception(error, limit=3)))
        else:
            with self._lock:
                self._excused.update(codes)

    def report(self):
        print(f"\n{self.lifecycles:,} room lifecycles. By wall: {listed(self._by_wall)}.")
        print(f"\n{'Kind of work':24}{'Rooms':>8}{'ms a room':>11}")
        for kind, rooms in self._by_kind.most_common():
            print(f"{kind:24}{rooms:8,}{1000 * self._seconds_by_kind[kind] / max(rooms, 1):11.0f}")
        print(f"\nErrors that a fault explains: {listed(self._excused)}.")

    def report_failures(self):
        for title, details in self.failures.items():
            print(f"\nFAILED: {title}")
            for detail, times in Counter(details).items():
                print(f"({times} times) {detail}" if times > 1 else detail)
        print(f"\n{sum(map(len, self.failures.values()))} failures.")


def listed(counts):
    return ", ".join(f"{name} {count:,}" for name, count in counts.most_common()) or "none"
