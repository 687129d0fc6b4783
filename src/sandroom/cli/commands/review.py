"""The `review` command group, for the changes that `wrap --review` has kept."""

import click


def _commands() -> dict[str, click.Command]:
    """They are imported late, so that `sandroom --help` does not pay for them."""
    from sandroom.cli.reviews.commands import commands

    return dict(commands.commands)


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_commands())

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return _commands().get(cmd_name)


@click.group(cls=_LazyGroup, invoke_without_command=True)
@click.pass_context
def review(context: click.Context) -> None:
    """Manage the changes that `wrap --review` kept.

    With no command, this lists the reviews. A review's ID is in that list.
    """
    if not context.invoked_subcommand:
        context.invoke(_commands()["ls"])
