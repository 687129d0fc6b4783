"""Applies steps to an image. Each result is cached under its parent and its own content."""

import re
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import cached_property
from typing import Any, TypeVar

from msgspec.structs import replace

from sandroom.api import images as model
from sandroom.api.audit import without_logins
from sandroom.api.capture import Emit
from sandroom.api.errors import DiskFullError, FileError, ImageError, SandroomError
from sandroom.api.images import Contents, Step
from sandroom.api.limits import Limits
from sandroom.api.operations.images import BuildImage, Built
from sandroom.api.settings import Settings, printable
from sandroom.api.tenants import Tenant, TenantPolicy
from sandroom.images.interpreter import find_interpreter
from sandroom.rooms.admission import Admission
from sandroom.rooms.factory import RoomFactory
from sandroom.rooms.provision import SCRATCH
from sandroom.rooms.run_store import RunStore
from sandroom.rooms.snapshots.images import Images, find_image, open_image
from sandroom.rooms.snapshots.layers import Layers
from sandroom.rooms.snapshots.quota import StorageQuota
from sandroom.storage import cache
from sandroom.storage.cache import image_id
from sandroom.storage.uploads import UploadMissing, Uploads
from sandroom.workloads.builds import copying, installers
from sandroom.workloads.builds.build_container import Job, build_container, is_in_usr
from sandroom.workloads.builds.mounts import Caches, cache_ids, mounting
from sandroom.workloads.builds.progress import say
from sandroom.workloads.builds.registries import open_network

AStep = TypeVar("AStep", bound=Step)
_KEY_FORMAT = 1
_STEP_ESTIMATE = 4 << 30  # the default ceiling on a step's disk
_REPLACED = ("user", "shell", "entrypoint", "cmd", "healthcheck", "stop_signal")


def _configure(contents: Contents, step: model.Configure) -> Contents:
    env = dict(contents.config.env)
    for name, value in step.env.items():
        earlier = installers.search_path(contents) if name == "PATH" else env.get(name, "")
        own_name = rf"\${re.escape(name)}\b|\$\{{{re.escape(name)}\}}"
        env[name] = earlier.join(re.split(own_name, value)) if step.extends else value
        if len(env[name]) > model.MAX_TEXT:
            raise ImageError(f"{name:.80} is longer than 128 KiB.", "Put it in a file.")
    stated = {name: getattr(step, name) for name in _REPLACED}
    stated = {name: value for name, value in stated.items() if value is not None}
    return replace(contents, config=replace(contents.config, env=env, **stated))


async def _workdir(job: Job, contents: Contents, step: model.Workdir) -> Contents:
    async with build_container(
        job, contents, may_change_usr=is_in_usr(contents, step.path)
    ) as container:
        path = model.absolute(container.room.path(step.path))
        if not await container.exists(f"{path}/."):
            await container.make_folder(path, await container.user(step.owner))
            contents = await container.result()
    return replace(contents, config=replace(contents.config, workdir=path))


async def _run(job: Job, contents: Contents, step: model.Run, caches: Caches) -> Contents:
    async with build_container(job, contents, may_change_usr=True) as container:
        command = step.command
        if isinstance(command, str) and command.startswith("#!"):
            await container.call("write", f"{SCRATCH}/script", 0, 0o755, stdin=command.encode())
            command = (f"{SCRATCH}/script",)
        await open_network(container, step.network, image_sources=step.image_sources)
        user = await container.user(step.user)
        await container.allow_sudo(user)
        async with mounting(container, step.mounts or (), caches):
            await container.run(command, user, cwd=step.cwd or None, env=step.env)
        return await container.result()


_WORKERS: dict[type[Step], Callable[[Job, Contents, Any], Awaitable[Contents]]] = {
    model.Workdir: _workdir,
    model.Copy: copying.copy,
    model.CopyFrom: copying.copy,
    model.Pip: installers.pip,
    model.Npm: installers.npm,
    model.Conda: installers.conda,
    model.Apt: installers.apt,
}


def _cache_key(step_key: str, result: Contents, cache_id: str) -> str:
    """Names what a step left in a cache. With the result in it, two runs cannot be mixed up."""
    return f"cache {cache.digest(step_key, result, cache_id)}"


def _failure(label: str, error: SandroomError) -> SandroomError:
    message, hint = f"{label}: {error.message}", error.hint
    if isinstance(error, FileError) and error.filename:  # in the step's room, not on the host
        is_generic = hint == error.default_hint and not isinstance(error, DiskFullError)
        return ImageError(message, "Check the step's paths." if is_generic else hint)
    error.message, error.args = message, (message,)
    return error


