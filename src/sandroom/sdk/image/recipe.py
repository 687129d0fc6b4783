"""A recipe for what rooms start from."""

import copy
import os
from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

from msgspec.structs import replace

from sandroom.api import images as model
from sandroom.api.errors import InvalidRequestError
from sandroom.api.images import AnyStep, ImageInfo
from sandroom.api.limits import Limits
from sandroom.api.operations import images as ops
from sandroom.api.specs import Network, checked, path_text
from sandroom.images.references import parse_reference
from sandroom.sdk.host_paths import StrPath, host_errors, host_path
from sandroom.sdk.image.session import BuildSession
from sandroom.sdk.transport.link import Link, finish
from sandroom.sdk.transport.routing import call_now, link_for
from sandroom.sdk.transport.uploads import Blob

S = TypeVar("S", bound=model.Step)
Packages = str | Sequence[str]
_Base = Callable[[BuildSession], Awaitable[ImageInfo]]
# A step that needs the caller's files. It is called at build time, and blocks to read them.
_WithFiles = Callable[[], tuple[AnyStep, Blob]]
_PYTHON_ARCHIVES = (".whl", ".tar.gz", ".zip")


def _step(kind: type[S], **fields: object) -> S:
    return checked(f"argument of .{kind.__name__.lower()}()", fields, kind)


def _absolute(path: StrPath) -> Path:
    if not path_text(path):
        raise InvalidRequestError("The host path is empty.", 'Use "." for this folder.')
    return Path(os.path.abspath(os.path.expanduser(host_path(path))))


def _flatten(packages: Sequence[Any]) -> list[Any]:
    flat: list[Any] = []
    for each in packages:
        flat += each if isinstance(each, list | tuple) else [each]
    return flat


def _is_local(package: object) -> bool:
    if not isinstance(package, str):
        return isinstance(package, os.PathLike)
    return "://" not in package and (
        package.startswith((".", "/", "~")) or package.endswith(_PYTHON_ARCHIVES)
    )


def _with_registries(network: Network | None) -> Network:
    rules = checked("network", network or Network(), Network)
    return replace(rules, registries=rules.registries or True)


