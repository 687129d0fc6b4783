"""Chooses a wrapped command's profile, and says what to do when its login is missing or refused."""

from collections.abc import Sequence
from pathlib import Path

from sandroom.api.errors import InvalidRequestError
from sandroom.cli.console import tell
from sandroom.cli.wrap.toolchain import leads_through
from sandroom.sdk.handles.room import Room
from sandroom.sdk.policy import Policy
from sandroom.sdk.profiles import BUILT_IN, find_profile, named_profile

_RECENT_REQUESTS = 20


def load_with_profile(
    root: Path, command: Sequence[str], policy_file: str | None, profile: str | None, *, none: bool
) -> tuple[Policy, list[str]]:
    """Reads the profile, with the policy file on top of it. Gives them, and the command to run."""

    def check(path: Path) -> None:
        # The built-in ones are part of our installation, which is read-only in the room.
        if path.parent != BUILT_IN and leads_through(path, root):
            raise InvalidRequestError(
                f"The profile {path} is in the project, which must not choose its own doors.",
                "Keep it outside. To use it anyway, pass --no-profile and --policy FILE.",
            )

    if none and profile is not None:
        raise InvalidRequestError("--profile and --no-profile exclude each other.")
    path, rest = None if profile is None else named_profile(profile), command
    if command and not (path or none) and (path := find_profile(command[0])):
        rest = command[1:]
    if path:
        check(path)
    files = [Path(file) for file in (path, policy_file) if file is not None]
    policy = Policy.merged(files, check_profile=check)
    if policy.command and (rest is not command or not command):
        command = [*policy.command, *rest]
    if not command:
        raise InvalidRequestError("wrap needs a command.", "Try `sandroom wrap -- make test`.")
    return policy, list(command)


def tell_missing_login(policy: Policy) -> None:
    if policy.login_hint and policy.lacks_login and not policy.options.get("secrets"):
        tell(f"no login was found. {policy.login_hint}")


def tell_refused_login(room: Room, policy: Policy) -> None:
    if policy.login_hint:
        for event in room.events(type="network.request.done", limit=_RECENT_REQUESTS):
            if event.detail.get("status") == 401:
                return tell(f"{event.detail['target']} got status 401. {policy.login_hint}")
