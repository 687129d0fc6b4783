"""The image that a service's `build` describes."""

from pathlib import Path

from sandroom.api.compose import ServiceBuild
from sandroom.api.images import ImageInfo
from sandroom.api.specs import Network
from sandroom.sdk.image.dockerfile import Build
from sandroom.sdk.image.recipe import Image
from sandroom.sdk.image.session import BuildSession


def image_from_build(build: ServiceBuild, network: Network | None = None) -> Image:
    """As in Compose, an argument that no ARG declares is no error: services often share theirs."""
    context = Path(build.context)
    path = Path(build.dockerfile) if build.dockerfile else context / "dockerfile_inline"
    inline = None if build.dockerfile else build.dockerfile_inline

    async def base(session: BuildSession) -> ImageInfo:
        rules = network or Network()
        dockerfile = await session.link.offload(
            Build, path, context, build.args, rules, inline, is_trusted=False
        )
        return await dockerfile.run(session, build.target or None)

    return Image._from(base)
