"""An environment for mini-swe-agent, which takes the place of its Docker environment.

Select it with `environment_class: sandroom.integrations.minisweagent.RoomEnvironment`.
"""

import argparse
import os
import subprocess
import traceback
import weakref
from contextlib import suppress
from functools import cached_property
from typing import Any, NoReturn

from minisweagent.exceptions import Submitted
from minisweagent.utils.serialize import recursive_merge
from msgspec.structs import replace
from pydantic import BaseModel

from sandroom.api.errors import FileError, InvalidRequestError, SpawnError
from sandroom.api.limits import Limits
from sandroom.api.specs import WORKSPACE
from sandroom.api.threads import start_thread
from sandroom.integrations.common import (
    eval_options,
    merge_stderr,
    raise_if_host_failed,
    with_notes,
)
from sandroom.integrations.images import stored_or_pulled
from sandroom.sdk.handles.room import Room
from sandroom.sdk.handles.room_options import RoomOptions

_SUBMIT = "COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
_UNAME_FIELDS = ("system", "node", "release", "version", "machine", "processor")


class RoomEnvironmentConfig(BaseModel, extra="forbid"):
    """The keys of the Docker environment, with the same defaults, and `policy` and `wall`."""

    image: str | None = None
    cwd: str = "/"
    env: dict[str, str] = {}
    forward_env: list[str] = []
    timeout: int | float = 30
    interpreter: list[str] = ["bash", "-lc"]
    container_timeout: str = "2h"
    run_args: list[str] = ["--rm"]
    # These two are about Docker's own client, so they have no effect.
    executable: str = "docker"
    pull_timeout: float = 120
    policy: str | None = None
    wall: str | None = None


class _RunArguments(argparse.ArgumentParser):
    """The flags of `docker run` that a room honours."""

    def __init__(self) -> None:
        super().__init__(add_help=False, allow_abbrev=False)
        self.add_argument("--rm", action="store_true")
        self.add_argument("--network", "--net", choices=["none"])
        self.add_argument("--memory", "-m")
        self.add_argument("--cpus")
        self.add_argument("--pids-limit")
        self.add_argument("--user", "-u")

    def error(self, message: str) -> NoReturn:
        raise InvalidRequestError(
            f"A room cannot honour run_args: {message}.",
            "Set limits, mounts and the network in a policy file, and name it in `policy`.",
        )


def _instance_image() -> str | None:
    """Gives the image of the SWE-bench instance that is starting.

    The runner works that name out for every environment, but passes it only to four built-in ones.
    It has no hook, so the name is read from its frame.
    """
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_name == "get_sb_environment":
            if not (name := frame.f_locals.get("image_name")):
                raise InvalidRequestError(
                    "The SWE-bench runner names no image for this instance.",
                    "Give the instance an image_name, and use mini-swe-agent 2.4.",
                )
            return str(name)
    return None


def _room_options(config: RoomEnvironmentConfig, flags: argparse.Namespace) -> RoomOptions:
    stated = Limits(memory=flags.memory, cpus=flags.cpus, processes=flags.pids_limit)
    options = eval_options(config.policy, wall=config.wall, limits=stated)
    limits = options["limits"]
    assert limits
    if "container_timeout" in config.model_fields_set or limits.lifetime == "unlimited":
        is_endless = config.container_timeout.lower() in ("inf", "infinity")
        lifetime = "unlimited" if is_endless else f"up to {config.container_timeout}"
        limits = replace(limits, lifetime=lifetime)
    # A submission is one command's output, and a patch can be large.
    options["limits"] = replace(limits, output=limits.output or "up to 64MiB")
    if flags.network:
        options["network"] = None
    return options


def _failure(error: Exception, output: str = "") -> dict[str, Any]:
    return {
        "output": output,
        "returncode": -1,
        "exception_info": f"An error occurred while executing the command: {error}",
        "extra": {"exception_type": type(error).__name__, "exception": str(error)},
    }


