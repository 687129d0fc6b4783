"""The keeper: the process that holds a reviewed command's room, and saves its changes.

It is detached from wrap. So when wrap is killed, it stops the command and still saves them.
"""

import errno
import os
import select
import signal
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from sandroom.api.errors import SandroomError
from sandroom.api.limits import Limits
from sandroom.cli.console import tell
from sandroom.cli.reviews.detached import accept_signals, run_detached
from sandroom.cli.reviews.host_git import GitBaseline, prefix_of
from sandroom.cli.reviews.room_git import RoomGit
from sandroom.cli.reviews.store import Folder, KeptReview, Review
from sandroom.cli.running.options import open_room
from sandroom.guards.recovery import STOP_SIGNALS
from sandroom.rooms.features.changes.entries import Change, ContentFile, parents
from sandroom.rooms.features.changes.originals import Originals
from sandroom.rooms.features.changes.tracker import capture
from sandroom.rooms.linux_room import LinuxRoom
from sandroom.rooms.room import LiveRoom
from sandroom.sdk.handles.room import Room
from sandroom.sdk.policy import Policy
from sandroom.sdk.transport.embedded import embedded

_KEPT_FOR_DIFFS = 1 << 30
_ASSUMED_USE = 8 << 30
_SPARSE_FACTOR = 4  # holes and hard links let files add up to more than the room's disk
_LEAST_BUDGET = 1 << 30
_ATTEMPTS = 10
_PAUSE = 0.5


def _move_lifetime_to_timeout(policy: Policy) -> None:
    """Turns the room's lifetime into the command's timeout. Closing the room would lose changes."""
    limits = policy.options.get("limits") or Limits()
    quota = limits.resolve()
    timeout = min(filter(None, (quota.timeout, quota.lifetime)), default="unlimited")
    policy.options["limits"] = replace(limits, timeout=timeout, lifetime="unlimited")


def _was_deleted_meanwhile(change: Change, originals: Originals, tracked: set[str]) -> bool:
    """Whether a tracked file only looks new because the host deleted it while the command ran."""
    if change.before or change.path not in tracked or change.is_folder:
        return False
    folders = filter(None, map(originals.tree.stat, parents(change.path)))
    nearest = next(folders, None) or os.stat(originals.tree.root)
    return nearest.st_mtime_ns > originals.since_ns


