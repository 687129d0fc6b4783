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

    It starts from the host's system or from the stored image `base`, and each step returns a new
    Image. Nothing is built until a room needs it, or `build` is called. Steps run in rooms, and are
    cached by their content and by all that comes before them.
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
        """Starts from an image in a registry, which by default is Docker Hub.

        A tag is looked up once, and again only by `build(rebuild=True)`.
        """
        parse_reference(checked("reference", reference, str))
        login = None
        if username is not None or password is not None:
            login = checked("login", {"username": username, "password": password}, ops.Login)
        return cls._from(lambda session: session.pull(reference, login))

    @classmethod
    def from_oci(cls, path: StrPath, *, tag: str | None = None) -> Self:
        """Starts from an OCI layout, an archive of one, or an archive from `docker save`.

        `tag` picks one image if there are several.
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
        """Starts from a Dockerfile.

        `path` is the file or its folder, which is the default context.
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
        """Installs packages for the image's python3.

        A package can also be a wheel, an archive or a folder on the host.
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
        """Installs packages in /opt/npm.

        Their programs are on PATH, and any script can import them.
        """
        return self._install(model.Npm, packages)

    def conda(self, *packages: Packages) -> Self:
        """Installs conda-forge packages in /opt/conda, which comes first on PATH.

        It needs no root.
        """
        return self._install(model.Conda, packages)

    def apt(self, *packages: Packages) -> Self:
        """Installs system packages with apt."""
        return self._install(model.Apt, packages)

    def copy(
        self,
        source: StrPath,
        target: StrPath | None = None,
        *,
        user: str | None = None,
        mode: int | None = None,
    ) -> Self:
        """Copies a host file or folder, by default to its own name in the working folder.

        `user` owns the copy. The default is the image's user.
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
        """Runs a command: a str in the shell, or a list as argv.

        It can reach the package registries, and what `network` allows.
        """
        step = _step(model.Run, command=command, user=user or "", network=_with_registries(network))
        shown = command if isinstance(command, str) else " ".join(command)
        return self._with_step(replace(step, label=" ".join(["run", *shown[:400].split()])))

    def env(self, variables: Mapping[str, str] | None = None, /, **more: str) -> Self:
        """Sets variables for later steps and for rooms.

        A value can extend the variable's earlier value, as in PATH="/opt/bin:$PATH".
        """
        stated = dict(variables) if isinstance(variables, Mapping) else variables or {}
        env = checked("variables", stated, dict[str, str]) | more
        return self._with_step(_step(model.Configure, env=env, extends=True))

    def user(self, name: str | int) -> Self:
        """Sets the user of later steps and of rooms: NAME or UID, with an optional :GROUP."""
        return self._with_step(
            _step(model.Configure, user=str(name) if type(name) is int else name)
        )

    def workdir(self, path: StrPath) -> Self:
        """Sets the folder where commands and relative paths start.

        If the folder is new, the image's user owns it.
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
        """Builds it now. With a name, it is stored for `Room(image=name)`, and outlasts a prune.

        `rebuild` runs every step and pull anew. `limits` and `wall` are for each step's room.
        """
        if name is not None:
            model.check_image_name(checked("image name", name, str))
        session = BuildSession(link_for(client, blocks=True), rebuild, limits, wall)
        return finish(self._make(session, name))

    @staticmethod
    def stored(*, client: object = None) -> list[ImageInfo]:
        """Lists the images that have a name."""
        return call_now(client, ops.ListImages())

    @staticmethod
    def remove(image: str, *, client: object = None) -> None:
        """Removes an image by name or id.

        Rooms and snapshots that were made from it keep working.
        """
        call_now(client, ops.RemoveImage(image=image))

    @staticmethod
    def prune(*, client: object = None) -> ops.Pruned:
        """Removes cached steps and pulls, images with no name, and unused package layers."""
        return call_now(client, ops.PruneImages())
