"""The `undo` command, which takes a project back to before its last wrap."""

import os
from pathlib import Path

import click


@click.command()
@click.option("--project", metavar="DIR", help="The project, if not the one that you are in.")
@click.option("--dry-run", is_flag=True, help="List what would change, and change nothing.")
@click.option("--exclude", metavar="PATH", multiple=True, help="Leave a path as it is.")
@click.option("--force", is_flag=True, help="Overwrite later edits too. --redo brings them back.")
@click.option("--redo", is_flag=True, help="Take back the last undo.")
def undo(project: str | None, exclude: tuple[str, ...], **flags: bool) -> None:
    """Take this project back to before the last wrap, apart from ignored files."""
    from sandroom.cli.undo.undoing import find_project, reverse_last_step

    folder = Path(project or ".").resolve()
    root = find_project(folder, above=not project)
    paths = [Path(os.path.abspath(folder / path)) for path in exclude]
    if lines := reverse_last_step(root, exclude=paths, **flags):
        click.echo(lines)
