"""The flags that protect and hide paths."""

import os
from pathlib import Path
from typing import Any

import click

from sandroom.cli.flags import F, with_flags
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
