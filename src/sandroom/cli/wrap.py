"""wrap: a command on the current project, and on nothing else."""

import os
import shlex
import shutil
import signal
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import click

import sandroom
from sandroom.cli import tell
from sandroom.cli.attach import attach, on_a_terminal
from sandroom.cli.options import PASS_THROUGH, open_room, policy_from, room_flags
from sandroom.model.errors import InvalidRequestError
from sandroom.model.settings import Settings, need_linux
from sandroom.model.specs import Mount, Network
from sandroom.sdk.embedded import embedded
from sandroom.sdk.policy import Policy
from sandroom.sdk.room import Room
from sandroom.sdk.transfer import host_errors

# A developer's build or agent may take the machine's memory and hours.
_LIMITS = dict.fromkeys(("memory", "cpus", "output", "timeout", "lifetime"), "unlimited")
_MAX_DENIALS_SHOWN = 20


def _check_project(project: Path, policy: Policy) -> None:
    outsiders = {
        Path.home(): "your home folder",
        Path(Settings.from_environment().home): "SANDROOM_HOME",
        **dict.fromkeys(policy.secret_files, "a secret's file"),
        **dict.fromkeys(policy.function_files, "a host function's code"),
    }
    for path, what in outsiders.items():
        if path.resolve().is_relative_to(project):
            raise InvalidRequestError(
                f"The project {project} holds {what} ({path}), which the command could change.",
                "Run wrap in a project's own folder, and keep that outside it.",
            )


def _stop_trusting(project: Path) -> list[Path]:
    """From here on we run and import nothing that the command can write.

    Gives the parts of our own installation that lie in the project, to be kept read-only.
    """
    installation = {sys.prefix, sys.base_prefix, os.path.dirname(sandroom.__file__)}
    ours = [path for path in map(Path, installation) if path.resolve().is_relative_to(project)]

    def is_trusted(entry: str) -> bool:
        path = Path(entry).resolve()
        inside = path.is_relative_to(project) or Path(entry).is_relative_to(project)
        return os.path.isabs(entry) and (
            not inside or any(path.is_relative_to(p.resolve()) for p in ours)
        )

    sys.path[:] = filter(is_trusted, sys.path)
    for name in {"PATH", "PYTHONPATH", "LD_LIBRARY_PATH"} & os.environ.keys():
        if kept := ":".join(filter(is_trusted, os.environ.pop(name).split(":"))):
            os.environ[name] = kept
    for path in ours:
        tell(f"{path} is read-only, because Sandroom itself runs from there")
    return ours


def _room_path(host_path: list[str], mounts: list[Mount]) -> str:
    """The host's PATH entries that the room can see too, such as the project's .venv/bin."""
    from sandroom.images.host_root import PATH

    shown = [mount.target for mount in mounts if mount.source == mount.target]
    kept = [entry for entry in host_path if any(map(Path(entry).is_relative_to, shown))]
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


def _explain_failure(room: Room, project: Path, program: str, exit_code: int) -> None:
    """The kernel refuses files without telling us, so these are the likely causes."""
    if (
        exit_code == 127
        and (found := shutil.which(program))
        and not room.exec(["test", "-e", found]).ok
    ):
        tell(f"{found} is outside the room; try --mount {shlex.quote(os.path.dirname(found))}")
    elif os.path.basename(program) != "git":
        return
    elif (project / ".git").is_dir():
        tell("git's hooks and config are read-only under wrap")
    elif top := next((folder for folder in project.parents if (folder / ".git").exists()), None):
        tell(f"the repository is outside the room; to show it: --project {shlex.quote(str(top))}")


@click.command(context_settings=PASS_THROUGH)
@click.option("--review", "reviewed", is_flag=True, help="Show the diff, and ask before applying.")
@click.option("--project", metavar="DIR", default=".", help="The writable folder, if not this one.")
@click.option("--protect", metavar="PATH", multiple=True, help="Keep a path in it read-only.")
@room_flags
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def wrap(
    command: tuple[str, ...], reviewed: bool, project: str, protect: tuple[str, ...], **flags: Any
) -> int:
    """Run a command on this project: it writes only here, and has no network unless allowed."""
    with host_errors():
        root, host_path = Path(project).resolve(strict=True), os.get_exec_path()
    _check_project(root, Policy())
    installation = _stop_trusting(root)
    policy = policy_from(flags, **_LIMITS, processes=4096, disk="8GiB")
    _check_project(root, policy)
    need_linux("wrap")
    if os.environ.get("SANDROOM_URL"):
        raise InvalidRequestError("wrap works on this machine's files.", "Unset SANDROOM_URL.")
    embedded()  # so that bad settings show before anything is touched
    from sandroom.cli.git_guard import GitGuard
    from sandroom.cli.git_sweep import git_settings
    from sandroom.cli.review import run_reviewed

    for number in (signal.SIGTERM, signal.SIGHUP):  # so that the guard gets to finish
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    with GitGuard(root) as guard:
        named = [Path(os.path.abspath(path)) for path in (*protect, flags["policy"]) if path]
        with host_errors():
            guard.arm([*installation, *named])
        options = policy.options
        options["mounts"] = mounts = [
            Mount(root, str(root), writable=not reviewed, copy_on_write=reviewed),
            *guard.mounts(pin_folders=not reviewed),
            *(options["mounts"] or ()),
        ]
        options["network"] = options.get("network") or Network()  # so that denials are seen
        options["env"] = {"PATH": _room_path(host_path, mounts), **(options["env"] or {})}

        def run(room: Room) -> int:
            for key, value in git_settings("--global") or []:
                if key in ("user.name", "user.email"):  # or no commit could be made
                    room.exec(["git", "config", "--global", key, value])
            cwd = Path.cwd() if Path.cwd().is_relative_to(root) else root
            exit_code = attach(room, command, pty=on_a_terminal(), cwd=str(cwd))
            if exit_code:
                _explain_failure(room, root, command[0], exit_code)
            _report_denials(room)
            return exit_code

        if reviewed:
            return run_reviewed(run, policy, command, folders=[root], protected=named)
        with open_room(policy) as room:
            return run(room)
