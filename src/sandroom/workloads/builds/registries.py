"""Opens the package registries, and whatever else it asks for, to a step's room."""

import copy
from contextlib import suppress

from msgspec import UNSET

from sandroom.api.errors import FileError, ForbiddenError
from sandroom.api.images import Contents, ImageSources
from sandroom.api.rules import Rule
from sandroom.api.specs import Network
from sandroom.network.registries import Registries, public_sources
from sandroom.rooms.doors.proxy import host_registries
from sandroom.rooms.features.files import parse_listing
from sandroom.workloads.builds.build_container import BuildContainer, Job, build_container

_LISTS = ("/etc/apt/sources.list", "/etc/apk/repositories")
_FOLDERS = ("/etc/apt/sources.list.d", "/etc/apt/mirrors")
_MAX_FILES, _MAX_BYTES = 64, 1 << 16


async def _npm_registry(container: BuildContainer) -> str:
    return await container.try_run("npm", "config", "get", "registry") or ""


async def _system_sources(job: Job, base: tuple[str, ...], *, with_npm: bool) -> str:
    """Reads the package sources of the base image.

    Later layers are left out, or a package could open a door for the next step.
    """
    async with build_container(job, Contents(base=base)) as container:
        paths, texts = [*_LISTS], []
        for folder in _FOLDERS:
            with suppress(FileError):
                listing = parse_listing(
                    await container.call("list", folder, 0, limit=1 << 20), folder
                )
                paths += [e.path for e in listing if e.name.endswith((".list", ".sources"))]
        for path in paths[:_MAX_FILES]:
            with suppress(FileError):
                texts.append(await container.call("read", path, 0, _MAX_BYTES, limit=_MAX_BYTES))
        if with_npm:
            texts.append((await _npm_registry(container)).encode())
    return b"\n".join(texts).decode(errors="replace")


def _is_granted(job: Job, rule: Rule) -> bool:
    try:
        if job.policy and rule.ports:
            job.policy.check_rule(f"GET,HEAD {rule.host}:{min(rule.ports)}")
    except ForbiddenError:
        return False
    return True


async def known_registries(*, anonymous: bool = False) -> Registries:
    return copy.deepcopy(await host_registries(anonymous=anonymous))


async def open_network(
    container: BuildContainer,
    network: Network,
    registries: Registries | None = None,
    *,
    image_sources: ImageSources = UNSET,
) -> None:
    job = container.job
    may_use = network.registries and (not job.policy or job.policy.registries)
    if job.settings.offline or not may_use:
        registries = Registries()
    elif registries is None:
        registries = await known_registries(anonymous=network.registries is not True)
        named, base = "", container.contents.base
        needs_npm = "npm_config_registry" not in registries.env  # the host has no npm to ask
        if base and image_sources != "none":
            named = await _system_sources(job, base, with_npm=needs_npm and image_sources == "base")
        if needs_npm and image_sources is UNSET:
            named += "\n" + await _npm_registry(container)
        registries.allow_public([rule for rule in public_sources(named) if _is_granted(job, rule)])
    if registries.rules or registries.env or network.allow:
        container.room.audit.record(
            "network.set", allow=network.allow, registries=network.registries
        )
        await container.opened.network.set_network(network, registries)
