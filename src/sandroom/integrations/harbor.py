"""An environment for Harbor: `harbor run --env sandroom.integrations.harbor:RoomEnvironment`."""

import asyncio
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from harbor.environments.base import BaseEnvironment, ExecResult
from harbor.environments.capabilities import (
    EnvironmentCapabilities,
    EnvironmentResourceCapabilities,
)
from harbor.environments.definition import (
    COMPOSE_FILE_NAME,
    require_agent_environment_definition,
    should_use_prebuilt_docker_image,
)
from harbor.environments.docker import COMPOSE_BUILD_PATH, COMPOSE_PREBUILT_PATH
from harbor.environments.options import EnvironmentOptions
from harbor.models.task.config import NetworkMode, NetworkPolicy
from harbor.utils.path_filter import filter_paths_by_patterns
from msgspec.structs import replace

import sandroom
from sandroom.api.compose import Project
from sandroom.api.errors import FileError, InvalidRequestError, RoomClosedError
from sandroom.api.operations.images import GetImage
from sandroom.api.results import FileInfo
from sandroom.api.specs import Network
from sandroom.integrations import harbor_files, harbor_network
from sandroom.integrations.common import (
    eval_options,
    notes_for_model,
    raise_if_host_failed,
    stack_options,
)
from sandroom.sdk.compose.reader import read_project
from sandroom.sdk.compose.service_images import ServiceImages
from sandroom.sdk.handles.async_compose import AsyncCompose
from sandroom.sdk.handles.async_room import AsyncRoom
from sandroom.sdk.transport.routing import default_client, link_for

_MAIN = "main"
_CANNOT_EXECUTE = 126
_KEEP_ALIVE = ("sh", "-c", "sleep infinity")
# Older tasks mount ${HOST_AGENT_LOGS_PATH} and its kin. Here each of those names a volume.
_LOG_FOLDERS = {"VERIFIER_LOGS": "verifier", "AGENT_LOGS": "agent", "ARTIFACTS": "artifacts"}


def _literal(value: Any) -> Any:
    """Keeps a value from being interpolated, as all else in a compose file is."""
    if isinstance(value, dict):
        return {key: _literal(item) for key, item in value.items()}
    return value.replace("$", "$$") if isinstance(value, str) else value


def _with_main(project: Project, **changes: Any) -> Project:
    main = replace(project.services[_MAIN], **changes)
    return replace(project, services=project.services | {_MAIN: main})


class RoomEnvironmentOptions(EnvironmentOptions):
    """What `--ek NAME=VALUE` takes."""

    wall: str | None = None
    policy: Path | None = None


