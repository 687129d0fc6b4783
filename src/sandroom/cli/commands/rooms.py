"""The `run`, `exec` and `shell` commands, which use a new room, or one that is open."""

import os
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

import click

from sandroom.api.errors import InvalidRequestError, SandroomError
from sandroom.api.results import FileInfo
from sandroom.api.specs import WORKSPACE
from sandroom.cli.console import some_of, tell
from sandroom.cli.flags import F, with_flags
from sandroom.cli.running.attach import attach, follow, on_a_terminal
from sandroom.cli.running.options import (
    PASS_THROUGH,
    existing_room_flag,
    isolate_flags,
    policy_from,
    room_flags,
    room_for,
)
from sandroom.sdk.handles.room import Room
from sandroom.sdk.host_paths import host_errors
from sandroom.sdk.policy import Policy
from sandroom.walls.catalog import capabilities


def _one_shot_flags(command: F) -> F:
    return with_flags(
        command,
        click.option(
            "-f",
            "--file",
            metavar="PATH",
            multiple=True,
            help="Copy this file or folder into the room's /workspace first.",
        ),
        click.option(
            "--out",
            metavar="DIR",
            help="Save the new and changed files of /workspace in this folder afterwards.",
        ),
        click.option(
            "--overwrite",
            is_flag=True,
            help="Let --out replace files that it would otherwise save under another name.",
        ),
        click.option("--user", metavar="NAME", help="Run as this user of the room, such as root."),
        existing_room_flag,
        room_flags,
    )


def _check_inputs(paths: Sequence[str]) -> None:
    names = [os.path.basename(os.path.abspath(path)) for path in paths]
    for path, name in zip(paths, names, strict=True):
        with host_errors():
            os.stat(path)
        if names.count(name) > 1:
            raise InvalidRequestError(
                f"Two inputs are named {name}.", "Pass their folders instead."
            )


def _mount_points(policy: Policy) -> list[str]:
    """The targets of the mounts that are the host's own folders, where no write is lost."""
    mounts = policy.options.get("mounts") or ()
    return [f"{mount.target}/" for mount in mounts if not mount.copy_on_write]


def _with_files(room: Room, policy: Policy, flags: dict[str, Any], work: Callable[[], int]) -> int:
    """Uploads `--file`, calls `work`, and saves or names what it wrote. Gives its exit code."""
    out = None
    if flags["out"]:
        from sandroom.cli.running.outputs import OutputFolder

        passed_in = [*flags["file"], *filter(None, [flags.get("script")])]
        out = OutputFolder(flags["out"], passed_in, policy, flags["overwrite"])
    for path in flags["file"]:
        room.upload(path)
    mounted = () if out else tuple(_mount_points(policy))

    def files() -> list[FileInfo]:
        if f"{WORKSPACE}/".startswith(mounted):
            return []
        return [
            info
            for info in room.list_files(recursive=True, user=flags["user"])
            if not (info.type == "directory" or "__pycache__/" in info.name)
            and not f"{WORKSPACE}/{info.name}/".startswith(mounted)
        ]

    inputs: set[FileInfo] | None = None
    with nullcontext() if out else suppress(SandroomError):  # a mere notice must not fail the run
        inputs = set(files())

    def save_or_name_outputs() -> None:
        if out:
            out.save(room, [info for info in files() if info not in (inputs or ())], flags["user"])
        elif inputs is not None and not flags["room"]:
            with suppress(SandroomError):
                if names := sorted(info.name for info in files() if info not in inputs):
                    tell(f"not saved: {some_of(names)}; to keep what a command writes: --out DIR")

    try:
        exit_code = work()
    except BrokenPipeError:  # as after `| head`, which is no reason to lose the files
        save_or_name_outputs()
        raise
    save_or_name_outputs()
    return exit_code


def _how(flags: dict[str, Any]) -> dict[str, Any]:
    """Gives the options of `attach`. A new room has the timeout as its limit already."""
    return {"user": flags["user"], "timeout": flags["timeout"] if flags["room"] else None}


