"""The flags that describe a room. They add to a policy file, and override its limits."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import click
from msgspec.structs import asdict, replace

from sandroom.api.errors import InvalidRequestError
from sandroom.api.limits import Limits
from sandroom.api.specs import Mount, Network, Secret
from sandroom.cli import own_process
from sandroom.cli.console import tell
from sandroom.cli.flags import F, limit_flags, name_and_value, storage_flag, with_flags
from sandroom.cli.guards.path_flags import add_path_flags, path_flags
from sandroom.sdk.handles.room import Room
from sandroom.sdk.policy import Policy
from sandroom.sdk.policy_secrets import secret_from_environment

PASS_THROUGH = {"allow_interspersed_args": False}
_LIMITS = {
    "memory": ("SIZE", "Limit the room's memory. The usual default is 512MiB."),
    "cpus": ("N", "Limit the room to the CPU time of N cores. The usual default is 1."),
    "processes": ("N", "Limit the processes and threads at once. The usual default is 256."),
    "disk": ("SIZE", "Limit what it writes outside writable mounts. The usual default is 1GiB."),
    "output": ("SIZE", "Limit each of stdout and stderr. The usual default is 10MiB."),
    "gas": ("N", "Limit the steps of work that code in an isolate may take."),
    "timeout": ("TIME", "Kill the command after this time. The usual default is 60s."),
    "lifetime": (
        "TIME",
        'Close the room after this time, usually 1h. Any limit can be "unlimited".',
    ),
}
_MODES = {"ro": {}, "rw": {"writable": True}, "cow": {"copy_on_write": True}}


existing_room_flag = click.option(
    "--room",
    metavar="ID",
    help="Use this existing room, and leave it open. It can be a kept room, a shared "
    "one or a server's.",
)


def _many(*names: str, metavar: str, help: str, **more: Any) -> Callable[[F], F]:
    return click.option(*names, metavar=metavar, help=help, multiple=True, **more)


def room_flags(command: F) -> F:
    return with_flags(
        command,
        click.option(
            "--policy",
            metavar="FILE",
            help="Read the room's limits and doors from this TOML file. Other options add to "
            "it, or override it.",
        ),
        click.option(
            "--wall",
            metavar="NAME",
            help="Choose how the room is isolated: container, gvisor, microvm or isolate. The "
            "default is SANDROOM_WALL, or else container.",
        ),
        click.option(
            "--image",
            metavar="NAME",
            help="Start from this stored image. The default is the host's system.",
        ),
        click.option("--snapshot", metavar="ID", help="Start from the snapshot with this id."),
        click.option(
            "--files-only",
            is_flag=True,
            help="Take only the snapshot's files, and not its processes and memory.",
        ),
        click.option(
            "--sudo", is_flag=True, help="Let the room's user become the room's root with sudo."
        ),
        click.option(
            "--entrypoint",
            is_flag=True,
            help="Run the image's ENTRYPOINT and CMD, and wait for its HEALTHCHECK.",
        ),
        *limit_flags(_LIMITS),
        click.option(
            "--lease",
            metavar="TIME",
            help="On a server, close the room this long after this command is killed.",
        ),
        storage_flag,
        _many(
            "-p",
            "--package",
            metavar="NAME",
            help="Install this Python package. Later rooms reuse the installation.",
        ),
        _many(
            "-e",
            "--env",
            metavar="NAME[=VALUE]",
            help="Set an environment variable. With no VALUE, pass on the host's.",
        ),
        _many(
            "--mount",
            metavar="SOURCE[:TARGET][:rw]",
            help="Mount a host path in the room, by default at the same path. It is read-only, "
            "unless it ends in :rw (writable) or :cow (copy-on-write).",
        ),
        path_flags,
        _many(
            "--allow",
            metavar="RULE",
            help="Let the room connect to what this rule names, such as example.com, "
            '*.example.com:8443 or "GET example.com/v1/*".',
        ),
        click.option(
            "--registries",
            is_flag=True,
            help="Let the room download from the package registries that the host uses.",
        ),
        _many(
            "--secret",
            metavar="NAME@HOST[,HOST]",
            help="Give the room a placeholder for the host's $NAME. The real value is put into "
            "request headers for these hosts only, which also need --allow.",
        ),
        _many(
            "--expose",
            metavar="PORT",
            type=int,
            help="Make this port of the room reachable from the host, and print its URL.",
        ),
    )


def isolate_flags(command: F) -> F:
    return with_flags(
        command,
        click.option(
            "--module",
            metavar="[NAME=]PATH",
            multiple=True,
            help="Let code in an isolate import this file, or this package's folder.",
        ),
        click.option(
            "--seed", help="Seed an isolate's random numbers, so that each run gets the same ones."
        ),
        click.option(
            "--clock",
            metavar="TIME",
            help="Start an isolate's clock at this time, such as 2030-01-01T00:00Z. With "
            '"real", it follows the host\'s clock.',
        ),
    )


def _mount(text: str) -> Mount:
    parts = text.split(":")
    mode = parts.pop().lower() if len(parts) > 1 and parts[-1].lower() in _MODES else "ro"
    if len(parts) > 2:
        raise InvalidRequestError(f"Bad --mount {text!r}.", "Use SOURCE[:TARGET][:ro|rw|cow].")
    target = parts[1] if len(parts) == 2 else os.path.abspath(os.path.expanduser(parts[0]))
    return Mount(parts[0], target, **_MODES[mode])


def _secret(text: str) -> tuple[str, Secret]:
    name, at, hosts = text.partition("@")
    if not at or "=" in name:  # the error does not repeat the text, which may hold the value
        raise InvalidRequestError(
            "--secret takes NAME@HOST.",
            "The value comes from the variable NAME, never from a flag.",
        )
    return name, secret_from_environment(name, hosts.split(","))


def policy_from(flags: dict[str, Any], **default_limits: Any) -> Policy:
    """Merges the policy file and the flags. A limit that neither states takes its default here."""
    policy = Policy() if flags["policy"] is None else Policy.load(flags["policy"])
    for key in (key for key in ("command", "setup", "persist", "discard") if getattr(policy, key)):
        raise InvalidRequestError(
            f"The policy has the key {key!r}, which only wrap applies.", "Use `sandroom wrap`."
        )
    return add_flags(policy, flags, **default_limits)


def add_flags(
    policy: Policy, flags: dict[str, Any], project: Path | None = None, **default_limits: Any
) -> Policy:
    """Adds the flags to a policy, and gives it back."""
    options = policy.options
    if flags.get("keep"):
        options["keep"] = True
    elif options.get("keep"):
        raise InvalidRequestError(
            "This command closes its room.", "For keep, use `sandroom start`."
        )
    limits = dict(default_limits)
    from_file = asdict(options.get("limits") or Limits())
    from_flags = {name: flags[name] for name in _LIMITS}
    for stated in (from_file, from_flags):
        limits |= {name: value for name, value in stated.items() if value is not None}
    options["limits"] = Limits(**limits)
    if flags["wall"]:
        options["wall"] = flags["wall"].lower()
    if flags["storage"]:
        options["storage"] = flags["storage"]
    if flags["lease"] is not None:
        options["lease"] = flags["lease"]
    if flags["sudo"]:
        options["sudo"] = True
    if flags["entrypoint"]:
        options["entrypoint"] = True
    if flags["image"] is not None:
        options["image"] = flags["image"]
    if flags["snapshot"] is not None:
        options["snapshot"], options["files_only"] = flags["snapshot"], flags["files_only"]
    options["packages"] = [*(options.get("packages") or ()), *flags["package"]]
    env = dict(map(name_and_value, flags["env"]))
    options["env"] = {**(options.get("env") or {}), **env}
    options["mounts"] = [*(options.get("mounts") or ()), *map(_mount, flags["mount"])]
    secrets = options.get("secrets") or {}
    if policy.login_hint:  # its secrets are whichever logins this host happens to have
        secrets = {name: secret for name, secret in secrets.items() if name not in env}
    options["secrets"] = {**secrets, **dict(map(_secret, flags["secret"]))}
    if flags["allow"] or flags["registries"]:
        network = options.get("network") or Network()
        options["network"] = replace(
            network,
            allow=[*network.allow, *flags["allow"]],
            registries=flags["registries"] or network.registries,
        )
    policy.expose = [*policy.expose, *flags["expose"]]
    add_path_flags(policy, flags, project)
    if any(getattr(each, "approval", False) for each in (options.get("functions") or {}).values()):
        from sandroom.sharing.control_socket import share_rooms

        share_rooms()
        tell("a call that needs approval waits until `sandroom approvals` answers it")
    return policy


def guarding(policy: Policy) -> AbstractContextManager[None]:
    """Guards the policy's writable folders as wrap guards its project. Open the room inside it."""
    mounts = policy.options.get("mounts") or ()
    is_local = sys.platform == "linux" and not os.environ.get("SANDROOM_URL")
    if is_local and any(mount.writable and os.path.isdir(mount.source) for mount in mounts):
        from sandroom.cli.guards.mounts import guard_stated_mounts

        return guard_stated_mounts(policy)
    if mounts and (policy.hide or (policy.protect and not is_local)):
        raise InvalidRequestError(
            "Paths can be hidden and protected only in a writable folder of this machine.",
            "Mount only what the room may have.",
        )
    return nullcontext()


def open_room(policy: Policy) -> Room:
    """Opens the policy's room, and prints the URL of each port that it exposes."""
    with own_process.importing():  # the engine and the wall's driver
        room = Room(**policy.options)
    _expose(room, policy)
    return room


def _expose(room: Room, policy: Policy) -> None:
    for port in policy.expose:
        tell(f"port {port} is at {room.expose(port)}")


@contextmanager
def room_for(policy: Policy, flags: dict[str, Any]) -> Iterator[Room]:
    """Yields the room that --room names, and leaves it open; or else a new one, and closes it."""
    if flags["room"] is None:
        with guarding(policy), open_room(policy) as room:
            yield room
        return
    for option in room_flags(click.Command("")).params:
        if option.name not in ("secret", "expose", "timeout") and flags[str(option.name)]:
            raise InvalidRequestError(
                f"{option.opts[-1]} is for a new room.",
                "With --room, only --secret, --expose and --timeout apply.",
            )
    room = Room.connect(flags["room"], secrets=policy.options["secrets"])
    _expose(room, policy)
    yield room
