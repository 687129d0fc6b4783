"""The `undo` command, which takes a project back to before its last wrap."""

import os
from pathlib import Path

import click


@click.command()
@click.option(
    "--project", metavar="DIR", help="Undo in this project. The default is the one that you are in."
)
@click.option("--dry-run", is_flag=True, help="List what would change, and change nothing.")
@click.option("--exclude", metavar="PATH", multiple=True, help="Leave this path as it is.")
@click.option(
    "--force",
    is_flag=True,
    help="Also overwrite edits that were made after the wrap. --redo brings them back.",
)
@click.option("--redo", is_flag=True, help="Take back the last undo.")
def undo(project: str | None, exclude: tuple[str, ...], **flags: bool) -> None:
    """Take back what the last wrap changed.

    The project goes back to how it was before the last wrap that changed it, or before the last
    review that you applied. Ignored files are left as they are.
    """
    from sandroom.cli.undo.undoing import find_project, reverse_last_step

    folder = Path(project or ".").resolve()
    root = find_project(folder, above=not project)
    paths = [Path(os.path.abspath(folder / path)) for path in exclude]
    if lines := reverse_last_step(root, exclude=paths, **flags):
        click.echo(lines)
