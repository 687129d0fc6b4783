"""The `project` command group, for the caches, settings and history that wrap keeps."""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import click

from sandroom.api.errors import ConflictError, NotFoundError
from sandroom.api.units import format_size
from sandroom.cli.console import tell
from sandroom.cli.tables import json_flag, print_json, print_table

if TYPE_CHECKING:
    from sandroom.cli.wrap.project_state import ProjectState


def _projects() -> list["ProjectState"]:
    from sandroom.cli.wrap.project_state import ProjectState

    return ProjectState.all()


@click.group()
def project() -> None:
    """Manage what wrap keeps for each project."""


@project.command("ls")
@json_flag
def list_projects(as_json: bool) -> None:
    """List the projects, and the space that each takes."""
    rows = [(state.root, *state.sizes()) for state in _projects()]
    if as_json:
        return print_json(
            [
                {"path": str(root), "exists": root.is_dir(), "bytes": size, "cache_bytes": caches}
                for root, size, caches in rows
            ]
        )
    cells = [
        (root if root.is_dir() else f"{root} (gone)", format_size(size), format_size(caches))
        for root, size, caches in rows
    ]
    print_table(("project", "kept", "of which caches"), cells)


@project.command()
def prune() -> None:
    """Remove the projects' package caches.

    A project in which a wrap is running keeps its caches.
    """
    for state in _projects():
        try:
            state.remove_caches()
        except BlockingIOError:
            tell(f"kept the caches of {state.root}, where a wrap is running")


@project.command("rm")
@click.argument("folder", metavar="DIR")
def remove(folder: str) -> None:
    """Remove all that wrap keeps for a project.

    DIR is the project's folder, which is left as it is. Its caches, its agents' settings and
    history, and its undo history are removed.
    """
    root = Path(folder).resolve()
    for state in (state for state in _projects() if state.root == root):
        with suppress(BlockingIOError):
            return state.remove()
        raise ConflictError(f"A wrap is running in {root}.", "End it first.")
    raise NotFoundError(f"Nothing is kept for {root}.", "`sandroom project ls` lists the projects.")
