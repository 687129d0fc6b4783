"""The room in which one step runs."""

import posixpath
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any, NamedTuple

from msgspec.structs import replace

from sandroom.api.capture import Capture, Emit
from sandroom.api.errors import ImageError, InvalidRequestError
from sandroom.api.images import Contents, absolute
from sandroom.api.limits import Limits
from sandroom.api.operations import rooms as ops
from sandroom.api.operations.logs import ListEvents
from sandroom.api.settings import Settings
from sandroom.api.specs import WORKSPACE, Mount, RoomSpec
from sandroom.api.tenants import Tenant, TenantPolicy
from sandroom.api.units import format_size
from sandroom.images import apt_layer
from sandroom.rooms.factory import RoomFactory
from sandroom.rooms.features import commands, sudo
from sandroom.rooms.open_room import OpenLinuxRoom
from sandroom.rooms.provision import (
    SCRATCH,
    exists,
    image_user,
    make_owned_folder,
    make_scratch_folder,
)
from sandroom.rooms.run_store import RunStore
from sandroom.rooms.snapshots.layers import Layers
from sandroom.rooms.users import DEFAULT_USER, User
from sandroom.walls.options import RuntimeOptions
from sandroom.workloads.builds.progress import Transcript

SCRATCH_ENV = {"HOME": SCRATCH, "TMPDIR": SCRATCH}
_LIMITS = {"memory": 4 << 30, "cpus": None, "processes": 2048, "timeout": 3600, "lifetime": 7200}
_MAX_DENIALS = 5


class Job(NamedTuple):
    """What the steps of one build share."""

    settings: Settings
    factory: RoomFactory
    layers: Layers
    store: RunStore
    tenant: str
    policy: TenantPolicy | None
    wall: str
    limits: Limits
    emit: Emit | None


