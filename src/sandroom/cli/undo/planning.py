"""Works out what a step changed, and how to reverse it. It writes nothing in the project."""

import stat
from collections.abc import Iterable

from sandroom.cli.undo.entries import Entry, Files, folders_above, is_folder, parent_of, same
from sandroom.cli.undo.git_planning import GitPlanner
from sandroom.cli.undo.plans import Plan


def is_gits(path: str) -> bool:
    return path.startswith(".git/") or "/.git/" in path


def difference(before: Files, after: Files) -> tuple[Files, Files]:
    """The part of two snapshots that a step keeps: what differs, its folders, and all of git's."""
    paths = [path for path in before if path not in after]
    for path, entry in after.items():
        old = before.get(path)
        is_changed = old is not entry and not (old and old.mode == entry.mode and same(old, entry))
        if is_changed or is_gits(path):
            paths.append(path)
    paths += folders_above(paths)
    return {p: before[p] for p in paths if p in before}, {p: after[p] for p in paths if p in after}


def _check_copies(plan: Plan) -> None:
    for path, entry in list(plan.changes.items()):
        now = plan.now.get(path)
        if entry and entry.content is None:
            plan.obstacle(path, "was too large to copy, or could not be read")
        elif now and now.content is None:
            plan.obstacle(path, "would be lost, since it is too large to copy or cannot be read")
        elif entry and stat.S_IFMT(entry.mode) in (stat.S_IFSOCK, stat.S_IFBLK, stat.S_IFCHR):
            del plan.changes[path]  # it is nothing without the program that made it


def _keep_used_folders(plan: Plan, ignored: Iterable[str]) -> None:
    """A folder stays if it holds something that does: an ignored file, or a later one."""
    changes, now = plan.changes, plan.now
    going = [path for path in changes if is_folder(now.get(path)) and not is_folder(changes[path])]
    if not going:
        return
    staying = [path for path in (*now, *changes) if changes.get(path, True)]
    for path in folders_above([*staying, *ignored]).intersection(going):
        if changes[path]:
            plan.obstacle(path, "is now a folder that holds later or ignored files")
        else:
            del changes[path]


def _add_missing_folders(plan: Plan, ignored: Iterable[str]) -> None:
    """Each path that is written needs real folders above it."""
    written = {path: entry for path, entry in plan.changes.items() if entry}
    folders, unlisted, blocked = folders_above(written), set(ignored), set()
    for path in sorted({*written, *folders}):  # a folder comes before what it holds
        entry = plan.changes.get(path, plan.now.get(path))
        if parent_of(path) in blocked:
            blocked.add(path)
            plan.changes.pop(path, None)
        elif path in unlisted or (path in folders and entry and not is_folder(entry)):
            blocked.add(path)
            plan.obstacle(path, "is no longer a folder that can be read")
        elif not entry:
            like = next(iter(written.values()))
            plain = Entry(stat.S_IFDIR | 0o755, like.uid, like.gid)
            plan.changes[path] = plan.before[path] if is_folder(plan.before.get(path)) else plain
            plan.minor.add(path)


def plan_reversal(plan: Plan, ignored: Iterable[str]) -> Plan:
    """Fills in the plan. `ignored` are the paths that the project has besides `plan.now`."""
    git = GitPlanner(plan)
    for path in {*plan.before, *plan.after, *filter(is_gits, plan.now)}:
        if is_gits(path):
            git.add(path)
        else:
            plan.revert(path)
    git.finish()
    _check_copies(plan)
    _keep_used_folders(plan, ignored)
    _add_missing_folders(plan, ignored)
    return plan
