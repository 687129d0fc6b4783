"""Opens the package registries, and whatever else it asks for, to a step's room."""

import copy
from contextlib import suppress

from sandroom.egress.registries import Registries, public_sources
from sandroom.engine.building.workshop import Job, Workshop, workshop
from sandroom.engine.files import parse_listing
from sandroom.engine.proxy_door import ProxyDoor, host_registries
from sandroom.model.errors import FileError, ForbiddenError
from sandroom.model.images import Contents
from sandroom.model.rules import Rule
from sandroom.model.specs import Network

_LISTS = ("/etc/apt/sources.list", "/etc/apk/repositories")
_FOLDERS = ("/etc/apt/sources.list.d", "/etc/apt/mirrors")
_MOST_FILES, _MOST_BYTES = 64, 1 << 16


async def _system_sources(job: Job, base: tuple[str, ...]) -> str:
    """From the base alone, or a package could open a door for the next step."""
    async with workshop(job, Contents(base=base)) as shop:
        paths, texts = [*_LISTS], []
        for folder in _FOLDERS:
            with suppress(FileError):
                listing = parse_listing(await shop.call("list", folder, 0, limit=1 << 20), folder)
                paths += [e.path for e in listing if e.name.endswith((".list", ".sources"))]
        for path in paths[:_MOST_FILES]:
            with suppress(FileError):
                texts.append(await shop.call("read", path, 0, _MOST_BYTES, limit=_MOST_BYTES))
    return b"\n".join(texts).decode(errors="replace")


def _is_granted(job: Job, rule: Rule) -> bool:
    try:
        if job.terms and rule.ports:
            job.terms.check_rule(f"GET,HEAD {rule.host}:{min(rule.ports)}")
    except ForbiddenError:
        return False
    return True


async def known_registries(job: Job) -> Registries:
    return copy.deepcopy(await host_registries())


async def open_network(
    shop: Workshop, network: Network, registries: Registries | None = None
) -> None:
    job = shop.job
    may_use = network.registries and (not job.terms or job.terms.registries)
    if job.engine.settings.offline or not may_use:
        registries = Registries()
    elif registries is None:
        registries = await known_registries(job)
        named = await _system_sources(job, shop.contents.base) if shop.contents.base else ""
        if "npm_config_registry" not in registries.env:  # the host has no npm to ask
            named += "\n" + (await shop.ask("npm", "config", "get", "registry") or "")
        registries.rules += [rule for rule in public_sources(named) if _is_granted(job, rule)]
    if registries.rules or registries.env or network.allow:
        shop.room.audit.record("network.set", allow=network.allow, registries=network.registries)
        await shop.room.part(ProxyDoor).set_network(network, registries)
