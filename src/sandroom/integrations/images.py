"""Images as a framework names them, which is as `docker run` does."""

from sandroom.sdk.image.recipe import Image


def stored_or_pulled(name: str) -> Image:
    """The stored image of that name, or else a registry's."""
    return Image._from(lambda session: session.find(name))
