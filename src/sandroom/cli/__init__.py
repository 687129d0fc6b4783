"""The `sandroom` command. Each subcommand's module is imported only when it is needed."""

import os
import sys
import warnings
from importlib import import_module

from sandroom.api.errors import SandroomError
from sandroom.cli import own_process

with own_process.importing():
    import click

# Each subcommand, with its module in `commands` and its function.
_COMMANDS = {
    "run": "rooms:run",
    "exec": "rooms:execute",
    "shell": "rooms:shell",
    "start": "kept:start",
    "restore": "kept:restore",
    "sleep": "kept:sleep",
    "compose": "compose:compose",
    "wrap": "wrap:wrap",
    "allow": "allow:allow",
    "review": "review:review",
    "undo": "undo:undo",
    "project": "projects:project",
    "image": "images:image",
    "snapshot": "snapshots:snapshot",
    "db": "databases:db",
    "agent": "agents:agent",
    "serve": "serve:serve",
    "node": "serve:node",
    "gateway": "serve:gateway",
    "mcp": "mcp:mcp",
    "token": "tenants:token",
    "tenant": "tenants:tenant",
    "ls": "reports:list_rooms",
    "rm": "reports:remove_rooms",
    "usage": "reports:usage",
    "logs": "logs:logs",
    "ledger": "logs:ledger",
    "approvals": "approvals:approvals",
    "doctor": "doctor:doctor",
    "verify": "verify:verify",
    "fit": "fit:fit",
    "bench": "bench:bench",
}
# Other systems never import these, so their modules may use whatever Linux has.
_NEED_LINUX = {
    *("wrap", "review", "undo", "allow", "project"),
    *("serve", "node", "gateway", "doctor", "verify", "bench"),
}


def _stand_in(name: str) -> click.Command:
    """Returns a command that takes any arguments, and says what to do instead."""
    from sandroom.api.settings import need_linux

    return click.Command(
        name,
        {"ignore_unknown_options": True, "allow_extra_args": True},
        lambda: need_linux(f"`sandroom {name}`", is_local_only=True),
        help="Needs Linux. Run it in WSL 2 or a Linux virtual machine.",
    )


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if not (location := _COMMANDS.get(cmd_name)):
            return None
        if sys.platform != "linux" and cmd_name in _NEED_LINUX:
            return _stand_in(cmd_name)
        module, _, function = location.partition(":")
        with own_process.importing():
            command: click.Command = getattr(
                import_module(f"{__name__}.commands.{module}"), function
            )
        return command


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="sandroom")
@click.option("-v", "--verbose", is_flag=True, help="Log each step of a room's life to stderr.")
def sandroom(verbose: bool) -> None:
    """Run code that nobody vouches for in a disposable sandbox, called a room.

    Rooms start on this machine, or on the server that SANDROOM_URL names. A command that runs in a
    room passes its exit code on. Exit code 124 means that it timed out, and 125 that Sandroom
    itself failed.
    """
    from sandroom.cli.console import start_logging

    start_logging(verbose=verbose)


def invoke() -> int:
    """Runs the subcommand that `sys.argv` names, and returns its exit code."""
    with own_process.importing():
        from sandroom.cli.console import FAILED, tell
    warnings.showwarning = lambda message, *_, **__: tell(f"warning: {message}")
    try:
        return sandroom(prog_name="sandroom", standalone_mode=False) or 0
    except click.ClickException as error:
        error.show()
    except SandroomError as error:
        tell(error)
    except click.Abort:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 141
    except OSError as error:
        tell(error)
    return FAILED


def main() -> None:
    # Fill any closed standard stream, or one of our own descriptors would get its number.
    null = os.open(os.devnull, os.O_RDWR)
    while null < 3:
        null = os.open(os.devnull, os.O_RDWR)
    os.close(null)
    own_process.run_and_exit(invoke)
