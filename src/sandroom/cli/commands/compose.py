"""The `compose` commands, which follow Docker's, on this machine or on SANDROOM_URL's server."""

import asyncio
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import click
from msgspec.structs import replace

from sandroom.api.compose import Project
from sandroom.api.errors import InvalidRequestError, NotFoundError, SandroomError
from sandroom.api.operations.stacks import RemoveVolumes
from sandroom.api.settings import need_linux
from sandroom.api.stacks import ServiceInfo, StackInfo
from sandroom.api.units import format_size
from sandroom.api.volumes import find_outer, outermost
from sandroom.cli.compose.logs import print_denials, print_logs
from sandroom.cli.compose.project import (
    ProjectFlags,
    check_services,
    running_stack,
    stacks_named,
)
from sandroom.cli.compose.up import Up, close_stack
from sandroom.cli.console import tell
from sandroom.cli.flags import F, limit_flags, name_and_value, with_flags
from sandroom.cli.running.attach import attach
from sandroom.cli.running.options import PASS_THROUGH, policy_from, room_flags
from sandroom.cli.tables import json_flag, print_json, print_table
from sandroom.integrations.common import stack_options
from sandroom.sdk.handles.async_compose import AsyncCompose, ComposeOptions, volume_options
from sandroom.sdk.handles.compose import Compose
from sandroom.sdk.policy import Policy
from sandroom.sdk.transport.embedded import embedded
from sandroom.sdk.transport.routing import call_now, default_client
from sandroom.storage import disk_folders

_ROOM_FLAGS = room_flags(click.Command("")).params
# Those of them that `up` takes, for every service.
_FOR_SERVICES = {"policy", "wall", "sudo", "storage", "allow", "registries", "secret"}
_LIMITS = {
    "memory": ("SIZE", "Limit each service's memory. The default is 4GiB."),
    "cpus": ("N", "Limit each service to the CPU time of N cores. The default is 4."),
    "processes": ("N", "Limit each service's processes and threads. The default is 4096."),
    "disk": ("SIZE", "Limit what each service writes. The default is 10GiB."),
    "output": ("SIZE", "Limit the output that is kept of each service. The default is 10MiB."),
    "lifetime": ("TIME", "Close the stack after this time. By default there is no limit."),
}
_services = click.argument("services", metavar="[SERVICE]...", nargs=-1)
# A stack is replaced or closed whole, so it never has orphans.
_remove_orphans = click.option("--remove-orphans", is_flag=True, hidden=True, expose_value=False)


@click.group()
@click.option(
    "-f",
    "--file",
    "files",
    type=click.Path(),
    multiple=True,
    envvar="COMPOSE_FILE",
    help="Read this compose file. Later files are merged over earlier ones.",
)
@click.option(
    "-p",
    "--project-name",
    "name",
    metavar="NAME",
    envvar="COMPOSE_PROJECT_NAME",
    help="Name the project. The default is the file's `name`, or its folder's name.",
)
@click.option(
    "--project-directory",
    "folder",
    metavar="DIR",
    help="Resolve relative paths from this folder. The default is the first file's.",
)
@click.option(
    "--env-file",
    "env_files",
    metavar="PATH",
    multiple=True,
    help="Read variables from this file, in place of .env.",
)
@click.option(
    "--profile",
    "profiles",
    metavar="NAME",
    multiple=True,
    help="Also start the services of this profile.",
)
@click.pass_context
def compose(context: click.Context, /, **flags: Any) -> None:
    """Run a compose file, with a room for each service.

    The commands follow those of `docker compose`, and these options go before the command. With no
    -f, the file is the compose.yaml of this folder or the nearest one above it, merged with its
    override file.
    """
    if flags["name"] is not None and not re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,127}", flags["name"]):
        raise InvalidRequestError(
            f"{flags['name']!r:.80} is no project name.", "Use lower-case letters, digits, - and _."
        )
    context.obj = ProjectFlags(**flags)


def _service_policy(flags: dict[str, Any]) -> Policy:
    unset = {str(flag.name): () if flag.multiple else None for flag in _ROOM_FLAGS}
    policy = policy_from(unset | flags, timeout="unlimited", lifetime="unlimited")
    mounts = policy.options.get("mounts") or ()
    if policy.expose or policy.protect or policy.hide or any(mount.writable for mount in mounts):
        raise InvalidRequestError(
            "A stack's policy cannot expose a port, mount for writing, or protect or hide paths.",
            "Use `ports` and `volumes` in the compose file.",
        )
    if flags["detach"] and policy.options.get("functions"):
        raise InvalidRequestError("Host functions run in this command.", "Leave -d out.")
    return policy


