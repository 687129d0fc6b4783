"""Operations on images. Those that take long send their progress as stderr."""

from typing import Annotated

from msgspec import Meta, Struct

from sandroom.api.images import (
    HOST,
    MAX_BASE_LAYERS,
    MAX_LAYERS,
    AnyStep,
    Digest,
    ImageConfig,
    ImageInfo,
)
from sandroom.api.limits import Limits
from sandroom.api.operations.base import Operation


class Built(Struct, frozen=True, kw_only=True):
    """The image, or else the uploads to send before asking again."""

    image: ImageInfo | None = None
    missing: tuple[Digest, ...] = ()
    caches: dict[str, str] = {}  # those that the steps mounted, as in BuildImage


class Pruned(Struct, frozen=True, kw_only=True):
    """What a prune removed.

    Attributes:
        steps: The number of cached build steps.
        package_layers: The number of package layers.
        bytes: The size of the image layers' archives.
    """

    steps: int
    package_layers: int
    bytes: int


class Layer(Struct, frozen=True, forbid_unknown_fields=True):
    """A tar archive, which may be compressed with gzip or zstd."""

    upload: Digest
    uncompressed: Digest


class Login(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """For one pull. It is never stored."""

    username: str
    password: str
    identity_token: str = ""  # an OAuth 2 refresh token, which is used in place of the password

    def __repr__(self) -> str:
        return f"Login({self.username!r}, <hidden>)"

    def __rich_repr__(self) -> list[tuple[str, object]]:  # msgspec's would show the password
        return [("username", self.username)]


class BuildImage(Operation[Built], frozen=True, kw_only=True):
    """Apply steps to an image, each in a room unless it is cached, and perhaps name the result."""

    scope, route = "images", "POST /api/images"
    starts_room = True
    base: str = HOST  # or "scratch", or an image's name or id
    steps: Annotated[tuple[AnyStep, ...], Meta(max_length=MAX_LAYERS)] = ()
    name: str | None = None
    rebuild: bool = False
    limits: Limits = Limits()  # for each step's room
    wall: str | None = None  # the same
    # By the id of a cache mount, the image in which an earlier stage's `Built` left its contents.
    caches: dict[str, str] = {}  # noqa: RUF012


class PullImage(Operation[ImageInfo], frozen=True, kw_only=True):
    """Get an image from an OCI registry, unless that reference was pulled before.

    If the registry refuses, and a login might help, the error's `refused` is the full reference.
    `fallback` says that the name was first looked for among the stored images. It is then not
    pulled from Docker Hub if it looks like a misspelling of one that was built here.
    """

    scope, route = "images", "POST /api/images/pull"
    reference: str
    login: Login | None = None
    refresh: bool = False
    fallback: bool = False


class ImportImage(Operation[Built], frozen=True, kw_only=True):
    """Make an image of uploaded OCI layers, lowest first."""

    scope, route = "images", "POST /api/images/import"
    layers: Annotated[tuple[Layer, ...], Meta(max_length=MAX_BASE_LAYERS)]
    config: ImageConfig = ImageConfig()


class GetImage(Operation[ImageInfo], frozen=True, kw_only=True):
    """Describe an image, by name or id."""

    scope, route = "images", "GET /api/images/{image}"
    image: str


class ListImages(Operation[list[ImageInfo]], frozen=True, kw_only=True):
    """List the images that have a name."""

    scope, route = "images", "GET /api/images"
    is_paged = True


class RemoveImage(Operation[None], frozen=True, kw_only=True):
    """Remove a name, or every name of an id. Rooms and snapshots made from the image go on."""

    scope, route = "images", "DELETE /api/images/{image}"
    image: str


class PruneImages(Operation[Pruned], frozen=True, kw_only=True):
    """Remove cached steps and pulls, images with no name, and package layers that no room uses."""

    scope, route = "images", "POST /api/images/prune"
    frees_space = True
