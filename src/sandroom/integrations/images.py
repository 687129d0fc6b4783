"""Images as a framework names them, which is as `docker run` does."""

from sandroom.api.errors import NotFoundError
from sandroom.api.images import ImageInfo, is_image_id
from sandroom.api.operations.images import GetImage
from sandroom.sdk.image.recipe import Image
from sandroom.sdk.image.session import BuildSession


def stored_or_pulled(name: str, reference: str | None = None) -> Image:
    """The stored image of that name, or else a registry's. `reference` is its name there."""

    async def find(session: BuildSession) -> ImageInfo:
        try:
            return await session.link.call(GetImage(image=name))
        except NotFoundError:
            if is_image_id(name):
                raise
        return await session.pull(reference or name)

    return Image._from(find)
