"""wrap: a command on the current project, and on nothing else."""

import os
import shlex
import shutil
from collections import Counter
from pathlib import Path
from typing import Any

import click

from sandroom.cli import tell
from sandroom.cli.attach import attach, on_a_terminal
from sandroom.cli.options import PASS_THROUGH, open_room, policy_from, room_flags
from sandroom.model.errors import InvalidRequestError
from sandroom.model.settings import Settings
from sandroom.model.specs import Mount, Network
from sandroom.sdk.embedded import embedded
from sandroom.sdk.policy import Policy
from sandroom.sdk.room import Room
from sandroom.sdk.transfer import host_errors

# A developer's build or agent may take the machine's memory and hours.
_LIMITS = dict.fromkeys(("memory", "cpus", "output", "timeout", "lifetime"), "unlimited")
_MAX_DENIALS_SHOWN = 20


def _check_project(project: Path, policy: Policy) -> None:
    private = {
        Path.home(): "your home folder",
        Path(Settings.from_environment().home): "SANDROOM_HOME",
    }
    for path, what in (private | dict.fromkeys(policy.secret_files, "a secret's file")).items():
        if path.resolve().is_relative_to(project):
            raise InvalidRequestError(
                f"The project {project} holds {what} ({path}), which the command would see.",
                "Run wrap in a project's own folder, and keep secrets outside it.",
            )


def _search_path(mounts: list[Mount]) -> str:
    """The host's PATH entries that the room can see too, such as the project's .venv/bin."""
    from sandroom.images.host_root import PATH

    shown = [mount.target for mount in mounts if mount.source == mount.target]
    kept = [entry for entry in os.get_exec_path() if any(map(Path(entry).is_relative_to, shown))]
    return ":".join([*kept, PATH])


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


@click.command(context_settings=PASS_THROUGH)
@click.option(
    "--review", "reviewed", is_flag=True, help="Show the diff, and ask before applying it."
)
@click.option(
    "--project", metavar="DIR", default=".", help="The writable folder; by default this one."
)
@click.option(
    "--protect", metavar="PATH", multiple=True, help="Keep a path of the project read-only."
)
@room_flags
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def wrap(
    command: tuple[str, ...], reviewed: bool, project: str, protect: tuple[str, ...], **flags: Any
) -> int:
    """Run a command on this project: it writes only here, and has no network unless allowed."""
    policy = policy_from(flags, **_LIMITS, processes=4096, disk="8GiB")
    embedded()  # on another system, this gives the error before anything is touched
    from sandroom.cli.git_guard import GitGuard, git_settings
    from sandroom.cli.review import review

    with host_errors():
        root = Path(project).resolve(strict=True)
        _check_project(root, policy)
        protected = [*policy.code_files, *(Path(os.path.abspath(path)) for path in protect)]
        guard = GitGuard(root, protected)
    with guard:
        options = policy.options
        options["mounts"] = mounts = [
            Mount(root, str(root), writable=not reviewed, copy_on_write=reviewed),
            *guard.mounts(pin_folders=not reviewed),
            *(options["mounts"] or ()),
        ]
        options["network"] = options.get("network") or Network()  # so that denials are seen
        options["env"] = {"PATH": _search_path(mounts), **(options["env"] or {})}
        with open_room(policy) as room:
            for key, value in git_settings("--global") or []:
                if key in ("user.name", "user.email"):  # or no commit could be made
                    room.exec(["git", "config", "--global", key, value])
            cwd = Path.cwd() if Path.cwd().is_relative_to(root) else root
            exit_code = attach(room, command, pty=on_a_terminal(), cwd=str(cwd))
            if exit_code == 127 and (found := shutil.which(command[0])):
                folder = os.path.dirname(os.path.abspath(found))
                if not room.exec(["test", "-e", found]).ok:
                    tell(f"{found} is outside the room; to show it: --mount {shlex.quote(folder)}")
            _report_denials(room)
            return review(room, str(root), exit_code) if reviewed else exit_code
