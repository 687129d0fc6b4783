"""The `wrap` command, which runs a command that can write only to the current project."""

import os
import shlex
import shutil
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from sandroom.api.errors import InvalidRequestError
from sandroom.api.settings import Settings
from sandroom.api.specs import Network
from sandroom.cli.console import tell
from sandroom.cli.guards.path_rules import rules_for
from sandroom.cli.running.attach import attach, on_a_terminal
from sandroom.cli.running.options import PASS_THROUGH, add_flags, open_room, room_flags
from sandroom.cli.wrap import COMMAND_LABEL, PROJECT_LABEL, REVIEW_LABEL
from sandroom.images.bare_root import GIT_SSH
from sandroom.sdk.handles.room import Room
from sandroom.sdk.host_paths import host_errors
from sandroom.sdk.policy import Policy
from sandroom.sdk.transport.embedded import embedded
from sandroom.sharing.control_socket import share_rooms

# A developer's build or agent may take the machine's memory and hours.
_LIMITS = dict.fromkeys(("memory", "cpus", "output", "timeout", "lifetime"), "unlimited")
_MAX_DENIALS_SHOWN = 20


def _check_project(project: Path, policy: Policy) -> None:
    """Refuses a project that holds something which the command must not read or change."""
    from sandroom.cli.wrap.toolchain import leads_through

    outsiders = {
        Path.home(): "your home folder",
        Path(Settings.from_environment().home): "SANDROOM_HOME",
        **dict.fromkeys(policy.secret_files, "a secret's file"),
        **dict.fromkeys(policy.function_files, "a host function's code"),
    }
    for path, what in outsiders.items():
        if leads_through(path, project):
            raise InvalidRequestError(
                f"The project {project} holds {what} ({path}), which the command could change.",
                "Run wrap in a project's own folder, and keep that outside it.",
            )


def _prepare_for_new_rules(policy: Policy, project: Path, program: str) -> None:
    """Lets `sandroom allow` find the room, and makes its rules reach programs that are running."""
    options = policy.options
    options["labels"] = {PROJECT_LABEL: str(project), COMMAND_LABEL: program}
    options["env"] = {"GIT_SSH": GIT_SSH, **(options.get("env") or {})}


def _report_denials(room: Room) -> None:
    denials = Counter(
        f"denied {event.detail['target']}; to allow it: --allow {shlex.quote(event.detail['rule'])}"
        if "rule" in event.detail
        else f"denied {event.detail['target']}: {event.detail['reason']}"
        for kind in ("network.denied", "function.denied")
        for event in room.events(type=kind)
    )
    for text, count in denials.most_common(_MAX_DENIALS_SHOWN):
        tell(text + (f" ({count} times)" if count > 1 else ""))
    if len(denials) > _MAX_DENIALS_SHOWN:
        tell(f"more denials: sandroom logs {room.id}")


def _explain_failure(room: Room, program: str, exit_code: int) -> None:
    """Names the `--mount` for a program that the host has and the room lacks."""
    found = shutil.which(program)
    if exit_code == 127 and found and not room.exec(["test", "-e", found]).ok:
        folder = os.path.dirname(os.path.realpath(found))
        tell(f"{found} is outside the room; try --mount {shlex.quote(folder)}")


def _copy_git_identity(room: Room, project: Path) -> None:
    from sandroom.guards.git_folders import enclosing_repository, user_settings

    for key, value in dict(user_settings(enclosing_repository(project))).items():
        if key in ("user.name", "user.email"):  # git refuses to commit without them
            room.exec(["git", "config", "--global", key, value])


@click.command(context_settings=PASS_THROUGH)
@click.option(
    "--review",
    "reviewed",
    is_flag=True,
    help="Hold the command's changes back, show their diff, and ask before applying them.",
)
@click.option(
    "--project",
    metavar="DIR",
    default=".",
    help="Use this folder as the project. The default is the current one.",
)
@click.option(
    "--profile",
    metavar="NAME",
    help="Use this profile. The default is the one that is named after the command.",
)
@click.option("--no-profile", is_flag=True, help="Use no profile, even if the command has one.")
@room_flags
@click.argument("command", nargs=-1, type=click.UNPROCESSED)
def wrap(command: Sequence[str], reviewed: bool, project: str, **flags: Any) -> int:
    """Run a command that can change only this project.

    The command has no network unless you allow it. claude, codex and opencode have built-in
    profiles, which let them reach their APIs. Options go before COMMAND, and all that follows it is
    the command's.

    By default there is no limit on memory, CPU, output or time, and the room may have 4096
    processes and 64GiB of disk.
    """
    if os.environ.get("SANDROOM_URL"):
        raise InvalidRequestError("wrap works on this machine's files.", "Unset SANDROOM_URL.")
    from sandroom.cli.guards.mounts import GuardedMounts, remove_from_search_paths
    from sandroom.cli.reviews.prompt import run_reviewed
    from sandroom.cli.undo.recording import Recording
    from sandroom.cli.wrap.profiles import load_with_profile, tell_missing_login, tell_refused_login
    from sandroom.cli.wrap.project_view import ProjectView

    with host_errors():
        root, environ = Path(project).resolve(strict=True), dict(os.environ)
        cwd = Path.cwd() if Path.cwd().is_relative_to(root) else root
    _check_project(root, Policy())
    installation = remove_from_search_paths(root)
    policy, command = load_with_profile(
        root, command, flags["policy"], flags["profile"], none=flags["no_profile"]
    )
    add_flags(policy, flags, root, **_LIMITS, processes=4096, disk="64GiB")
    _check_project(root, policy)
    embedded()  # so that bad settings show before anything is touched
    options = policy.options
    options["network"] = options.get("network") or Network()  # so that denials are seen
    _prepare_for_new_rules(policy, root, command[0])
    with Recording() as recording, GuardedMounts(policy) as guarded:
        with host_errors():
            view = ProjectView(root, policy, guarded, environ)
            view.mount(installation, command[0], reviewed=reviewed)

        def run(room: Room) -> int:
            share_rooms()  # here, since with --review another process holds the room
            view.prepare_home(room)
            _copy_git_identity(room, root)
            view.lock_parent_folders(room)
            tell_missing_login(policy)
            exit_code = attach(
                room, view.argv(command), pty=on_a_terminal(), cwd=str(cwd), with_denials=False
            )
            _explain_failure(room, command[0], exit_code)
            view.tell_lost_installs(room)
            _report_denials(room)
            tell_refused_login(room, policy)
            view.report(failed=exit_code != 0, is_git=os.path.basename(command[0]) == "git")
            return exit_code

        if reviewed:
            options["labels"] = {**(options.get("labels") or {}), REVIEW_LABEL: "yes"}
            rules = rules_for(policy, root)
            return run_reviewed(
                run, policy, command, folders=view.folders, protected=policy.files, rules=rules
            )
        with host_errors():
            recording.start(view.folders, command, options.get("mounts") or ())
        with open_room(policy) as room:
            return run(room)
