"""What a room starts from, and how an image is made."""

import re
from typing import Annotated, Literal

from msgspec import Meta, Struct

from sandroom.model.errors import InvalidRequestError

Digest = Annotated[str, Meta(pattern=r"^[0-9a-f]{64}\Z")]  # SHA-256 of an uncompressed layer
Text = Annotated[str, Meta(pattern=r"^[^\x00]*\Z", max_length=131072)]
MAX_BASE_LAYERS = 128
MAX_LAYERS = 1024
_NAME = re.compile(r"[a-z0-9][a-z0-9._/:@-]{0,254}")


class ImageConfig(Struct, frozen=True, kw_only=True, omit_defaults=True):
    env: dict[Text, Text] = {}
    user: Text = ""  # NAME or UID, with an optional :GROUP
    workdir: Text = ""
    shell: tuple[Text, ...] = ()  # for a Dockerfile's RUN
    entrypoint: tuple[Text, ...] = ()  # kept, and never run
    cmd: tuple[Text, ...] = ()


class Contents(Struct, frozen=True, kw_only=True):
    """A room's files and defaults. It is stored, in format 1 of images and of snapshots."""

    # The layers of a whole root. None stands for the host's system.
    base: Annotated[tuple[Digest, ...], Meta(max_length=MAX_BASE_LAYERS)] | None = None
    layers: Annotated[tuple[Digest, ...], Meta(max_length=MAX_LAYERS)] = ()  # made in rooms
    changes_usr: bool = False  # of the host's system
    python: str = ""  # the host's, such as "python3.11", once there are layers over its system
    config: ImageConfig = ImageConfig()

    @property
    def blobs(self) -> tuple[str, ...]:
        return (*(self.base or ()), *self.layers)


class ImageInfo(Struct, frozen=True, kw_only=True):
    name: str
    id: str  # the same for the same contents
    created: float
    size: int
    base: Literal["host", "own"]
    config: ImageConfig


def check_image_name(name: str) -> None:
    if not _NAME.fullmatch(name):
        raise InvalidRequestError(
            f"{name!r:.80} cannot name an image.", 'Use lower case, as in "reports:v2".'
        )
