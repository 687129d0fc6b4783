"""Reverses a project's last step. The reversal is a step too, and reversing that is a redo.

That step is stored before the first file is touched, and the old one is dropped after the last.
So an undo that is interrupted can be finished or taken back, and neither side's files are lost.
"""

import os
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from msgspec.structs import replace

from sandroom.api.errors import ConflictError, InvalidRequestError, NotFoundError, SandroomError
from sandroom.cli.console import plural, tell
from sandroom.cli.tables import when
from sandroom.cli.undo import limits
from sandroom.cli.undo.entries import Files, Places, folders_above, is_folder, parent_of, same
from sandroom.cli.undo.planning import difference, is_gits, plan_reversal
from sandroom.cli.undo.plans import Plan
from sandroom.cli.undo.recording import History, places_of, shared_folders, with_unswept_set_aside
from sandroom.cli.undo.restoring import check_copies, restore
from sandroom.cli.undo.snapshots import Snapshot, take_snapshot
from sandroom.cli.undo.store import FILE_NAME, Step, Store
from sandroom.cli.wrap.project_state import ProjectState
from sandroom.guards.git_files import Role, role_of
from sandroom.guards.messages import shown_path
from sandroom.guards.recovery import ignoring_signals
from sandroom.guards.rules import GIT_FOLDER_MARKS, GIT_PARTS
from sandroom.guards.search_paths import distrust
from sandroom.guards.sweep import sweep_repositories

_MAX_LISTED = 50


def find_project(folder: Path, *, above: bool) -> Path:
    """Of the folder, and perhaps those above it, the project in which wrap or undo ran last."""
    folders = [folder, *(folder.parents if above else ())]
    files = {path: History(path).folder / FILE_NAME for path in folders}
    if not (known := [path for path, file in files.items() if file.exists()]):
        raise NotFoundError(
            f"No wrap has run in {folder}, or its history has expired.",
            "Name the project with --project.",
        )
    return max(known, key=lambda path: files[path].stat().st_mtime_ns)


def _keep_wraps_out(project: Path, held: ExitStack) -> None:
    for state in ProjectState.all():
        if state.root.is_relative_to(project) or project.is_relative_to(state.root):
            try:
                held.enter_context(state.alone())
            except BlockingIOError:
                raise ConflictError(
                    f"Nothing was changed: a wrap or an undo is running in {state.root}.",
                    "Wait for it, or end it.",
                ) from None


def _describe(step: Step) -> str:
    commands = ", ".join(f"`{os.fsdecode(command)}`" for command in step.commands)
    together = ", which ran at once" if len(step.commands) > 1 else ""
    return f"{commands} of {when(step.started)}{together}"


def _shown(places: Places, path: str) -> str:
    text = shown_path(places.on_host(path))
    return text if text.isprintable() else ascii(text)


def _listed(plan: Plan) -> dict[str, str]:
    """What happens to each path that a user would look at."""
    verbs = dict.fromkeys(plan.refs, "reset")
    for path, entry in plan.changes.items():
        now = plan.now.get(path)
        is_head = path.endswith("/HEAD") and role_of(path) == Role.STATE
        is_routine = is_gits(path) and role_of(path) != Role.INDEX and not is_head
        if not is_routine and not all(map(is_folder, filter(None, (entry, now)))):
            verbs[path] = "reset" if is_gits(path) else "restore" if entry else "remove"
    return dict(sorted(verbs.items()))


def _lines(plan: Plan, notes: dict[str, str], form: str, limit: int | None = _MAX_LISTED) -> str:
    lines = [form.format(path=_shown(plan.places, p), note=notes[p]) for p in sorted(notes)[:limit]]
    if len(notes) > len(lines):
        lines.append(f"  and {len(notes) - len(lines):,} more")
    return "\n".join(lines)


def _refuse_conflicts(plan: Plan, step: Step, *, force: bool) -> None:
    back = "`sandroom undo`" if step.is_undo else "`sandroom undo --redo`"
    if plan.obstacles:
        raise ConflictError(
            f"Nothing was changed, because\n{_lines(plan, plan.obstacles, '  {path} {note}')}\n",
            "Move these away, or leave them as they are with `--exclude PATH`.",
        )
    if force:
        return
    if plan.conflicts:
        raise ConflictError(
            f"Nothing was changed, because\n{_lines(plan, plan.conflicts, '  {path} {note}')}\n",
            f"`--exclude PATH` leaves a path as it is. `--force` overwrites these, and {back} "
            "then brings them back.",
        )
    if not step.is_end_known:
        raise ConflictError(
            f"Nothing was changed: the end of {_describe(step)} was not recorded, so some of "
            f"these may be your own later edits.\n{_lines(plan, _listed(plan), '  {path}')}\n",
            f"`--force` undoes them all, but for `--exclude PATH`. {back} brings them back.",
        )


def _excluded(places: Places, paths: Sequence[Path], known: Files) -> list[str]:
    names = []
    for path in paths:
        # The project's `.git` stands for its git folder, wherever that is.
        real = Path(os.path.realpath(path.parent), path.name)
        is_git = places.git_folder and real == places.project / ".git"
        name = places.name_of(places.git_folder if is_git and places.git_folder else real)
        if not name or not (name in known or is_gits(f"{name}/")):
            raise InvalidRequestError(f"Undo would change nothing at {path}.", "Try --dry-run.")
        names.append(name)
    return names


