"""A review as text, for a person or for `git apply`."""

import os
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence

import click

from sandroom.api.settings import printable
from sandroom.cli.console import plural
from sandroom.cli.reviews.grouping import ChangeGroups
from sandroom.cli.reviews.store import KeptReview, Review
from sandroom.guards.git_files import in_git_folder
from sandroom.rooms.features.changes.diffs import quoted, render
from sandroom.rooms.features.changes.entries import Change, ContentFile
from sandroom.rooms.features.changes.originals import LARGEST_KEPT

_COLOURS = {"+": "green", "-": "red", "@": "cyan"}
_LARGEST_SHOWN = 1 << 20
_MAX_LINES = 20_000  # past these, a file is only named
_LARGEST_PATCH = 256 << 20


def describe_files(paths: Sequence[str]) -> str:
    """Counts the project's files apart from git's, so that the number matches the diff."""
    count = sum(not in_git_folder(path) for path in paths)
    if count == len(paths):
        return plural(count, "file")
    return f"{plural(count, 'file')} and git's own files" if count else "git's own files"


def _totals(changes: Sequence[Change]) -> str:
    files = [change for change in changes if not change.is_folder]
    counts = Counter(change.type for change in files)
    size = sum(change.after.size for change in files if change.after)
    parts = [f"{count:,} {how}" for how, count in sorted(counts.items())]
    return ", ".join([*parts, plural(size, "byte")]) if files else "folders only"


def _diffs(
    parts: list[ChangeGroups], contents: ContentFile, secret: set[str], everything: bool
) -> Iterator[str]:
    """The lines of the diff. Paths in `secret` are only named."""
    count = 0
    for part in parts:
        groups = [part.shown, *part.held.values(), *(part.ignored.values() if everything else ())]
        changes = [change for group in groups for change in group]
        filled = {change.path.rpartition("/")[0] for change in part.folder.changes}
        for change in changes:
            path = part.prefix + change.path
            if change.is_folder:
                if change.path not in filled:
                    yield f"{change.type} the empty folder {quoted(path)}"
            elif path in secret or (count > _MAX_LINES and not everything):
                yield f"{change.type} {quoted(path)} (contents not shown)"
            else:
                limit = LARGEST_KEPT if everything else _LARGEST_SHOWN
                diff = render(contents, path, change.before, change.after, shown_up_to=limit)
                count += diff.count("\n")
                yield from diff.split("\n")[:-1]


def left_out(review: Review) -> Iterator[str]:
    for folder in review.folders:
        for path, why in folder.left_out.items():
            yield f"left out: {quoted(path or '.')} ({why})"


def held_back(parts: list[ChangeGroups], command: str) -> Iterator[str]:
    """A line for each held-back path, with the flag that `command` needs to apply it."""
    for part in parts:
        for hold in part.held:
            flag = f"--unprotect {shlex.quote(hold.path)}".replace("\n", "\\n")
            yield f"held back: {quoted(hold.path)} ({hold.why}); to allow it: {command} {flag}"


def _summary(kept: KeptReview, review: Review, parts: list[ChangeGroups]) -> Iterator[str]:
    yield from (line if line.startswith("commit ") else f"    {line}" for line in review.commits)
    yield from (f"git ref {line}" for line in review.refs)
    for part in parts:
        by_repository: dict[str, list[Change]] = {}
        for change in (change for change in part.git if not change.is_folder):
            above = f"/{part.prefix}{change.path}".partition("/.git/")[0]
            by_repository.setdefault(above.lstrip("/"), []).append(change)
        for above, changes in by_repository.items():
            where = f" in {quoted(above)}" if above else ""
            yield f"git's own files{where}: {_totals(changes)}"
        for path, changes in part.ignored.items():
            yield f"ignored by git: {quoted(path)} ({_totals(changes)})"
    yield from left_out(review)
    yield from held_back(parts, f"sandroom review apply {kept.id}")


def show(
    kept: KeptReview,
    review: Review,
    parts: list[ChangeGroups],
    contents: ContentFile,
    *,
    everything: bool = False,
    err: bool = False,
) -> None:
    """Prints the diff and the summary. A room wrote them, so terminal controls are escaped."""
    hidden = review.rules.hidden
    secret = {
        part.prefix + change.path
        for part in parts
        for changes in part.held.values()
        for change in changes
        if change.before and hidden.part(part.prefix + change.path)
    }
    for line in _diffs(parts, contents, secret, everything):
        click.secho(printable(line), fg=_COLOURS.get(line[:1]), err=err)
    for line in _summary(kept, review, parts):
        click.echo(printable(line), err=err)


def write_patch(kept: KeptReview, project: ChangeGroups, contents: ContentFile) -> bool:
    """Writes the reviewed files as a patch, if there are some and they all fit in one."""
    kept.patch.unlink(missing_ok=True)
    changes = [c for c in project.shown if not (c.is_folder or in_git_folder(c.path))]
    sizes = [change.after.size for change in changes if change.after]
    if not changes or max(sizes, default=0) > LARGEST_KEPT or sum(sizes) > _LARGEST_PATCH:
        return False
    partial = kept.folder / "patch.partial"
    with partial.open("wb") as file:
        for change in changes:
            file.write(render(contents, change.path, change.before, change.after).encode())
    os.replace(partial, kept.patch)
    return True
