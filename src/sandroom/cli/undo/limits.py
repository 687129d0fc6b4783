"""Keeps what undo stores within bounds: for one snapshot, for one project, and for all of them."""

import shutil
import time
from contextlib import suppress
from pathlib import Path

from sandroom.api.errors import SandroomError
from sandroom.api.settings import Settings
from sandroom.api.units import format_size
from sandroom.cli.console import plural
from sandroom.cli.undo.entries import Files
from sandroom.cli.undo.snapshots import Budget
from sandroom.cli.undo.store import FILE_NAME, Store
from sandroom.cli.wrap.project_state import ProjectState

MAX_STEPS = 20  # that can be undone, and as many that can be redone
_DAY = 86400
_KEPT_DAYS = 30
_PROJECT_SHARE, _HOME_SHARE = 2, 4  # as multiples of what one snapshot may hold
_SLACK = 32 << 20
_SLOW_COUNT, _SLOW_SIZE = 10_000, 200 << 20


def budget(folder: Path) -> Budget:
    settings = Settings.from_environment()

    def announce(count: int, size: int) -> None:
        if count > _SLOW_COUNT or size > _SLOW_SIZE:
            settings.say(f"copying {plural(count, 'file')} ({format_size(size)}) for undo")

    return Budget(settings.undo_size_limit, shutil.disk_usage(folder).free // 2, announce)


def _expire_projects(limit: int) -> None:
    """Drops old histories, and then the least recently used while all together are too large."""
    histories = []
    for state in ProjectState.all():
        with suppress(FileNotFoundError):
            histories.append(((state.folder / "undo" / FILE_NAME).stat(), state))
    total = sum(info.st_size for info, _ in histories)
    for info, state in sorted(histories, key=lambda history: history[0].st_mtime):
        if total > limit or info.st_mtime < time.time() - _KEPT_DAYS * _DAY:
            with suppress(OSError, SandroomError), state.alone():  # not one that is in use
                shutil.rmtree(state.folder / "undo")
                total -= info.st_size


def tidy(store: Store, latest: Files) -> None:
    """Drops old steps. It looks for unused chunks only daily, or once the store has grown much."""
    limit, steps = Settings.from_environment().undo_size_limit, store.steps()
    spare = []  # the last wrap can always be undone, and the last undo redone
    for is_undo in (False, True):
        stack = [step for step in steps if step.is_undo == is_undo]
        for step in stack[:-MAX_STEPS]:
            store.remove_step(step)
        spare += stack[-MAX_STEPS:-1]
    when, size = store.load("collected", tuple[float, int]) or (0, 0)
    most = max(min(2 * size + _SLACK, _PROJECT_SHARE * limit), size)
    if store.size() <= most and time.time() < when + _DAY:
        return
    store.collect(latest)
    for step in sorted(spare, key=lambda step: step.id):
        if store.size() > _PROJECT_SHARE * limit:
            store.remove_step(step)
            store.collect(latest)
    store.save("collected", (time.time(), store.size()))
    store.commit()
    _expire_projects(_HOME_SHARE * limit)