def _with_own_files(project: Project, policy: Policy, options: ComposeOptions) -> Project:
    """Keeps what this command reads and runs from the services, as `wrap` does."""
    for path in policy.secret_files:
        if source := find_outer(os.path.realpath(path), (bind.source for bind in project.binds)):
            raise InvalidRequestError(
                f"A service binds {source}, and so could read the secret's file {path}.",
                "Keep that file outside it.",
            )
    live = volume_options(project, options).live_paths
    for source in outermost(bind.source for bind in project.binds if not bind.read_only):
        if find_outer(source, live):
            need_linux("A live bind", is_local_only=True)
            from sandroom.cli.guards.mounts import remove_from_search_paths

            remove_from_search_paths(Path(source))
    own = map(os.path.abspath, [*filter(None, [policy.file]), *policy.function_files])
    return replace(project, files=(*project.files, *own))


def _limit_flags(command: F) -> F:
    return with_flags(command, *limit_flags(_LIMITS))


@compose.command(params=[flag for flag in reversed(_ROOM_FLAGS) if flag.name in _FOR_SERVICES])
@_limit_flags
@click.option(
    "-d",
    "--detach",
    "--wait",
    is_flag=True,
    help="Return once the services are ready, and leave them running.",
)
@click.option(
    "--wait-timeout", metavar="TIME", help="Fail if the services take longer than this to be ready."
)
@click.option(
    "--build",
    "--force-recreate",
    "recreate",
    is_flag=True,
    help="Replace a running stack, with images built from the files as they are now.",
)
@click.option(
    "--rebuild", is_flag=True, help="Like --build, but pull and build again with no cache."
)
@click.option(
    "--allow-path",
    "allow_paths",
    metavar="PATH",
    multiple=True,
    help="Let the compose file read this path, though it is outside the file's folder.",
)
@click.option(
    "--write",
    "write_paths",
    metavar="PATH",
    multiple=True,
    help="Let bind mounts write to this path, though it is outside the file's folder.",
)
@click.option(
    "--unprotect",
    metavar="PATH",
    multiple=True,
    help="Let a bind mount change a path that is protected by default.",
)
@click.option(
    "--copy-binds",
    is_flag=True,
    help="Mount copies of the bound paths, so that the services' changes are discarded.",
)
@click.option(
    "--pass-env",
    metavar="NAME",
    multiple=True,
    help="Let the compose file read this variable of your environment.",
)
@click.option(
    "--ignore",
    metavar="KEY",
    multiple=True,
    help="Leave out a key that would be refused, such as privileged.",
)
@_remove_orphans
@_services
@click.pass_obj
def up(project_flags: ProjectFlags, /, services: Sequence[str], **flags: Any) -> int:
    """Start the services, and show their logs.

    With no SERVICE, all of them start. They run until they end or you press Ctrl-C. A stack that is
    already running is reused, unless its file or options have changed.

    The options apply to every service.
    """
    policy = _service_policy(flags)
    options = stack_options(policy.options)
    options["copy_binds"] = flags["copy_binds"]
    options["unprotect"] = flags["unprotect"]
    options["keep_volumes"] = True
    options["write_paths"] = flags["write_paths"]
    options["timeout"] = flags["wait_timeout"]
    options["rebuild"] = flags["rebuild"]
    project = project_flags.read(
        allow_paths=[*flags["allow_paths"], *flags["write_paths"]],
        pass_env=flags["pass_env"],
        ignore=flags["ignore"],
    )
    project = _with_own_files(project, policy, options)
    command = Up(project, services, options, detach=flags["detach"])
    return asyncio.run(command.run(recreate=flags["recreate"] or flags["rebuild"]))


def _names(stack: StackInfo) -> list[str]:
    return [service.name for service in stack.services]


@compose.command("exec", context_settings=PASS_THROUGH)
@click.option(
    "-T", "--no-tty", "--no-TTY", is_flag=True, help="Do not give the command a terminal."
)
@click.option("-i", "--interactive", is_flag=True, hidden=True, expose_value=False)
@click.option(
    "-t", "--tty", is_flag=True, help="Give the command a terminal, even if you have none."
)
@click.option("-d", "--detach", is_flag=True, help="Return at once, and leave the command running.")
@click.option(
    "-u", "--user", metavar="NAME[:GROUP]", help="Run as this user, in place of the service's."
)
@click.option(
    "-w", "--workdir", metavar="DIR", help="Run in this folder, in place of the service's."
)
@click.option(
    "-e",
    "--env",
    metavar="NAME[=VALUE]",
    multiple=True,
    help="Set an environment variable. With no VALUE, pass on the host's.",
)
@click.argument("service")
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
@click.pass_obj
def execute(
    project_flags: ProjectFlags, /, service: str, command: Sequence[str], **flags: Any
) -> int:
    """Run a command in a running service.

    The command gets a terminal if you have one, and its exit code is passed on.
    """
    stack = running_stack(project_flags.project_name())
    check_services([service], _names(stack))
    room = Compose.connect(stack.id)[service]
    argv = list(command[1:] if command[0] == "--" else command)
    env = dict(map(name_and_value, flags["env"]))
    how = {"cwd": flags["workdir"], "user": flags["user"], "env": env}
    if flags["detach"]:
        room.spawn(argv, **how).close_stdin()
        return 0
    pty = not flags["no_tty"] and (flags["tty"] or (os.isatty(0) and os.isatty(1)))
    return attach(room, argv, pty=pty, cuts_output=False, **how)


