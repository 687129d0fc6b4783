"""Each agent's image. Its Dockerfile, which is a link into images/, is the only recipe."""

import functools
import re
from pathlib import Path
from typing import NamedTuple

from sandroom.api.agents import AgentName
from sandroom.api.images import AnyStep, Conda, Configure, Contents, Run
from sandroom.api.operations.images import BuildImage
from sandroom.api.specs import WORKSPACE
from sandroom.api.tenants import Tenant
from sandroom.images.dockerfile import syntax
from sandroom.rooms.snapshots.images import open_image
from sandroom.storage.cache import image_id
from sandroom.workloads.agents.adapter import AgentAdapter
from sandroom.workloads.agents.claude_code import ClaudeCode
from sandroom.workloads.agents.codex import Codex
from sandroom.workloads.agents.opencode import OpenCode
from sandroom.workloads.builds.build_container import Job, build_container
from sandroom.workloads.builds.builder import Builder

ADAPTERS: dict[AgentName, type[AgentAdapter]] = {
    "claude-code": ClaudeCode,
    "codex": Codex,
    "opencode": OpenCode,
}
# For each program: a command that succeeds if the image's will do, and conda-forge's package.
_PROGRAMS = {
    "git": ("git --version", "git"),
    "node": ("command -v npm && node --version | grep -E '^v(1[89]|[2-9][0-9])'", "nodejs=22"),
    "rg": ("rg --version", "ripgrep"),
}
_REMEMBERED = 1024


class Recipe(NamedTuple):
    version: str
    install: str
    env: dict[str, str]


@functools.cache
def recipe(name: AgentName) -> Recipe:
    file = Path(__file__).with_name(f"{name}.Dockerfile")
    _, run, env = syntax.parse(file.read_bytes(), file.name).stages[0]
    (version,) = re.findall(r"\w@(\d\S*)", run.text)
    variable, value = env.text.split("=", 1)
    return Recipe(version, run.text, {variable: value})


async def _missing_packages(job: Job, base: Contents, programs: tuple[str, ...]) -> list[str]:
    async with build_container(job, base) as container:
        wanted = (_PROGRAMS[program] for program in programs)
        return [
            package for check, package in wanted if not await container.try_run("sh", "-c", check)
        ]


async def _steps(job: Job, name: AgentName, base: Contents) -> list[AnyStep]:
    """Returns the same steps as the agent's Dockerfile has, so that the two share a cache."""
    version, install, env = recipe(name)
    steps: list[AnyStep] = [Configure(env={"PATH": "$PATH"}, extends=True)]
    if packages := await _missing_packages(job, base, ADAPTERS[name].programs):
        label = f"installing {', '.join(packages)} from conda-forge"
        steps.append(Conda(label=label, packages=tuple(packages)))
    label = f"installing {name} {version} (once; later agents reuse it)"
    folder = WORKSPACE if base.base is None else "/"
    steps.append(Run(label=label, command=("/bin/sh", "-c", install), user="root", cwd=folder))
    return [*steps, Configure(env=env, extends=True)]


class AgentImages:
    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._built: dict[tuple[str, str, str], str] = {}

    async def ready(self, job: Job, name: AgentName, base: str) -> str:
        """Builds the image if need be, and returns its id. Call it inside `blob_store.in_use`."""
        builder = self._builder
        contents = await open_image(job.layers, job.tenant, base)
        key = (job.tenant, name, image_id(contents))
        if key in self._built and await builder.images.find_by_id(job.tenant, self._built[key]):
            return self._built[key]
        op = BuildImage(base=base, wall=job.wall, steps=tuple(await _steps(job, name, contents)))
        image = (await builder.build(Tenant(job.tenant, job.policy), op, job.emit)).image
        assert image, "no step needs an upload"
        if len(self._built) >= _REMEMBERED:
            self._built.clear()
        self._built[key] = image.id
        return image.id
