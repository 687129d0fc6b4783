"""Works out the environment and the policy of an Inspect sample, as its Docker provider would.

Under `--sandbox sandroom`, Inspect gives a provider one configuration, and nothing of what that has
replaced. It drops a compose file whose name it does not know, and gives None both for a task that
wants Docker's default image and for one that wants Sandroom's. It never gives the task's folder.
A task would then be scored on the wrong system, so these are read from Inspect's calling frame.
"""

import os
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from inspect_ai.util import ComposeConfig, SandboxEnvironmentSpec
from msgspec.structs import replace

from sandroom.api.compose import Project
from sandroom.api.errors import InvalidRequestError, UnsupportedError
from sandroom.sdk.compose.reader import read_project
from sandroom.sdk.policy import Policy

POLICY = "sandroom.toml"
# The rest is as in Inspect's Docker provider: the files that it looks for, in its order, and the
# service that it makes of a Dockerfile or of nothing.
_DOCKER_FILES = [
    *("compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml"),
    *(".compose.yaml", "Dockerfile"),
]
_IDLE_SERVICE = {"command": "tail -f /dev/null", "init": True, "network_mode": "none"}
_DOCKER_DEFAULT = {"services": {"default": {"image": "python:3.12-bookworm", **_IDLE_SERVICE}}}
_ON_THE_HOST = ("sandroom", "local")  # the types whose default is the host's system


class Declared(NamedTuple):
    """The sandboxes that were asked for. `chosen` is the eval's, or else the task's."""

    chosen: SandboxEnvironmentSpec | None
    of_task: SandboxEnvironmentSpec | None = None
    of_sample: SandboxEnvironmentSpec | None = None
    task_folder: str | None = None
    cleans_up: bool = True


class Plan(NamedTuple):
    """What to start for a sample: the project, or else one room, under the policy."""

    policy: str | None
    project: Project | None


def declared_for(config: object, metadata: Mapping[str, object]) -> Declared:
    """Call it from `sample_init`, with its arguments."""
    if "__sample_id__" not in metadata:  # the caller is no eval, and so has replaced nothing
        return Declared(SandboxEnvironmentSpec("sandroom", config))
    for frame, _ in traceback.walk_stack(None):
        found = frame.f_locals
        if {"sandbox", "task", "sample", "task_dir", "sandbox_cleanup"} <= found.keys():
            specs = found["sandbox"], found["task"].sandbox, found["sample"].sandbox
            return Declared(*specs, os.path.abspath(found["task_dir"]), found["sandbox_cleanup"])
    raise UnsupportedError(
        "This version of Inspect does not show which environment the task declares.",
        "Upgrade Sandroom, or install the version of inspect-ai that its manual names.",
    )


def _is_policy(config: object) -> bool:
    return isinstance(config, str) and Path(config).suffix.lower() == ".toml"


def _is_dockerfile(path: str) -> bool:
    name = Path(path).name.lower()
    return "dockerfile" in name and not name.endswith((".yaml", ".yml"))


def _first_file(folder: str | None, names: list[str]) -> str | None:
    paths = (os.path.join(folder, name) for name in names) if folder else ()
    return next(filter(os.path.isfile, paths), None)


def _config_of(spec: SandboxEnvironmentSpec | None, task_folder: str | None) -> object:
    """As in Inspect, a relative path starts at the task's folder, or else at the current one."""
    if spec is None or not isinstance(spec.config, str):
        return spec and spec.config
    return _first_file(task_folder, [spec.config]) or os.path.abspath(spec.config)


def _choose(declared: Declared) -> tuple[str | None, object]:
    """Gives the policy, and the environment: a file, a ComposeConfig or a mapping, or None."""
    folder = declared.task_folder
    specs = declared.of_sample, declared.chosen, declared.of_task  # the first that has one wins
    configs = [config for spec in specs if (config := _config_of(spec, folder)) is not None]
    policy = next((str(config) for config in configs if _is_policy(config)), None)
    options = Policy.load(policy, inert=True).options if policy else {}
    for config in configs:
        if config == policy and options.get("image"):
            return policy, None
        if not _is_policy(config):
            beside = _first_file(folder, [POLICY])
            if not policy and beside and not Policy.load(beside, inert=True).options.get("image"):
                policy = beside
            return policy, config
    if all(spec is None or spec.type in _ON_THE_HOST for spec in specs):
        return policy, None if policy else _first_file(folder, _DOCKER_FILES)
    if found := _first_file(folder, _DOCKER_FILES) or _first_file(os.getcwd(), _DOCKER_FILES):
        return policy, found
    return policy, None if options.get("packages") else _DOCKER_DEFAULT


def _read(environment: Any, task_folder: str | None, metadata: Mapping[str, object]) -> Project:
    reading: dict[str, Any] = {"allow_paths": [task_folder] if task_folder else []}
    if isinstance(environment, str) and not os.path.isfile(environment):
        raise InvalidRequestError(f"The sandbox's file {environment!r:.300} does not exist.")
    if isinstance(environment, ComposeConfig):
        environment = environment.model_dump(mode="json", by_alias=True, exclude_none=True)
        # The task's own code has named these, as it would name a file.
        builds = (service.get("build") for service in environment["services"].values())
        contexts = (b.get("context", ".") if isinstance(b, dict) else b for b in builds if b)
        reading["folder"] = task_folder
        reading["allow_paths"] += [path for path in contexts if os.path.isabs(path)]
    elif isinstance(environment, str) and _is_dockerfile(environment):
        reading["folder"], name = os.path.split(environment)
        build = {"context": ".", "dockerfile": name.replace("$", "$$")}
        environment = {"services": {"default": {"build": build, **_IDLE_SERVICE}}}
    elif not isinstance(environment, str | dict):
        raise InvalidRequestError(
            f"The sandbox cannot be configured with a {type(environment).__name__}.",
            "Name a compose file, a Dockerfile, or a policy with an image, as in "
            "--sandbox sandroom:compose.yaml.",
        )
    variables = {
        f"SAMPLE_METADATA_{key.replace(' ', '_').upper()}": str(value)
        for key, value in metadata.items()
    }
    project = read_project(environment, env=variables, **reading)
    # With x-local the image was built here, and a registry's of that name would be a stranger's.
    local = {
        name: replace(service, pull_policy="never")
        for name, service in project.services.items()
        if service.extensions.get("x-local") and not service.build
    }
    return replace(project, services=project.services | local)


def plan_for(declared: Declared, metadata: Mapping[str, object]) -> Plan:
    """Reads the sample's files. This blocks."""
    policy, environment = _choose(declared)
    if environment is None:
        return Plan(policy, None)
    return Plan(policy, _read(environment, declared.task_folder, metadata))


def default_service(project: Project) -> str:
    marked = [name for name, each in project.services.items() if each.extensions.get("x-default")]
    if not marked and "default" not in project.services:
        raise InvalidRequestError(
            "The compose file has no default service.",
            "Name one `default`, or give one `x-default: true`.",
        )
    return marked[-1] if marked else "default"