def _line_count(_context: click.Context, _flag: click.Parameter, text: str) -> int | None:
    if text == "all":
        return None
    if not re.fullmatch(r"[0-9]{1,15}", text):
        raise click.BadParameter('Give a number of lines, or "all".')
    return int(text)


@compose.command()
@click.option(
    "-f", "--follow", is_flag=True, help="Keep showing new output until the services end."
)
@click.option(
    "-n",
    "--tail",
    metavar="N",
    default="all",
    callback=_line_count,
    help="Show only the last N lines of each service.",
)
@click.option(
    "--no-log-prefix", is_flag=True, help="Do not start each line with the service's name."
)
@_services
@click.pass_obj
def logs(project_flags: ProjectFlags, /, services: Sequence[str], **flags: Any) -> None:
    """Show what the services have printed.

    With no SERVICE, it shows all of them. Connections that the network refused are listed last.
    """
    info = running_stack(project_flags.project_name())
    check_services(services, _names(info))
    wanted = list(dict.fromkeys(services)) or _names(info)

    async def show() -> None:
        stack = await AsyncCompose.connect(info.id)
        with_prefix = not flags["no_log_prefix"]
        await print_logs(
            stack, wanted, follow=flags["follow"], tail=flags["tail"], with_prefix=with_prefix
        )
        await print_denials(stack, wanted)

    asyncio.run(show())


def _status(service: ServiceInfo) -> str:
    detail = service.exit_code if service.state == "exited" else service.health
    return service.state if detail is None else f"{service.state} ({detail})"


def _report_not_up(name: str) -> None:
    """Says so, and clears away what a killed process has left in SANDROOM_HOME."""
    tell(f"{name} is not up")
    if not default_client():
        with suppress(SandroomError):
            wiring = embedded().wiring
            wiring.store.read(lambda _: None)
            disk_folders.sweep(wiring.settings)


@compose.command()
@click.option("-a", "--all", is_flag=True, hidden=True, expose_value=False)
@json_flag
@_services
@click.pass_obj
def ps(project_flags: ProjectFlags, /, services: Sequence[str], as_json: bool) -> None:
    """List the services and their states.

    Services that have exited are listed too.
    """
    project, listed = project_flags.project_name(), []
    try:
        stack = running_stack(project)
    except NotFoundError:
        _report_not_up(project.name)
    else:
        check_services(services, _names(stack))
        listed = [each for each in stack.services if each.name in (services or _names(stack))]
    if as_json:
        return print_json(listed)
    rows = [
        (
            each.name,
            _status(each),
            each.room.id,
            ", ".join(f"{u}->{p}" for p, u in each.ports.items()),
        )
        for each in listed
    ]
    print_table(("service", "status", "room", "ports"), rows)


@compose.command()
@click.option("-v", "--volumes", is_flag=True, help="Remove the named volumes too.")
@click.option(
    "-t",
    "--timeout",
    type=click.FloatRange(min=0),
    metavar="SECONDS",
    help="Give each service this long to stop, in place of its stop_grace_period.",
)
@_remove_orphans
@click.pass_obj
def down(project_flags: ProjectFlags, /, volumes: bool, timeout: float | None) -> None:
    """Stop the services, and destroy their rooms.

    Named volumes are kept, unless you pass --volumes.
    """
    project = project_flags.project_name()
    if not (stacks := stacks_named(project, Compose.stacks())):
        _report_not_up(project.name)
    for stack in stacks:
        asyncio.run(close_stack(stack, timeout))
    if volumes:
        call_now(None, RemoveVolumes(project=project.name, folder=project.named_by))


@compose.command("volumes")
@json_flag
def list_volumes(as_json: bool) -> None:
    """List the projects that have kept volumes.

    To remove a project's volumes, run `sandroom compose -p NAME down --volumes`.
    """
    found = Compose.kept_volumes()
    if as_json:
        return print_json(found)
    rows = [(each.project, format_size(each.bytes), each.folder) for each in found]
    print_table(("project", "size", "folder"), rows)