class _Keeper:
    def __init__(self, kept: KeptReview, review: Review, contents: ContentFile) -> None:
        self._kept = kept
        self._review = review
        self._contents = contents
        self._baselines = [
            GitBaseline(Path(folder.path), prefix_of(index))
            for index, folder in enumerate(review.folders)
        ]
        self._interrupts = 0
        self.has_started = False

    def keep(self, run: Callable[[Room], int], policy: Policy, wrap_gone: int) -> int:
        """Opens the room, calls `run`, and saves the changes once it returns or wrap dies."""
        for number in STOP_SIGNALS:
            signal.signal(number, _exit_on)
        accept_signals()
        with open_room(policy) as room, ThreadPoolExecutor(1) as thread:
            git = RoomGit(room, self._review.project)
            ended, end = os.pipe()

            def stop(number: int, _: object) -> None:
                if number == signal.SIGINT:
                    self._interrupts += 1
                os.write(end, b".")

            # From here on no signal raises. While the command runs, `run` passes them on to it.
            for number in STOP_SIGNALS:
                signal.signal(number, stop)
            # Another thread saves, since this one may be stuck on output that nobody reads.
            saving = thread.submit(self._save_when, [ended, wrap_gone], room, git)
            self.has_started = True
            try:
                self._review.exit_code = run(room)
            finally:
                os.write(end, b".")
                saving.result()
        return self._review.exit_code

    def _save_when(self, readable: list[int], room: Room, git: RoomGit) -> None:
        """Waits until one of the descriptors is readable, and then saves the review."""
        try:
            select.select(readable, [], [])
            self._save_with_retries(room, git)
            # The work is safe by now. What follows only makes it easier to read.
            if not self._review.is_empty:
                self._review.folders[0].ignored = git.ignored(self._review.folders[0])
                self._review.refs, self._review.commits = git.history()
                self._kept.store(self._review)
        finally:
            if self._review.exit_code is None:  # `run` may not have started the command yet
                room.close()

    def _save_with_retries(self, room: Room, git: RoomGit) -> None:
        """Saves the changes. It waits for space on a full disk, and tries again after other errors.

        The first tries can fail while the command's processes and memory are being freed.
        """
        failures = self._interrupts = 0
        has_told = False
        while True:
            try:
                self._contents.clear()
                folders = embedded().in_room(room.id, lambda live: self._capture(live, git))
                os.fsync(self._contents.file.fileno())
                self._kept.store(replace(self._review, folders=folders, is_saved=True))
                self._review.folders, self._review.is_saved = folders, True
                return
            except (SandroomError, OSError) as error:
                if getattr(error, "errno", None) not in (errno.ENOSPC, errno.EDQUOT):
                    failures += 1
                    if failures == _ATTEMPTS:
                        raise
                    time.sleep(_PAUSE)
                    continue
                if self._interrupts >= 3:
                    raise
            self._contents.clear()
            if not has_told:
                tell(f"the disk of {self._kept.folder} is full; the changes wait in the room")
                tell("free some space, or press Ctrl-C three times to lose them")
                has_told = True
            time.sleep(10 * _PAUSE)

    async def _capture(self, room: LiveRoom, git: RoomGit) -> list[Folder]:
        """Kills the room's processes, and copies each folder's changes into the contents file."""
        assert isinstance(room, LinuxRoom)
        room.instance.connection.signal_room(signal.SIGKILL)
        disk, folders = room.quota.disk, list[Folder]()
        # A large limit that went unused must not let sparse files fill the host's disk.
        disk = disk and min(disk, max(room.disk.used() if room.disk else disk, _ASSUMED_USE))
        for planned, baseline in zip(self._review.folders, self._baselines, strict=True):
            mount = next(m for m in room.config.mounts if m.target == planned.path)
            originals = Originals(mount.source, room.started_ns)
            captured = await capture(
                room,
                mount,
                originals,
                self._contents,
                budget=max(disk * _SPARSE_FACTOR, _LEAST_BUDGET) if disk else 1 << 40,
                kept_for_diffs=_KEPT_FOR_DIFFS,
                is_last=True,
            )
            folder = Folder(planned.path)
            folder.left_out = {path: os.strerror(why) for path, why in captured.unread.items()}
            folder.left_out |= dict.fromkeys(captured.refused_modes, "only its mode changed")
            for change in captured.changes:
                if change.after and change.after.type == "other":
                    folder.left_out[change.path] = "a FIFO or a socket"
                elif not folders and _was_deleted_meanwhile(change, originals, git.tracked):
                    folder.changes.append(replace(change, raced=True))
                else:
                    folder.changes.append(change)
            baseline.compare(folder, originals, self._contents)
            folders.append(folder)
        return folders


def _exit_on(number: int, _: object) -> None:
    raise SystemExit(128 + number)


def run_and_keep(
    run: Callable[[Room], int], policy: Policy, review: Review
) -> tuple[KeptReview, int]:
    """Runs the command in a keeper. Gives the review's files, and the command's exit code."""
    _move_lifetime_to_timeout(policy)
    kept = KeptReview.create()
    with kept.locked() as lock, kept.contents(to_write=True) as contents:
        kept.store(review)

        def work(wrap_gone: int) -> int:
            os.close(lock)  # so that the lock is released when wrap ends
            keeper = _Keeper(kept, review, contents)
            try:
                return keeper.keep(run, policy, wrap_gone)
            finally:
                is_wrap_gone = bool(select.select([wrap_gone], [], [], 0)[0])
                if is_wrap_gone and review.is_empty:
                    kept.drop()
                elif is_wrap_gone and review.is_saved:
                    tell(f"the changes are kept: sandroom review show {kept.id}")
                elif not keeper.has_started:
                    with suppress(OSError):
                        kept.drop()

        return kept, run_detached(work, reads_input=True)
