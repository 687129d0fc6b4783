"""The subcommands of `sandroom review`."""

import json
import re
import shlex
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from sandroom.api.errors import ConflictError, InvalidRequestError, SandroomError
from sandroom.api.limits import Limits
from sandroom.api.settings import printable
from sandroom.api.specs import Mount
from sandroom.cli.console import FAILED, tell
from sandroom.cli.reviews.applying import apply_review, export
from sandroom.cli.reviews.display import held_back, show
from sandroom.cli.reviews.grouping import group_changes
from sandroom.cli.reviews.keeper import run_and_keep
from sandroom.cli.reviews.prompt import load_unless_empty, new_review
from sandroom.cli.reviews.store import KeptReview, Review
from sandroom.cli.tables import json_flag, print_table, when
from sandroom.guards.git_files import in_git_folder
from sandroom.guards.guard import Guard
from sandroom.guards.rules import Rules
from sandroom.guards.search_paths import distrust
from sandroom.sdk.handles.room import Room
from sandroom.sdk.policy import Policy

_BINARY = re.compile(r"^GIT binary patch\n(?:.+\n)+\n", re.MULTILINE)
_GIT_FILE_IN_PATCH = re.compile(rb'^diff --git "?a/(?:\S*/)?\.git/', re.MULTILINE)


commands = click.Group()


def _describe(kept: KeptReview) -> dict[str, Any]:
    row = dict.fromkeys(("id", "state", "created", "files", "project", "command")) | {"id": kept.id}
    if kept.is_only_a_patch:
        files = len(re.findall(rb"^diff --git ", kept.patch.read_bytes(), re.MULTILINE))
        return row | {"state": "patch", "created": kept.patch.stat().st_mtime, "files": files}
    try:
        review = kept.load()
    except SandroomError as error:
        tell(error.message)
        return row | {"state": "unreadable"}
    paths = [change.path for change in review.folders[0].changes if not change.is_folder]
    unsaved_state = "running" if kept.is_running() else "lost"
    return row | {
        "state": "kept" if review.is_saved else unsaved_state,
        "created": review.created,
        "files": sum(not in_git_folder(path) for path in paths),
        "project": review.project,
        "command": review.command,
    }


def _saved(kept: KeptReview) -> Review:
    """Loads a review, and raises if its changes are not on disk."""
    review = kept.load()
    if not review.is_saved and kept.is_running():
        raise ConflictError(f"The command of review {kept.id} is still running.", "Wait for it.")
    if not review.is_saved:
        raise ConflictError(
            f"Review {kept.id} is lost: its keeper was killed, or the machine went down.",
            f"Run `sandroom review drop {kept.id}`.",
        )
    return review


def _allowing(rules: Rules, paths: Sequence[str]) -> Rules:
    protect = [pattern for pattern in rules.protect if pattern not in paths]
    return Rules(protect, [*rules.unprotect, *paths], rules.hide, rules.show)


def _review_of_patch(patch: Path, project: Path) -> KeptReview | None:
    """Turns a bare patch into a review, by running `git apply` in a room. None if that fails."""
    command = ["git", "apply", "--exclude=.git/*", "--exclude=*/.git/*", "--allow-empty", "-"]
    limits = Limits(memory="unlimited", cpus="unlimited", disk="8GiB", timeout="unlimited")
    policy = Policy()
    policy.options["limits"] = limits
    policy.options["mounts"] = [Mount(project, str(project), copy_on_write=True)]

    def run(room: Room) -> int:
        if not (done := room.exec(command, cwd=project, stdin=patch.read_bytes())).ok:
            tell(f"nothing was applied in {project}: {done.stderr.strip()}")
        return done.exit_code

    kept, exit_code = run_and_keep(run, policy, new_review(command, [project], Rules()))
    if exit_code:
        kept.drop()
    return kept if not exit_code and load_unless_empty(kept) else None


