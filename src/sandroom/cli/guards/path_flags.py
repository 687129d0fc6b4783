"""The flags that protect and hide paths: from the command line to rules, and back in messages."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import click

from sandroom.cli.console import MAX_NAMED, some_of, tell
from sandroom.cli.flags import F, with_flags
from sandroom.guards.messages import flag_for, shown_path
from sandroom.guards.rules import Rules
from sandroom.sdk.policy import Policy

_HELP = {
    "protect": "Make this path read-only, though it is in a writable folder.",
    "unprotect": "Let the room change a path that is protected by default, such as .vscode.",
    "hide": "Make this path of a writable folder look empty to the room.",
    "show": "Let the room read a path that is hidden by default, such as .env.",
}


def path_flags(command: F) -> F:
    options = (
        click.option(f"--{name}", metavar="PATH", multiple=True, help=text)
        for name, text in _HELP.items()
    )
    return with_flags(command, *options)


def add_path_flags(policy: Policy, flags: dict[str, Any], project: Path | None) -> None:
    """Adds the flags' paths to the policy.

    They are made absolute, since a relative path in a policy starts at the guarded folder.
    """

    def anchored(text: str) -> str:
        if text.startswith("**"):
            return text
        path = Path(os.path.abspath(os.path.expanduser(text)))
        if project and not (path.is_relative_to(project) or text.startswith(("..", "~"))):
            return str(project / text)  # as in `--project app --show .env`
        return str(path)

    for name in _HELP:
        setattr(policy, name, [*getattr(policy, name), *map(anchored, flags[name])])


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
