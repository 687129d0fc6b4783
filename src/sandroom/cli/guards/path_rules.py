"""From a policy's paths to a guard's rules, and back to flags in messages."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from sandroom.cli.console import MAX_NAMED, some_of, tell
from sandroom.guards.messages import flag_for, shown_path
from sandroom.guards.rules import Rules
from sandroom.sdk.policy import Policy


def _below(root: Path, patterns: Iterable[str]) -> Iterator[str]:
    """The patterns that lie in `root`, relative to it, as written and as real paths."""
    for text in patterns:
        path = Path(os.path.normpath(root / os.path.expanduser(text)))
        for spelling in dict.fromkeys((path, Path(os.path.realpath(path)))):
            if spelling.is_relative_to(root):
                yield spelling.relative_to(root).as_posix()


def _literally_below(root: Path, patterns: Iterable[str]) -> Iterator[str]:
    """As `_below`, but follows no symlink in `root`: a room could point one at another file."""
    for text in patterns:
        path = Path(os.path.normpath(root / os.path.expanduser(text)))
        for top in (*reversed(path.parents), path):
            if os.path.realpath(top) == str(root):
                yield path.relative_to(top).as_posix()
                break


def rules_for(policy: Policy, root: Path) -> Rules:
    """The policy's rules for one folder, given by its real path. Other folders' are left out."""
    return Rules(
        [*_below(root, policy.protect)],
        [*_literally_below(root, policy.unprotect)],
        [*_below(root, policy.hide)],
        [*_literally_below(root, policy.show)],
    )


def tell_paths(what: str, paths: Iterable[Path], remedy: str, flag: str) -> None:
    """Prints one line that names the shallowest paths, and the flag that allows each."""
    if ordered := sorted(paths, key=lambda path: (len(path.parts), path)):
        flags = " ".join(flag_for(flag, path) for path in ordered[:MAX_NAMED])
        tell(f"{what} {some_of([*map(shown_path, ordered)])}; {remedy}: {flags}")