class BuildContainer:
    """Runs the commands and file calls of one step, and captures the result as a layer."""

    def __init__(self, job: Job, opened: OpenLinuxRoom) -> None:
        self.job = job
        self.opened = opened
        self.room = room = opened.room
        self.contents = room.exec_defaults.contents
        self.administrator = commands.administrator(room)

    async def user(self, name: str = "") -> User:
        """Looks up a user. The default is the one that the image's rooms run as."""
        name = name or self.contents.config.user
        if not name and self.contents.base is not None:
            name = "root"
        return await image_user(self.room, name) if name else DEFAULT_USER

    async def call(self, name: str, path: str, *args: object, **more: Any) -> bytes:
        """Runs one of roomd's file calls as the room's administrator."""
        return await commands.call_helper(self.room, self.administrator, name, path, *args, **more)

    async def exists(self, path: str) -> bool:
        return await exists(self.room, path)

    async def make_folder(self, path: str, owner: User) -> None:
        await make_owned_folder(self.room, path, owner)

    async def allow_sudo(self, user: User) -> None:
        """Lets a step's command use sudo, unless the account or the tenant may not have that.

        Root's step sees a sudo only if the image has one, since that step may well install it.
        """
        policy = self.job.policy
        if self.room.enforced.root_user and (not policy or policy.sudo):
            mode = sudo.Mode.EVERYWHERE if user.ids[0] else sudo.Mode.IF_INSTALLED
            await sudo.set_up(self.room, mode)
        elif user.ids[0] and self.contents.base is not None:
            await sudo.set_up(self.room, sudo.Mode.REFUSING)

    async def _payload(
        self, command: str | Sequence[str], user: User, cwd: str | None, env: Mapping[str, str]
    ) -> tuple[bytes, str]:
        self.room.exec_defaults = replace(self.room.exec_defaults, user=user._replace(env={}))
        own = {name: self.contents.config.env.get(name, text) for name, text in user.env.items()}
        args = command if isinstance(command, str) else list(command)
        op = ops.Exec(room=self.room.id, command=args, cwd=cwd, env={**own, **env})
        return await commands.command_payload(self.room, op)

    async def try_run(self, *argv: str) -> str | None:
        """Runs a short command. Returns what it printed, or None if it failed."""
        payload, cwd = await self._payload(argv, self.administrator, "/", SCRATCH_ENV)
        result = await commands.run_to_end(self.room, payload, cwd, b"", Capture(4096), 60)
        return result.stdout.strip() if result.ok else None

    async def run(
        self,
        command: str | Sequence[str],
        user: User,
        *,
        cwd: str | None = None,
        env: Mapping[str, str] = {},
    ) -> None:
        """Runs a command and shows its output. If it fails, the error quotes the last lines."""
        room, transcript = self.room, Transcript(self.job.emit)
        room.audit.record("exec", command=command)
        payload, cwd = await self._payload(command, user, cwd, env)
        result = await commands.run_to_end(room, payload, cwd, b"", transcript, room.quota.timeout)
        output = transcript.finish()
        if result.stopped_by == "host_memory":
            raise ImageError(f"The host ran out of memory, and stopped it.{output}", "Build again.")
        if result.stopped_by:
            raise ImageError(
                f"It was stopped by limits.{result.stopped_by}.{output}",
                "Pass larger limits to Image.build().",
            )
        if not result.ok:
            raise ImageError(
                f"It failed with exit code {result.exit_code}.{output}", await self._hint(output)
            )

    async def _hint(self, output: str) -> str:
        job, room = self.job, self.room
        recent = ListEvents(room=room.id, type="network.denied", limit=100)
        denials = await job.store.events(job.tenant, recent)
        rules = {event.detail["rule"] for event in denials if event.detail.get("rule")}
        if (disk := room.quota.disk) and (
            "No space left" in output or room.instance.measure().disk > disk * 0.99
        ):
            return f"A step can write {format_size(disk)}. Split it, or raise limits.disk."
        if job.settings.offline:
            return "SANDROOM_OFFLINE keeps the package registries shut."
        if rules:
            return (
                f"It was denied {', '.join(sorted(rules)[:_MAX_DENIALS])}. To allow a host, use "
                "network= on .run() or from_dockerfile(), or --allow."
            )
        if "Permission denied" in output and room.enforced.root_user:
            return 'If it needs root, use .run(..., user="root"), or USER root.'
        return "Earlier steps stay cached: correct this one and build again."

    async def result(self) -> Contents:
        return await self.job.layers.capture_step(self.room)


def is_in_usr(contents: Contents, path: str) -> bool:
    """Whether a path is in /usr, or could lead there.

    Making the host's /usr writable takes seconds the first time, so it is done only if needed.
    """
    path = absolute(posixpath.join(contents.config.workdir or WORKSPACE, path))
    return path == "/" or path.startswith(("/usr", "/bin", "/sbin", "/lib"))


@asynccontextmanager
async def build_container(
    job: Job,
    contents: Contents,
    mounts: Sequence[Mount] = (),
    *,
    may_change_usr: bool = False,
    options: RuntimeOptions | None = None,
) -> AsyncIterator[BuildContainer]:
    """Opens a room on `contents` for one step, and closes it afterwards."""
    defaults = _LIMITS | {"disk": job.layers.blob_store.max_size}
    # Each step picks its own user, and may be the one that adds the image's.
    start = replace(contents, config=replace(contents.config, user="", workdir=""))
    if may_change_usr and contents.base is None and apt_layer.lower_usr():
        start = replace(start, changes_usr=True)
    spec = RoomSpec(wall=job.wall, limits=job.limits, mounts=tuple(mounts))
    opened = await job.factory.create_internal(
        Tenant(job.tenant, job.policy), spec, defaults, start, options
    )
    room = opened.room
    try:
        room.hold()
        workdir = absolute(contents.config.workdir or room.exec_defaults.workdir)
        room.exec_defaults = replace(room.exec_defaults, contents=contents, workdir=workdir)
        container = BuildContainer(job, opened)
        if not await container.exists(workdir):
            with suppress(InvalidRequestError):
                await container.make_folder(workdir, await container.user())
            await container.make_folder(workdir, container.administrator)
        await make_scratch_folder(room)
        yield container
    finally:
        await room.close()