def _run_attached(policy: Policy, flags: dict[str, Any], argv: list[str], pty: bool) -> int:
    _check_inputs(flags["file"])
    with room_for(policy, flags) as room:
        work = partial(attach, room, argv, pty=pty, **_how(flags))
        return _with_files(room, policy, flags, work)


def _follow_entrypoint(flags: dict[str, Any]) -> int:
    policy = policy_from(flags)
    if not policy.options.get("entrypoint"):
        raise click.UsageError("Missing argument 'COMMAND...'.")
    if flags["file"] or flags["user"]:
        raise InvalidRequestError(
            "--file and --user are for a command, and the entrypoint starts before them.",
            "Use --mount, or USER in the image.",
        )
    with room_for(policy, flags | {"entrypoint": False}) as room:
        return _with_files(room, policy, flags, partial(follow, room, room.attach("entrypoint")))


@click.command(context_settings=PASS_THROUGH)
@_one_shot_flags
@click.option(
    "-r",
    "--requirements",
    "--with-requirements",
    "requirements",
    metavar="FILE",
    multiple=True,
    help="Install the Python packages that this requirements file lists.",
)
@isolate_flags
@click.argument("script", metavar="FILE")
@click.argument("arguments", metavar="[ARG]...", nargs=-1, type=click.UNPROCESSED)
def run(script: str, arguments: tuple[str, ...], **flags: Any) -> int:
    """Run a script in a new room.

    FILE is Python, shell, JavaScript or TypeScript, or starts with #!. Options go before FILE, and
    each ARG after it goes to the script.

    The room also gets the source files beside the script that it imports, and the packages of its
    PEP 723 block. JavaScript and TypeScript run in an isolate, or on Node with --wall container.
    """
    from sandroom.cli.running import javascript
    from sandroom.cli.running.script import Script

    path, policy = Path(script), policy_from(flags)
    _check_inputs([script, *flags["file"]])
    if flags["room"] and flags["requirements"]:
        raise InvalidRequestError("--requirements is for a new room.", "Leave --room out.")
    source = Script(path, policy, flags)
    ours = {name for option in run.params for name in option.opts if name.startswith("--")}
    if arguments[:1] == ("--",):
        arguments = arguments[1:]
    elif misplaced := sorted(ours.intersection(arguments)):
        tell(f"{misplaced[0]} comes after FILE, so it goes to the script")
    javascript.apply_flags(policy, path, source.modules, flags)
    source.add_packages()
    with room_for(policy, flags) as room:
        if not capabilities(room.enforced.wall).runs_programs:
            work = partial(javascript.run_script, room, path, source.content, arguments)
        else:
            work = partial(attach, room, source.install(room, arguments), **_how(flags))
        return _with_files(room, policy, flags | {"script": script}, work)


@click.command("exec", context_settings=PASS_THROUGH)
@_one_shot_flags
@click.option("-t", "--tty", is_flag=True, help="Give the command a terminal.")
@click.argument("command", nargs=-1, type=click.UNPROCESSED)
def execute(command: tuple[str, ...], tty: bool, **flags: Any) -> int:
    """Run a command in a new room.

    Put -- before COMMAND. Its input, output, signals and exit code pass through, and the room is
    destroyed when it ends. With --entrypoint and no COMMAND, this shows the output of the image's
    entrypoint until that ends.
    """
    if not command:
        return _follow_entrypoint(flags)
    return _run_attached(policy_from(flags), flags, list(command), tty)


@click.command()
@_one_shot_flags
def shell(**flags: Any) -> int:
    """Open an interactive bash in a new room.

    By default it has no limit on time or output. The room is destroyed when the shell exits.
    """
    policy = policy_from(flags, timeout="unlimited", output="unlimited", lifetime="unlimited")
    flags["timeout"] = flags["timeout"] or "unlimited"
    return _run_attached(policy, flags, ["bash"], on_a_terminal())
