"""What the adapters share: a room's options for eval work, and output as a model should see it."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Unpack, cast

from msgspec.structs import asdict, replace

from sandroom.api.errors import SandroomError
from sandroom.api.limits import Limits
from sandroom.api.results import Result, describe_denials
from sandroom.api.stacks import SERVICE_LIMITS
from sandroom.sdk.handles.room_options import RoomOptions, check_names
from sandroom.sdk.policy import Policy
from sandroom.sdk.transport.routing import WaitingClient

if TYPE_CHECKING:
    from sandroom.sdk.handles.async_compose import ComposeOptions

# Tasks are written for Docker, as compose files are. The framework keeps the time.
EVAL_LIMITS = replace(SERVICE_LIMITS, timeout="unlimited", lifetime="unlimited")
EVAL_LEASE = 120  # seconds. It outlasts the minute for which a dropped connection is made again.


def eval_limits(*stated: Limits | None) -> Limits:
    """Lays each of the stated limits over those before it, and all of them over EVAL_LIMITS."""
    merged = EVAL_LIMITS
    for limits in filter(None, stated):
        given = {name: value for name, value in asdict(limits).items() if value is not None}
        merged = replace(merged, **given)
    return merged


def eval_options(
    policy: str | os.PathLike[str] | None = None, **stated: Unpack[RoomOptions]
) -> RoomOptions:
    """Gives a room's options: the stated ones over a policy file's, over the limits for evals.

    Limits, and mappings such as `env`, are merged key by key. None counts as not stated.
    On a server, a lease closes the room if its runner is killed. A start beyond a cap waits.
    """
    check_names(stated)
    options: dict[str, Any] = dict(Policy.load(policy).options) if policy else {}
    limits = eval_limits(options.get("limits"), stated.get("limits"))
    for name, value in stated.items():
        if isinstance(value, Mapping):
            options[name] = {**options.get(name, {}), **value}
        elif value is not None:
            options[name] = value
    options.setdefault("sudo", "sudoers")  # as in Docker
    if not options.get("keep"):
        options.setdefault("lease", EVAL_LEASE)
    client = WaitingClient(options.get("client"))
    return cast(RoomOptions, options | {"limits": limits, "client": client})


def merge_stderr(command: str | Sequence[str]) -> str | list[str]:
    """Makes a command write both streams to one pipe, which alone keeps their order."""
    if isinstance(command, str):
        return f"exec 2>&1; {command}"
    return ["/bin/sh", "-c", 'exec "$@" 2>&1', "sh", *command]


def notes_for_model(result: Result) -> str:
    """Says what the room did to a command, since a model sees nothing but the output.

    A timeout is left out, because each framework has its own way to report one.
    """
    notes = describe_denials(result.denials)
    if result.stopped_by == "host_memory":
        notes += "sandroom: The host ran out of memory and stopped the command. Try it again.\n"
    elif result.stopped_by not in (None, "timeout"):
        notes += f"sandroom: The command was stopped at the room's {result.stopped_by} limit.\n"
    return notes


def raise_if_host_failed(result: Result) -> None:
    """An eval must record the host's lack of memory as an error, and not as the model's failure."""
    if result.stopped_by == "host_memory":
        raise SandroomError(
            "The host ran out of memory, and stopped a command that was within its room's limit.",
            "Run fewer tasks at once, or give the host more memory.",
        )


def with_notes(output: str, result: Result) -> str:
    """Adds `notes_for_model` to the end of a command's output, on lines of their own."""
    notes = notes_for_model(result)
    needs_newline = notes and output and not output.endswith("\n")
    return output + ("\n" if needs_newline else "") + notes


def stack_options(options: RoomOptions) -> "ComposeOptions":
    """Turns a room's options into those for each service of a stack, which refuses any it lacks."""
    stated = {name: value for name, value in options.items() if value}
    if "env" in stated:  # a stack's own `env` is for interpolation
        stated["environment"] = stated.pop("env")
    return cast("ComposeOptions", stated)