class RoomEnvironment:
    """Runs an agent's commands in `room`, which closes with `cleanup` or with this object."""

    def __init__(self, *, config_class: type[Any] = RoomEnvironmentConfig, **keys: Any) -> None:
        self.config = config = config_class(**keys)
        flags = _RunArguments().parse_args(config.run_args)
        self._user: str | None = flags.user
        options = _room_options(config, flags)
        name = _instance_image() or config.image or options.get("image")
        entrypoint: tuple[str, ...] = ()
        if isinstance(name, str):
            image = stored_or_pulled(name).build(client=options.get("client"))
            config.image, options["image"] = name, image.id
            entrypoint = () if options.get("entrypoint") else image.config.entrypoint
        elif "cwd" not in config.model_fields_set:
            config.cwd = WORKSPACE
        self.room = Room(**options)
        # The runners never call `cleanup`. The collector may run on any thread, and must not block.
        self._finalizer = weakref.finalize(self, start_thread, self.room.close)
        self._finalizer.atexit = False
        try:
            self._prepare_folder()
            if entrypoint:  # `docker run IMAGE sleep TIME` gives it these arguments
                command = [*entrypoint, "sleep", config.container_timeout]
                self.room.spawn(command, cwd=config.cwd, user=self._user)
        except BaseException:
            self.cleanup()
            raise

    def _prepare_folder(self) -> None:
        """Makes `cwd`, as Docker does, unless its absence shows that the image was left out."""
        with suppress(FileNotFoundError):
            self.room.stat(self.config.cwd)
            return
        if self.config.image is None:
            raise InvalidRequestError(
                f"The environment names no image, and the default system has no {self.config.cwd}.",
                "Set `image`, or leave `cwd` out.",
            )
        try:
            self.room.mkdir(self.config.cwd)
        except PermissionError:
            self.room.mkdir(self.config.cwd, user="root")

    def execute(
        self, action: dict[str, Any], cwd: str = "", *, timeout: float | None = None
    ) -> dict[str, Any]:
        """Runs a command, and raises `Submitted` if its output is a submission.

        The loss of the room is raised too, so that the run is not scored as the model's failure.
        """
        config = self.config
        command = [*config.interpreter, action.get("command", "")]
        forwarded = {name: os.environ[name] for name in config.forward_env if name in os.environ}
        timeout = timeout or config.timeout
        try:
            result = self.room.exec(
                merge_stderr(command),
                cwd=cwd or config.cwd,
                env=forwarded | config.env,
                user=self._user,
                timeout=timeout,
            )
        except (InvalidRequestError, FileError, SpawnError) as error:  # the model can cause these
            return _failure(error)
        raise_if_host_failed(result)
        output = result.stdout + result.stderr
        shown = with_notes(output, result)
        if result.stopped_by == "timeout":
            return _failure(subprocess.TimeoutExpired(command, timeout), shown)
        if result.truncated:  # half a patch must not pass for a submission
            limit = self.room.enforced.output
            return _failure(OverflowError(f"Its output was cut after {limit} bytes."), shown)
        first, *rest = output.lstrip().splitlines(keepends=True) or [""]
        if first.strip() == _SUBMIT and result.exit_code == 0:
            extra = {"exit_status": "Submitted", "submission": "".join(rest)}
            raise Submitted({"role": "exit", "content": extra["submission"], "extra": extra})
        return {"output": shown, "returncode": result.exit_code, "exception_info": ""}

    @cached_property
    def _uname(self) -> dict[str, str]:
        code = 'for field in s n r v m p; do echo "$(uname -$field)"; done'
        lines = self.room.exec(code, cwd="/", timeout=60).stdout.splitlines()
        values = ("" if line == "unknown" else line for line in lines)
        return dict.fromkeys(_UNAME_FIELDS, "") | dict(zip(_UNAME_FIELDS, values, strict=False))

    def get_template_vars(self, **more: Any) -> Any:
        return recursive_merge(self.config.model_dump(), self._uname, more)

    def serialize(self) -> dict[str, Any]:
        kind = f"{type(self).__module__}.{type(self).__name__}"
        config = {"environment": self.config.model_dump(mode="json"), "environment_type": kind}
        return {"info": {"config": config}}

    def cleanup(self) -> None:
        self._finalizer.detach()
        self.room.close()
