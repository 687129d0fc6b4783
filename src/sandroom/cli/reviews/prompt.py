"""`wrap --review`: saves what a command changed, shows it, and asks before applying it."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from sandroom.cli.console import FAILED, tell
from sandroom.cli.reviews.applying import apply_review
from sandroom.cli.reviews.display import describe_files, left_out, show, write_patch
from sandroom.cli.reviews.grouping import group_changes
from sandroom.cli.reviews.keeper import run_and_keep
from sandroom.cli.reviews.store import Folder, KeptReview, Review
from sandroom.guards.rules import Rules
from sandroom.sdk.handles.room import Room
from sandroom.sdk.policy import Policy


def _confirm(files: str) -> bool:
    """Asks on the terminal, since stdin was the command's."""
    import termios

    question = f"Apply the changes to {files}? If not, they are kept. [y/N] "
    try:
        with open("/dev/tty", "rb+", buffering=0) as terminal:
            # The command could have made the terminal type an answer of its own.
            termios.tcflush(terminal, termios.TCIFLUSH)
            terminal.write(question.encode())
            return terminal.readline().strip().lower() in (b"y", b"yes")
    except (OSError, termios.error):
        return False


def _offer(kept: KeptReview, review: Review) -> bool:
    """Shows the review, and says whether the user wants it applied."""
    with kept.contents() as contents:
        parts = group_changes(review, contents, review.rules)
        with suppress(OSError):  # it is only a copy
            write_patch(kept, parts[0], contents)
        try:
            show(kept, review, parts, contents, err=True)
        except OSError:  # the terminal has gone, and nobody may agree to what they have not seen
            return False
    if not any(part.applicable for part in parts):
        return False
    paths = [path for part in parts for path in part.file_paths(part.applicable)]
    return _confirm(describe_files(paths))


def _tell_kept(kept: KeptReview) -> None:
    tell(f"nothing was applied; the changes are kept as review {kept.id}")
    tell(f"next: sandroom review show {kept.id}, or `apply` or `drop` in place of `show`")
    if kept.patch.exists():
        tell(f"the files in the diff are also in {kept.patch}, for `git apply`")


def new_review(command: Sequence[str], folders: Sequence[Path], rules: Rules) -> Review:
    return Review(
        created=time.time(),
        command=list(command),
        folders=[Folder(str(folder)) for folder in folders],
        patterns={name: getattr(rules, name) for name in ("protect", "unprotect", "hide", "show")},
    )


def load_unless_empty(kept: KeptReview) -> Review | None:
    """Gives the review that a keeper has just ended. One with nothing in it is dropped."""
    if kept.is_only_a_patch:  # the room did not open, and the keeper has said why
        return None
    review = kept.load()
    if review.is_saved and not review.is_empty:
        return review
    for line in left_out(review):
        tell(line)
    tell("no file was changed" if review.is_saved else "the changes could not be saved")
    kept.drop()
    return None


def run_reviewed(
    run: Callable[[Room], int],
    policy: Policy,
    command: Sequence[str],
    *,
    folders: Sequence[Path],
    protected: Sequence[Path],
    rules: Rules,
) -> int:
    """Opens the room, calls `run` in it, and reviews what changed. Gives wrap's exit code.

    `run` is called in a forked process, so only its result and its output come back.
    `folders` are the project, then any git folders outside it. The policy must mount each one
    copy-on-write at its own path. The caller's guard must stay armed until this returns.
    `protected` are paths that are held back, besides those that `rules` name.
    """
    started = new_review(command, folders, rules)
    started.protected = list(map(str, protected))
    # The project is a file system of its own in the room, and its repository may be above it.
    env = policy.options.get("env") or {}
    policy.options["env"] = {"GIT_DISCOVERY_ACROSS_FILESYSTEM": "1", **env}
    kept, exit_code = run_and_keep(run, policy, started)
    if not (review := load_unless_empty(kept)):
        return exit_code
    is_applied = False
    try:
        if not _offer(kept, review):
            return exit_code
        is_applied = apply_review(kept, review.rules) == 0
        return exit_code if is_applied else FAILED
    finally:
        if not is_applied:
            _tell_kept(kept)
