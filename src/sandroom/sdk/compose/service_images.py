"""Finds, pulls or builds the images of a project's services, side by side."""

from collections.abc import Callable, Coroutine, Mapping
from functools import partial
from typing import Any

import msgspec
from msgspec.structs import replace

from sandroom.api.compose import Project, Service
from sandroom.api.errors import (
    InvalidRequestError,
    UnsupportedError,
    naming,
    suggestion,
)
from sandroom.api.images import HOST, ImageInfo, image_name
from sandroom.api.operations.images import GetImage
from sandroom.api.specs import Network
from sandroom.api.threads import run_in_own_loop, run_together
from sandroom.images.oci import is_native
from sandroom.sdk.image.recipe import Image
from sandroom.sdk.image.session import BuildSession
from sandroom.sdk.transport.link import Link


class ServiceImages:
    """`given` has the images that take the place of a service's own `image` or `build`."""

    def __init__(
        self,
        project: Project,
        given: Mapping[str, Image | str],
        *,
        wall: str | None,
        network: Network | None,
        rebuild: bool,
    ) -> None:
        for name in given.keys() - project.services.keys():
            hint = suggestion(name, project.services)
            raise InvalidRequestError(f"images= names {name!r:.80}, which is no service.", hint)
        if not all(isinstance(image, Image | str) for image in given.values()):
            raise InvalidRequestError("Each of images= is an Image, or a stored one's name.")
        self._project = project
        self._given = given
        self._wall = wall
        self._network = network
        self._rebuild = rebuild

    def _source_of(self, service: Service) -> Service:
        """A service can name the image that another one builds."""
        if not service.build:
            for other in self._project.services.values():
                if other.build and image_name(other.image) == image_name(service.image):
                    return other
        return service

    async def _make(self, link: Link, service: Service) -> ImageInfo:
        pulls_anew = service.pull_policy == "always" and not service.build
        session = BuildSession(link, self._rebuild or pulls_anew, wall=self._wall)
        if service.build:
            from sandroom.sdk.compose.images import image_from_build

            return await image_from_build(service.build, self._network)._make(session)
        if service.pull_policy == "never":
            return await link.call(GetImage(image=service.image))
        return await (session.pull if pulls_anew else session.find)(service.image)

    async def _image_of(self, name: str, service: Service, link: Link) -> str:
        with naming(f"Service {name}"):
            if isinstance(given := self._given.get(name), Image):
                return await given._build_for(link, self._wall)
            image = await self._make(link, service)
            if service.platform and not is_native(service.platform, image.architecture):
                raise UnsupportedError(
                    f"It is for {service.platform:.80}, and rooms are linux/{image.architecture}.",
                    "Run it on such a machine, or leave `platform` out.",
                )
            return image.id

    async def resolved(self, link: Link, *, blocks: bool) -> Project:
        """Gives the project with a stored image for each service, and no builds.

        `link` must not block, since several calls are under way at once. With `blocks`, this does.
        """
        images: dict[str, str] = {}
        works: dict[object, Callable[[Link], Coroutine[Any, Any, str]]] = {}
        keys: dict[str, object] = {}  # services with the same image share one piece of work
        for name, service in self._project.services.items():
            given, source = self._given.get(name), self._source_of(service)
            if isinstance(given, str):
                images[name] = given
            elif not (given or source.build) and source.image == HOST:
                images[name] = HOST
            else:
                origin = source.build or source.image, source.pull_policy, source.platform
                keys[name] = given or msgspec.json.encode(origin)
                works.setdefault(keys[name], partial(self._image_of, name, source))
        if not blocks:
            made = await run_together(work(link) for work in works.values())
        elif len(works) > 1:
            made = run_in_own_loop(run_together(work(link) for work in works.values()))
        else:
            made = [await work(link.sync) for work in works.values()]
        by_key = dict(zip(works, made, strict=True))
        images |= {name: by_key[key] for name, key in keys.items()}
        # The x- keys are for the caller's adapters, and can hold anything that YAML can.
        services = {
            name: replace(service, image=images[name], build=None, extensions={})
            for name, service in self._project.services.items()
        }
        return replace(self._project, services=services, extensions={})