def _plan(history: History, store: Store, step: Step, exclude: Sequence[Path]) -> Plan:
    places = places_of(history.project, step)
    for folder in filter(None, places):
        if not folder.is_dir() or folder.resolve() != folder:
            raise NotFoundError(
                f"Nothing was changed: {folder} is gone, or is now a symlink.",
                "Put the folder back.",
            )
    before, after = store.files_of(step)
    paths = {*before, *after, *folders_above(before)}
    budget = limits.budget(history.folder)
    now = take_snapshot(places, store, Snapshot.latest(store), budget, keep=paths)
    plan = Plan(places, store, before, after, now.files, _excluded(places, exclude, before | after))
    plan.is_resumed = bool(_twins(store, step))
    plan_reversal(plan, now.ignored)
    for path in plan.changes.keys() & set(map(os.fsdecode, step.moved_over)):
        plan.conflict(path, "was replaced by a file that was ignored, and has no other copy")
    return plan


def _twins(store: Store, step: Step) -> list[Step]:
    """The steps that an interrupted reversal has left beside this one."""
    return [s for s in store.steps() if s.reverse_of == step.id or s.id == step.reverse_of]


def _store_reversal(store: Store, step: Step, plan: Plan) -> None:
    for twin in _twins(store, step):
        before, after = store.files_of(twin)
        if all(
            same(after.get(path), entry)
            and (path not in plan.now or same(before.get(path), plan.now[path]))
            for path, entry in plan.changes.items()
            if path not in plan.minor
        ):
            return  # it has all that this one would
    result = {path: entry for path, entry in (plan.now | plan.changes).items() if entry}
    before, after = difference(plan.now, result)
    before = with_unswept_set_aside(plan.places, before, after, shared_folders(()))
    reversal = replace(step, is_undo=not step.is_undo, is_end_known=True, reverse_of=step.id)
    store.add_step(replace(reversal, moved_over=[]), before, after)


def _sweep_completed_repositories(plan: Plan) -> None:
    """Undo can join hooks that one wrap left in a plain folder to the rest of a git folder.

    A folder named `.git` needs no check, since each wrap's sweep has checked even a partial one.
    """
    folders, marks = set(), set[str]().union(*GIT_FOLDER_MARKS)
    for path in (path for path, entry in plan.changes.items() if entry):
        parts = [*GIT_PARTS, *(() if path in plan.now else marks)]
        folders |= {path.removesuffix(part) for part in parts if f"/{path}".endswith(f"/{part}")}
        if f"/{parent_of(path)}".endswith("/hooks"):
            folders.add(parent_of(path).removesuffix("hooks"))
    unnamed = [plan.places.on_host(f) for f in folders if not f"/{f}".endswith("/.git/")]
    sweep_repositories(unnamed, [str(folder) for folder in plan.places if folder], tell)


def _summary(plan: Plan) -> str:
    counts = Counter(_listed(plan).values())
    parts = [
        f"{done} {plural(counts[verb], 'file')}"
        for verb, done in (("restore", "restored"), ("remove", "removed"))
        if counts[verb]
    ]
    parts += ["reset git's state"] if any(map(is_gits, plan.changes.keys() - plan.minor)) else []
    return ", ".join(parts) or "no file had to change"


def reverse_last_step(
    project: Path,
    *,
    redo: bool = False,
    exclude: Sequence[Path] = (),
    force: bool = False,
    dry_run: bool = False,
) -> str:
    """Undoes the last wrap, or redoes the last undo. Gives a line for each path that changes."""
    distrust(project)
    history = History(project)
    with ExitStack() as held:
        _keep_wraps_out(project, held)
        store = held.enter_context(history.opened())
        history.close_step(store)
        if not (steps := [step for step in store.steps() if step.is_undo == redo]):
            raise NotFoundError(
                f"There is nothing to {'redo' if redo else 'undo'} in {project}.",
                f"The last {limits.MAX_STEPS} steps that changed the project are kept.",
            )
        step = steps[-1]
        plan = _plan(history, store, step, exclude)
        _refuse_conflicts(plan, step, force=force)
        lines = _lines(plan, _listed(plan), "{note:8}{path}", None if dry_run else _MAX_LISTED)
        if dry_run:
            tell(f"this would {'redo' if redo else 'undo'} {_describe(step)}")
            return lines
        check_copies(plan)
        with ignoring_signals():
            if plan.changes:
                _store_reversal(store, step, plan)
            store.commit()
            try:
                restore(plan)
            except (OSError, SandroomError) as error:
                raise ConflictError(
                    f"Only a part was put back: {getattr(error, 'message', error)}",
                    "Nothing is lost. Run this again to finish, or the opposite to take it back.",
                ) from error
            finally:
                _sweep_completed_repositories(plan)
            store.remove_step(step)
            store.commit()
    tell(f"{'redid' if redo else 'undid'} {_describe(step)}: {_summary(plan)}")
    if plan.changes and not redo:
        tell("to take that back: sandroom undo --redo")
    return lines