@commands.command("ls")
@json_flag
def list_reviews(as_json: bool) -> None:
    """List the kept reviews, oldest first."""
    found = []
    for kept in KeptReview.all():
        with suppress(FileNotFoundError):  # it has just been applied or dropped
            found.append(_describe(kept))
    found.sort(key=lambda row: row["created"] or 0)
    if as_json:
        return click.echo(json.dumps(found))
    for row in found:
        row["created"] = row["created"] and when(row["created"])
        row["command"] = shlex.join(row["command"] or ())[:80]
    rows = [["" if cell is None else cell for cell in row.values()] for row in found]
    print_table(("id", "state", "created", "files", "project", "command"), rows)


@commands.command("show")
@click.argument("review_id", metavar="ID")
@click.option("--all", "everything", is_flag=True, help="Also show ignored and large files.")
def show_review(review_id: str, everything: bool) -> None:
    """Print a review's diff and commits."""
    if (kept := KeptReview.find(review_id)).is_only_a_patch:
        text = kept.patch.read_bytes().decode(errors="replace")
        return click.echo(printable(_BINARY.sub("(binary content)\n", text)), nl=False)
    saved = _saved(kept)
    with kept.contents() as contents:
        parts = group_changes(saved, contents, saved.rules)
        show(kept, saved, parts, contents, everything=everything)


@commands.command("apply")
@click.argument("review_id", metavar="ID")
@click.option(
    "--unprotect",
    metavar="PATH",
    multiple=True,
    help="Also apply the changes to this path, which were held back as protected.",
)
@click.option(
    "--exclude",
    metavar="PATH",
    multiple=True,
    help="Do not apply this path. It stays in the review.",
)
def apply_kept(review_id: str, unprotect: tuple[str, ...], exclude: tuple[str, ...]) -> int:
    """Write a review's changes to its project.

    If one of them conflicts with a later edit, nothing is written.
    """
    named = kept = KeptReview.find(review_id)
    is_patch = named.is_only_a_patch
    if is_patch:
        if not (made := _review_of_patch(named.patch, Path.cwd())):
            return FAILED
        kept = made
    saved = _saved(kept)
    rules = _allowing(saved.rules, unprotect)
    distrust(Path(saved.project))
    with Guard(Path(saved.project), rules) as guard:
        if Path(saved.project).is_dir():
            guard.start()
        # Git's config may have come to name other hooks and scripts since the command ran.
        protected = [mount.source for mount in guard.mounts(pin_folders=False)]
        exit_code = apply_review(kept, rules, protected, exclude)
    if is_patch and exit_code:
        kept.drop()
    elif is_patch and _GIT_FILE_IN_PATCH.search(named.patch.read_bytes()):
        tell(f"git cannot apply a patch to its own folder, so {named.patch} is kept")
    elif is_patch:
        named.drop()
    return exit_code


@commands.command("export")
@click.argument("review_id", metavar="ID")
@click.argument("folder", metavar="DIR")
@click.option(
    "--unprotect",
    metavar="PATH",
    multiple=True,
    help="Also write this path, which was held back as protected.",
)
def export_review(review_id: str, folder: str, unprotect: tuple[str, ...]) -> None:
    """Write a review's files to a new folder.

    DIR gets the wrapped command's version of each changed file. The project is left as it is.
    """
    if (kept := KeptReview.find(review_id)).is_only_a_patch:
        raise InvalidRequestError(f"Review {kept.id} is only a patch.", f"Copy {kept.patch}.")
    parts = export(kept, folder, _allowing(_saved(kept).rules, unprotect))
    for line in held_back(parts, f"sandroom review export {kept.id} DIR"):
        tell(line)


@commands.command("drop")
@click.argument("review_ids", metavar="ID...", nargs=-1, required=True)
def drop_reviews(review_ids: tuple[str, ...]) -> None:
    """Delete reviews, and their changes, for good."""
    for kept in [KeptReview.find(review_id) for review_id in dict.fromkeys(review_ids)]:
        if kept.is_only_a_patch:
            kept.drop()
            continue
        try:
            with kept.locked(wait=False), kept.contents():
                kept.drop()
        except BlockingIOError:
            raise ConflictError(f"Review {kept.id} is in use.", "Wait for it.") from None