class RoomEnvironment(BaseEnvironment):
    """Runs a task as a stack, whose service `main` is the agent's. `services` is that stack."""

    options_model = RoomEnvironmentOptions

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        self._stack: AsyncCompose | None = None
        self._commands: set[asyncio.Task[ExecResult]] = set()
        super().__init__(*arguments, **keywords)

    @staticmethod
    def type() -> str:
        return "sandroom"

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        """Harbor refuses a task that needs more, such as a GPU, Windows or a range of addresses."""
        return EnvironmentCapabilities(
            disable_internet=True,
            network_allowlist=True,
            network_allowlist_hostnames=True,
            network_allowlist_wildcard_hostnames=True,
            network_allowlist_ipv4_addresses=True,
            network_allowlist_ipv6_addresses=True,
            dynamic_network_policy=True,
            docker_compose=True,
        )

    @classmethod
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        return EnvironmentResourceCapabilities(
            cpu_limit=True, memory_limit=True, fractional_cpus=True
        )

    @property
    def services(self) -> AsyncCompose:
        if self._stack is None:
            raise RoomClosedError("The environment is not running.", "Call start() first.")
        return self._stack

    def _room(self, service: str | None = None) -> AsyncRoom:
        return self.services[service or _MAIN]

    @property
    def _compose_files(self) -> list[Path]:
        own = self.environment_dir.absolute() / COMPOSE_FILE_NAME
        return [*([own] if own.exists() else []), *self.extra_docker_compose_paths]

    @property
    def _uses_compose(self) -> bool:
        return bool(self._compose_files)

    def _validate_definition(self) -> None:
        """Harbor calls this once the options are known, and before it checks network policies."""
        require_agent_environment_definition(
            self.environment_dir,
            docker_image=self.task_env_config.docker_image,
            extra_docker_compose_paths=self.extra_docker_compose_paths,
        )
        labels = {"harbor.task": self.environment_name, "harbor.session": self.session_id}
        self._options = eval_options(self.options.policy, wall=self.options.wall, labels=labels)
        self._ceiling = self._options.get("network") or harbor_network.default_ceiling(
            is_embedded=not default_client()
        )

    def _network_for(self, policy: NetworkPolicy) -> Network | None:
        if policy.network_mode == NetworkMode.ALLOWLIST:
            return harbor_network.for_allowlist(policy.allowed_hosts, self._ceiling)
        if policy.network_mode != NetworkMode.PUBLIC:
            return None
        # An allowlist names the public registries, so the tools must not be left set to a mirror.
        modes = {phase.network_mode for phase in self._phase_network_policies}
        if NetworkMode.ALLOWLIST in modes and self._ceiling.registries == "anonymous":
            return replace(self._ceiling, registries=False)
        return self._ceiling

    def validate_network_policy_support(self, network_policy: NetworkPolicy | None = None) -> None:
        super().validate_network_policy_support(network_policy)
        self._network_for(network_policy or self.network_policy)

    async def _apply_network_policy(self, network_policy: NetworkPolicy) -> None:
        # The budgets stay, though nothing is allowed.
        shut = replace(self._ceiling, allow=(), registries=False)
        await self.services.set_network(self._network_for(network_policy) or shut)

    def _read_project(self, force_build: bool) -> Project:
        """Merges Harbor's layers and the task's files, in the order of its Docker environment."""
        folder, image = self.environment_dir.resolve(), self.task_env_config.docker_image
        cpus, memory = self._effective_cpus, self._effective_memory_mb
        is_prebuilt = should_use_prebuilt_docker_image(
            folder, docker_image=image, force_build=force_build
        )
        main: dict[str, Any] = {"cpus": cpus} if cpus else {}
        main |= {"mem_limit": f"{memory}m"} if memory else {}
        first = {"services": {_MAIN: main}}
        base = COMPOSE_PREBUILT_PATH if is_prebuilt else COMPOSE_BUILD_PATH
        mounts = [_literal(dict(mount)) for mount in self._host_mounts]
        main = {"environment": _literal(self._startup_env()), "volumes": mounts}
        volumes = [f"harbor-{name}" for name in _LOG_FOLDERS.values()]
        volumes += [mount["source"] for mount in mounts if mount["type"] == "volume"]
        last = {"services": {_MAIN: main}, "volumes": {name: {} for name in volumes}}

        variables = self._startup_env() | {"CONTEXT_DIR": str(folder)}
        if self._uses_compose:  # hashing the folder is too slow to do for nothing
            variables["MAIN_IMAGE_NAME"] = f"hb__{self.environment_id}"
        variables |= {"PREBUILT_IMAGE_NAME": image} if is_prebuilt else {}
        variables |= {"CPUS": str(cpus)} if cpus else {}
        variables |= {"MEMORY": f"{memory}M"} if memory else {}
        for variable, name in _LOG_FOLDERS.items():
            variables[f"HOST_{variable}_PATH"] = f"harbor-{name}"
            variables[f"ENV_{variable}_PATH"] = f"/logs/{name}"

        project = read_project(
            [first, base, *self._compose_files, last],
            folder=folder,
            env=variables,
            allow_paths=self._mounted_paths(),
        )
        if storage := self._effective_storage_mb:
            limits = replace(project.services[_MAIN].limits, disk=storage << 20)
            return _with_main(project, limits=limits)
        return project

    def _mounted_paths(self, *, writable_only: bool = False) -> list[str]:
        """The host paths of `--mounts`, which the caller gave and not the task."""
        binds = (mount for mount in self._host_mounts if mount["type"] == "bind")
        return [bind["source"] for bind in binds if not (writable_only and bind.get("read_only"))]

    async def _with_images(self, project: Project) -> Project:
        """Pulls or builds the images. As in Docker, a task's network policy is not for its builds.

        Harbor's command for `main` only keeps a container alive, which a room does not need. It is
        left out unless an entrypoint is to get it, since a start waits for a command to settle.
        """
        link, wall = link_for(self._options["client"], blocks=False), self._options.get("wall")
        images = ServiceImages(project, {}, wall=wall, network=self._ceiling, rebuild=False)
        project = await images.resolved(link, blocks=False)
        main = project.services[_MAIN]
        image = await link.call(GetImage(image=main.image))
        if main.command == _KEEP_ALIVE and not (main.entrypoint or image.config.entrypoint):
            return _with_main(project, command=())
        return project

    async def start(self, force_build: bool) -> None:
        project = await self._with_images(await asyncio.to_thread(self._read_project, force_build))
        options = stack_options(self._options)
        options["images"] = {name: service.image for name, service in project.services.items()}
        options["network"] = self._network_for(self.network_policy)
        options["copy_binds"] = True  # so that trials do not see each other
        options["write_paths"] = options["unprotect"] = self._mounted_paths(writable_only=True)
        self._stack = await AsyncCompose(project, **options)
        try:
            await self._upload_environment_dir_after_start()
            await self._make_log_folders()
        except BaseException:
            await self.stop(delete=True)
            raise

    async def _make_log_folders(self) -> None:
        folders = {*self._mount_targets(), *(f"/logs/{name}" for name in _LOG_FOLDERS.values())}
        folders -= {mount["target"] for mount in self._host_mounts}
        command = self._ensure_dirs_command(sorted(folders))
        if folders and (done := await self.exec(command, cwd="/", user="root")).return_code:
            raise RuntimeError(f"Harbor's log folders cannot be made: {done.stderr}")

    async def stop(self, delete: bool) -> None:
        """Closes the rooms either way, as Docker's environment does. Images stay in the cache."""
        stack, self._stack = self._stack, None
        if stack:
            await stack.close(grace_period=0)
        await asyncio.gather(*self._commands, return_exceptions=True)

    async def stop_service(self, service: str) -> None:
        await self.services.stop(service)

    async def attach(self) -> None:
        """Opens a shell in `main`, for `harbor task start-env --interactive`."""
        await asyncio.to_thread(sandroom.share_rooms)
        shell = ["-P", "-m", "sandroom", "shell", "--room", self._room().id]
        await (await asyncio.create_subprocess_exec(sys.executable, *shell)).wait()

    async def _run(
        self,
        room: AsyncRoom,
        command: str | list[str],
        cwd: str | None,
        env: dict[str, str] | None,
        timeout_sec: int | None,
        user: str | int | None,
    ) -> ExecResult:
        name = None if user is None else str(user)
        emit = self._output_callback()
        try:
            result = await room.exec(
                command,
                cwd=cwd,
                env=env,
                user=harbor_files.root_of(room) if name in ("root", "0") else name,
                timeout=timeout_sec or None,
                on_stdout=emit and partial(emit, stream="stdout"),
                on_stderr=emit and partial(emit, stream="stderr"),
            )
        except (FileError, InvalidRequestError) as error:  # Docker reports these as results too
            return ExecResult(stdout="", stderr=str(error), return_code=_CANNOT_EXECUTE)
        raise_if_host_failed(result)
        if notes := notes_for_model(result):
            self.logger.debug(notes.strip())
        if result.truncated:
            self.logger.warning("A command's output was cut at the room's limits.output.")
        if result.stopped_by == "timeout":
            raise RuntimeError(f"Command timed out after {result.seconds:.0f} seconds")
        return ExecResult(stdout=result.stdout, stderr=result.stderr, return_code=result.exit_code)

    async def service_exec(
        self,
        command: str,
        *,
        service: str | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        """A command that is cancelled goes on, as in Docker.

        Harbor still verifies after an agent's timeout, and needs the servers that it has started.
        """
        argv: str | list[str] = ["sh", "-c", command]
        if self.is_main_service(service):
            argv, cwd = command, cwd or self.task_env_config.workdir
            env, user = self._merge_env(env), self._resolve_user(user)
        task = asyncio.create_task(
            self._run(self._room(service), argv, cwd, env, timeout_sec, user)
        )
        self._commands.add(task)
        task.add_done_callback(self._forget)
        return await asyncio.shield(task)

    def _forget(self, task: asyncio.Task[ExecResult]) -> None:
        self._commands.discard(task)
        if not task.cancelled():
            task.exception()  # or asyncio would log the error of one that nobody waits for

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        return await self.service_exec(
            command, cwd=cwd, env=env, timeout_sec=timeout_sec, user=user
        )

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        await harbor_files.upload_file(self._room(), Path(source_path), target_path)

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        await harbor_files.upload_folder(self._room(), Path(source_dir), target_dir)

    async def service_download_file(
        self, source_path: str, target_path: Path | str, *, service: str | None = None
    ) -> None:
        room = self._room(service)
        await room.download(source_path, target_path, user=harbor_files.root_of(room))

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        await self.service_download_file(source_path, target_path)

    async def _download(
        self,
        service: str | None,
        source: str,
        target: Path | str,
        wanted: Callable[[FileInfo], bool] = lambda _: True,
    ) -> None:
        room = self._room(service)
        if links := await harbor_files.download_folder(room, source, Path(target), wanted):
            self.logger.warning(
                f"Left out {len(links)} symlinks that lead out of {source}, such as {links[0]!r}."
            )

    async def service_download_dir(
        self, source_dir: str, target_dir: Path | str, *, service: str | None = None
    ) -> None:
        await self._download(service, source_dir, target_dir)

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        await self._download(None, source_dir, target_dir)

    async def _download_dir_with_exclusions_impl(
        self, *, source_dir: str, target_dir: Path | str, exclude: list[str], service: str | None
    ) -> None:
        def is_wanted(entry: FileInfo) -> bool:
            return not harbor_files.is_excluded(entry.name, exclude)

        await self._download(service, source_dir, target_dir, is_wanted)

    async def download_dir_filtered(
        self,
        *,
        source_dir: str,
        target_dir: Path | str,
        include: Sequence[str] | None = None,
        exclude: Sequence[str] | None = None,
        protect: Sequence[str] | None = None,
    ) -> None:
        def is_wanted(entry: FileInfo) -> bool:
            matches = filter_paths_by_patterns([entry.name], include=include, exclude=exclude)
            return entry.type == "file" and bool(matches or entry.name in (protect or ()))

        await self._download(None, source_dir, target_dir, is_wanted)