class Image:
    """A recipe for the software that rooms start with.

    Use an image when rooms need the same software each time, and pass it as `Room(image=...)`. Each
    method that adds a step returns a new `Image`, so calls can be chained. Nothing is built until a
    room needs it, or you call `build`. Steps run in rooms, and each is cached by its content and by
    all that comes before it.

    Args:
        base: The name or id of a stored image to start from. The default is the host's system.
    """

    def __init__(self, base: str = model.HOST) -> None:
        self._base: str | _Base = checked("base image", base, str)
        self._steps: tuple[AnyStep | _WithFiles, ...] = ()

    @classmethod
    def _from(cls, base: _Base) -> Self:
        image = cls()
        image._base = base
        return image

    @classmethod
    def from_registry(
        cls, reference: str, *, username: str | None = None, password: str | None = None
    ) -> Self:
        """Returns a recipe that starts from an image in a registry.

        A tag is looked up once, and again only by `build(rebuild=True)`.

        Args:
            reference: The image, such as `"python:3.12"`. One that names no registry is on Docker
                Hub.
            username, password: A login for the registry.
        """
        parse_reference(checked("reference", reference, str))
        login = None
        if username is not None or password is not None:
            login = checked("login", {"username": username, "password": password}, ops.Login)
        return cls._from(lambda session: session.pull(reference, login))

    @classmethod
    def from_oci(cls, path: StrPath, *, tag: str | None = None) -> Self:
        """Returns a recipe that starts from an image on the host's disk.

        Args:
            path: An OCI layout, an archive of one, or an archive from `docker save`.
            tag: Which image to take, if there are several.
        """
        source = _absolute(path)
        checked("tag", tag or "", str)

        async def base(session: BuildSession) -> ImageInfo:
            from sandroom.sdk.image.archives import read_image

            found = await session.link.offload(
                read_image, source, tag, await session.architecture()
            )
            session.offer(found.blobs)
            return await session.make(found.request)

        return cls._from(base)

    @classmethod
    def from_dockerfile(
        cls,
        path: StrPath = ".",
        *,
        context: StrPath | None = None,
        target: str | None = None,
        args: Mapping[str, str] | None = None,
        network: Network | None = None,
    ) -> Self:
        """Returns a recipe that starts by building a Dockerfile.

        Args:
            path: The Dockerfile, or the folder that has it.
            context: The folder that `COPY` reads from. The default is the Dockerfile's.
            target: The stage to stop after. The default is the last.
            args: Values for its `ARG` instructions.
            network: Where its `RUN` steps may connect, beside the package registries.
        """
        file = _absolute(path)
        file = file / "Dockerfile" if file.is_dir() else file
        folder = file.parent if context is None else _absolute(context)
        values = checked(
            "args", dict(args) if isinstance(args, Mapping) else args or {}, dict[str, str]
        )
        rules = _with_registries(network)
        checked("target", target or "", str)

        async def base(session: BuildSession) -> ImageInfo:
            from sandroom.sdk.image.dockerfile import Build

            build = await session.link.offload(Build, file, folder, values, rules)
            build.check_args()
            return await build.run(session, target)

        return cls._from(base)

    def _with_step(self, step: AnyStep | _WithFiles) -> Self:
        image = copy.copy(self)
        image._steps = (*self._steps, step)
        return image

    def _install(
        self, kind: type[model.Npm | model.Conda | model.Apt], packages: Sequence[Any]
    ) -> Self:
        step = _step(kind, packages=_flatten(packages))
        label = " ".join([kind.__name__.lower(), *step.packages])
        return self._with_step(replace(step, label=label)) if step.packages else self

    def pip(self, *packages: Packages | StrPath, requirements: StrPath | None = None) -> Self:
        """Adds a step that installs Python packages for the image's `python3`.

        Args:
            packages: Names as for pip, or wheels, archives or folders on the host.
            requirements: A requirements file on the host.
        """
        names, sources = [], {}
        for number, package in enumerate(_flatten(packages)):
            if _is_local(package):
                sources[f"{number}/"] = path = _absolute(package)
                package = f"{model.FILES}/{number}/{'' if path.is_dir() else path.name}"
            names.append(package)
        step = _step(model.Pip, packages=names)
        shown = [str(package) for package in _flatten(packages)]
        if requirements is not None:
            shown.append(f"-r {requirements}")
            sources[""] = path = _absolute(requirements)
            step = replace(step, requirements=f"{model.FILES}/{path.name}")
        step = replace(step, label=" ".join(["pip", *shown]))

        def with_files() -> tuple[AnyStep, Blob]:
            from sandroom.sdk.image.files import items_at, pack

            items = [item for prefix, path in sources.items() for item in items_at(path, prefix)]
            blob = pack("A local package", items)
            return replace(step, upload=blob.digest), blob

        if not shown:
            return self
        return self._with_step(with_files if sources else step)

    def npm(self, *packages: Packages) -> Self:
        """Adds a step that installs npm packages in `/opt/npm`.

        Their programs are on `PATH`, and any script can import them.

        Args:
            packages: Names as for `npm install`.
        """
        return self._install(model.Npm, packages)

    def conda(self, *packages: Packages) -> Self:
        """Adds a step that installs conda-forge packages in `/opt/conda`. It needs no root.

        Their programs come first on `PATH`.

        Args:
            packages: Names as for `conda install`.
        """
        return self._install(model.Conda, packages)

    def apt(self, *packages: Packages) -> Self:
        """Adds a step that installs system packages with apt.

        Args:
            packages: Names as for `apt-get install`.
        """
        return self._install(model.Apt, packages)

    def copy(
        self,
        source: StrPath,
        target: StrPath | None = None,
        *,
        user: str | None = None,
        mode: int | None = None,
    ) -> Self:
        """Adds a step that copies a file or folder from the host.

        Args:
            source: The path on the host.
            target: The path in the image. The default is its own name, in the working folder.
            user: Who owns the copy. The default is the image's user.
            mode: The permission bits of the copy, such as `0o755`. The default is the source's.
        """
        path = _absolute(source)
        where = path.name if target is None else path_text(target)
        fields = {"target": where, "owner": user or "", "mode": mode, "upload": "0" * 64}
        step = _step(model.Copy, label=f"copy {source} to {where}", **fields)

        def with_files() -> tuple[AnyStep, Blob]:
            from sandroom.sdk.image.files import items_at, pack

            blob = pack(str(path), items_at(path))
            placed = f"{where}/" if path.is_dir() else where
            return replace(step, upload=blob.digest, target=placed), blob

        return self._with_step(with_files)

    def run(
        self,
        command: str | Sequence[str],
        *,
        user: str | None = None,
        network: Network | None = None,
    ) -> Self:
        """Adds a step that runs a command.

        Args:
            command: A string, which the shell runs, or a list of a program and its arguments.
            user: Who runs it, such as `"root"`. The default is the image's user.
            network: Where it may connect, beside the package registries.
        """
        step = _step(model.Run, command=command, user=user or "", network=_with_registries(network))
        shown = command if isinstance(command, str) else " ".join(command)
        return self._with_step(replace(step, label=" ".join(["run", *shown[:400].split()])))

    def env(self, variables: Mapping[str, str] | None = None, /, **more: str) -> Self:
        """Sets environment variables for later steps and for rooms.

        A value can extend the variable's earlier value, as in `PATH="/opt/bin:$PATH"`.

        Args:
            variables, more: The variables, as a dict or as keyword arguments.
        """
        stated = dict(variables) if isinstance(variables, Mapping) else variables or {}
        env = checked("variables", stated, dict[str, str]) | more
        return self._with_step(_step(model.Configure, env=env, extends=True))

    def user(self, name: str | int) -> Self:
        """Sets the user of later steps and of rooms.

        Args:
            name: A user's name or id, optionally followed by `:GROUP`.
        """
        return self._with_step(
            _step(model.Configure, user=str(name) if type(name) is int else name)
        )

    def workdir(self, path: StrPath) -> Self:
        """Sets the working folder, where commands and relative paths start.

        Args:
            path: The folder. If it is new, it is made, and the image's user owns it.
        """
        return self._with_step(_step(model.Workdir, label=f"workdir {path}", path=path_text(path)))

    async def _make(self, session: BuildSession, name: str | None = None) -> ImageInfo:
        steps = []
        for step in self._steps:
            if callable(step):
                with host_errors():
                    step, blob = await session.link.offload(step)
                session.offer([blob])
            steps.append(step)
        if isinstance(self._base, str):
            return await session.build(self._base, steps, name)
        base = await self._base(session)
        return await session.build(base.id, steps, name) if steps or name else base

    async def _build_for(self, link: Link, wall: str | None) -> str:
        """Builds the image for a room. Steps run the image's code, so they get that room's wall."""
        return (await self._make(BuildSession(link, wall=wall))).id

    def build(
        self,
        name: str | None = None,
        *,
        rebuild: bool = False,
        limits: Limits | None = None,
        wall: str | None = None,
        client: object = None,
    ) -> ImageInfo:
        """Builds the image now, and returns its `ImageInfo`.

        Args:
            name: A name to store it under, for `Room(image=name)`. An image with no name lasts
                until the next `prune`.
            rebuild: Whether to run every step and pull every base image again.
            limits: What each step may use. The defaults include 4 GiB of memory and an hour.
            wall: The wall behind which the steps run.
            client: The server to use, from `connect`. The default is the server in `SANDROOM_URL`,
                or else this process.

        Raises:
            ImageError: A step failed, or a base image cannot be had.
        """
        if name is not None:
            model.check_image_name(checked("image name", name, str))
        session = BuildSession(link_for(client, blocks=True), rebuild, limits, wall)
        return finish(self._make(session, name))

    @staticmethod
    def stored(*, client: object = None) -> list[ImageInfo]:
        """Returns the stored images that have a name.

        Args:
            client: The server to use, from `connect`. The default is the server in `SANDROOM_URL`,
                or else this process.
        """
        return call_now(client, ops.ListImages())

    @staticmethod
    def remove(image: str, *, client: object = None) -> None:
        """Removes a stored image. Rooms and snapshots that were made from it keep working.

        Args:
            image: The image's name or id.
            client: The server to use, from `connect`. The default is the server in `SANDROOM_URL`,
                or else this process.
        """
        call_now(client, ops.RemoveImage(image=image))

    @staticmethod
    def prune(*, client: object = None) -> ops.Pruned:
        """Removes cached steps and pulls, images with no name, and unused package layers.

        It returns a `Pruned`, which counts what was removed.

        Args:
            client: The server to use, from `connect`. The default is the server in `SANDROOM_URL`,
                or else this process.
        """
        return call_now(client, ops.PruneImages())
