"""Finds the environment that an Inspect task declares, and refuses one that a room cannot give."""

import os
import traceback
from pathlib import Path
from typing import Any

from inspect_ai._eval.task.util import task_run_dir
from inspect_ai.util import SandboxEnvironmentConfigType, is_dockerfile

from sandroom.api.errors import InvalidRequestError
from sandroom.sdk.handles.room_options import RoomOptions
from sandroom.sdk.image.recipe import Image
from sandroom.sdk.policy import Policy

_POLICY = "sandroom.toml"
# In the order in which Inspect's own Docker provider looks for them.
_DOCKER_FILES = [
    *("compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml"),
    *(".compose.yaml", "Dockerfile"),
]


def _refusal(config: object) -> InvalidRequestError:
    shown = os.path.basename(config) if isinstance(config, str) else f"a {type(config).__name__}"
    return InvalidRequestError(
        f"The sandbox cannot be configured with {shown}: Sandroom runs no compose files, and no "
        "other provider's configuration.",
        "Give the path of a Dockerfile or of a policy that names the image, as in "
        "--sandbox sandroom:Dockerfile or --sandbox sandroom:policy.toml.",
    )


def _is_policy(config: object) -> bool:
    return isinstance(config, str) and Path(config).suffix.lower() == ".toml"


def is_docker_image(config: SandboxEnvironmentConfigType | None) -> bool:
    if not isinstance(config, str) or Path(config).suffix.lower() in (".toml", ".yaml", ".yml"):
        return False
    return "dockerfile" in Path(config).name.lower()


def room_options(config: SandboxEnvironmentConfigType | None) -> RoomOptions:
    """Turns Inspect's sandbox configuration, a policy or a Dockerfile, into room options."""
    if config is None:
        return RoomOptions()
    if isinstance(config, str) and _is_policy(config):
        return Policy.load(config).options
    if isinstance(config, str) and is_docker_image(config):
        return RoomOptions(image=Image.from_dockerfile(config))
    raise _refusal(config)


def _variables_of(caller: str) -> dict[str, Any]:
    """Returns the local variables of the named function on the call stack, or {} if it is not
    there.

    Inspect tells a provider nothing about the sandbox that --sandbox replaces, so it has to be read
    from Inspect's own frames.
    """
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_name == caller:
            return dict(frame.f_locals)
    return {}


def check_sample() -> None:
    """Refuses a sample's configuration that Inspect would drop, or put in place of a policy."""
    variables = _variables_of("resolve_sandbox")
    sample, of_task = variables.get("sample"), variables.get("sandbox")
    if not (sample and sample.sandbox and of_task):
        return
    if not is_dockerfile(sample.sandbox.config):
        raise _refusal(sample.sandbox.config)
    if _is_policy(of_task.config):
        raise InvalidRequestError(
            f"A sample has a Dockerfile of its own, which would replace {of_task.config}.",
            "Leave the policy out, or give the sample a policy that names its image.",
        )


def config_files() -> list[str]:
    """Gives the files of which Inspect takes the first that it finds beside the task.

    Inspect prefers such a file to the one that the task names, and drops one whose name it does not
    know. Either way the task would be scored in an environment that is not its own.
    """
    task = _variables_of("resolve_task_sandbox").get("task")
    if task is None or task.sandbox is None or task.sandbox.type == "sandroom":
        return [_POLICY, *_DOCKER_FILES]
    folder = Path(task_run_dir(task))
    found = (name for name in _DOCKER_FILES if (folder / name).is_file())
    declared = task.sandbox.config or next(found, None)
    if declared is None:
        return [_POLICY]
    if (folder / _POLICY).is_file():
        if Policy.load(folder / _POLICY).options.get("image"):
            return [_POLICY]
        raise InvalidRequestError(
            f"The task has an environment of its own, {declared!r:.120}, but the {_POLICY} beside "
            "it names no image.",
            f"Add `image` to it. To run on the host's system, pass --sandbox sandroom:{_POLICY}.",
        )
    if not is_docker_image(declared):
        raise _refusal(declared)
    if not (folder / declared).is_file():
        raise InvalidRequestError(f"The task's {declared} is not in {folder}.")
    return [declared]