class Builder:
    """Builds images. Each step that is not cached runs in a room of its own."""

    def __init__(
        self,
        settings: Settings,
        factory: RoomFactory,
        admission: Admission,
        layers: Layers,
        store: RunStore,
        quota: StorageQuota,
    ) -> None:
        self._quota = quota
        self.images = Images(settings, layers)
        self._uploads = Uploads(layers.blob_store)
        self._settings = settings
        self._factory = factory
        self._admission = admission
        self._layers = layers
        self._store = store

    def job(self, tenant: Tenant, wall: str, limits: Limits, emit: Emit | None) -> Job:
        self._store.sweep_once()
        parts = self._settings, self._factory, self._layers, self._store
        return Job(*parts, tenant.name, tenant.policy, wall, limits, emit)

    @cached_property
    def _host_python(self) -> str:
        return find_interpreter(self._settings.python).name

    def _with_ids(self, tenant: str, step: AStep) -> AStep:
        """Replaces the names of images, since a name can come to mean another one."""
        if isinstance(step, model.CopyFrom):
            source = find_image(self._layers.catalog, tenant, step.image)
            return replace(step, image=image_id(source.contents))
        if isinstance(step, model.Run) and step.mounts:
            return replace(step, mounts=tuple(self._with_ids(tenant, m) for m in step.mounts))
        return step

    def _key(self, tenant: str, contents: Contents, step: Step, caches: Caches) -> str:
        step = self._with_ids(tenant, replace(step, label=""))
        python = self._host_python if contents.base is None else ""
        mounted = [caches.get(name) for name in cache_ids(step)]
        return f"step {cache.digest(_KEY_FORMAT, contents, python, step, *mounted)}"

    def _cached(self, tenant: str, key: str, step: Step, caches: Caches) -> Contents | None:
        """Returns a step's cached result, and updates `caches` as if it had run."""
        if not (record := self.images.cached(tenant, key)):
            return None
        left = {}
        for name in cache_ids(step):
            if not (saved := self.images.cached(tenant, _cache_key(key, record.contents, name))):
                return None
            left[name] = saved.contents
        caches.update(left)
        return record.contents

    def _skip_cached(
        self, tenant: str, contents: Contents, steps: Sequence[Step], caches: Caches
    ) -> tuple[Contents, int]:
        """Returns the contents after the leading cached steps, and how many those are."""
        for number, step in enumerate(steps):
            if isinstance(step, model.Configure):
                contents = _configure(contents, step)
                continue
            key = self._key(tenant, contents, step, caches)
            if not (result := self._cached(tenant, key, step, caches)):
                return contents, number
            contents = result
        return contents, len(steps)

    def _missing(self, tenant: str, steps: Sequence[Step]) -> tuple[str, ...]:
        parts = [part for step in steps for part in (step, *(getattr(step, "mounts", ()) or ()))]
        digests = dict.fromkeys(filter(None, (getattr(part, "upload", None) for part in parts)))
        return tuple(digest for digest in digests if not self._uploads.has(tenant, digest))

    async def _apply(
        self, job: Job, contents: Contents, step: Step, caches: Caches, rebuild: bool
    ) -> Contents:
        if isinstance(step, model.Configure):
            return _configure(contents, step)
        key = await self._layers.query(self._key, job.tenant, contents, step, caches)
        label = printable(without_logins(step.label or type(step).__name__.lower()))
        label = label if len(label) <= 200 else f"{label[:200]}…"
        async with self.images.lock(job.tenant, key, job.policy, job.wall, job.limits):
            if not rebuild and (result := self._cached(job.tenant, key, step, caches)):
                return result
            await self._admission.enter(job.tenant, job.policy)
            say(job.emit, label)
            started = time.monotonic()
            try:
                async with self._quota.adding(Tenant(job.tenant, job.policy), _STEP_ESTIMATE):
                    if isinstance(step, model.Run):
                        contents = await _run(job, contents, step, caches)
                    else:
                        contents = await _WORKERS[type(step)](job, contents, step)
            except SandroomError as error:
                raise _failure(label, error) from None
            finally:
                self._admission.leave(job.tenant)
            for name in cache_ids(step):
                if name in caches:  # unless another mount had the same target
                    await self.images.cache_result(
                        job.tenant, _cache_key(key, contents, name), caches[name]
                    )
            await self.images.cache_result(job.tenant, key, contents)
        if (seconds := time.monotonic() - started) >= 1:
            say(job.emit, f"  done in {seconds:.1f} s")
        return contents

    def _check_policy(self, tenant: str, policy: TenantPolicy, op: BuildImage) -> None:
        for step in op.steps:
            if isinstance(step, model.Install):
                policy.check_registries()
            elif isinstance(step, model.Run):  # which can do without the registries
                policy.check_network(replace(step.network, registries=False))
        if op.name is not None:
            names = {record.name for record in self.images.named(tenant)}
            policy.check_count("image", len(names - {model.image_name(op.name)}))

    async def build(self, owner: Tenant, op: BuildImage, emit: Emit | None) -> Built:
        layers = self._layers
        tenant, policy = owner
        if op.name is not None:
            model.check_image_name(op.name)
        wall = self._factory.linux_wall(owner, op.wall, "build an image")
        if policy:
            await layers.query(self._check_policy, tenant, policy, op)
        job = self.job(owner, wall, op.limits, emit)
        async with self.images.in_use():
            contents, done = await open_image(layers, tenant, op.base), 0
            earlier, mounted = op.caches, cache_ids(*op.steps)
            caches = {
                n: await open_image(layers, tenant, earlier[n]) for n in mounted if n in earlier
            }
            if not op.rebuild:
                contents, done = await layers.query(
                    self._skip_cached, tenant, contents, op.steps, caches
                )
            if missing := self._missing(tenant, op.steps[done:]):
                return Built(missing=missing)
            for number, step in enumerate(op.steps[done:], done):
                try:
                    contents = await self._apply(job, contents, step, caches, op.rebuild)
                except UploadMissing:  # another build of the tenant's has removed it
                    return Built(missing=self._missing(tenant, op.steps[number:]))
            await self._quota.check(owner)
            left = {n: (await self.images.save(tenant, it)).name for n, it in caches.items()}
            record = await self.images.save(tenant, contents, op.name)
            return Built(image=self.images.describe(record), caches=left)
