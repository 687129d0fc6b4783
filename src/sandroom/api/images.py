"""What a room starts from, and how an image is made."""

import posixpath
import re
from typing import Annotated, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

from sandroom.api.errors import InvalidRequestError
from sandroom.api.specs import Network, check_environment

Digest = Annotated[str, Meta(pattern=r"^[0-9a-f]{64}\Z")]  # SHA-256 of an uncompressed layer
CAPTURE = "cap-"  # begins the name of a captured layer, which is a folder and has no digest
LayerName = Annotated[str, Meta(pattern=rf"^([0-9a-f]{{64}}|{CAPTURE}[0-9a-f]{{24}})\Z")]
MAX_TEXT = 131072
Text = Annotated[str, Meta(pattern=r"^[^\x00]*\Z", max_length=MAX_TEXT)]
Code = Annotated[str, Meta(pattern=r"^[^\x00]*\Z")]  # as long as a request
MAX_BASE_LAYERS = 128
MAX_LAYERS = 1024
MAX_RUN_MOUNTS = 64
HOST, SCRATCH = "host", "scratch"  # images that always exist: the host's system, and nothing
FILES = "/.sandroom/scratch/files"  # where a step finds its upload
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._/:@-]{0,254}")
_ID = re.compile(r"im-[0-9a-f]{24}")


Seconds = Annotated[float, Meta(ge=0, le=1e10)]


class HealthCheck(
    Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True
):
    """An image's HEALTHCHECK, as Docker stores it but in seconds. 0 stands for Docker's default."""

    test: tuple[Text, ...]  # "CMD" and argv, "CMD-SHELL" and a command, or "NONE"
    interval: Seconds = 0
    timeout: Seconds = 0
    start_period: Seconds = 0
    start_interval: Seconds = 0
    retries: Annotated[int, Meta(ge=0)] = 0


class ImageConfig(
    Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True
):
    env: dict[Text, Text] = {}
    user: Text = ""  # NAME or UID, with an optional :GROUP
    workdir: Text = ""
    shell: tuple[Text, ...] = ()  # for a Dockerfile's RUN
    entrypoint: tuple[Text, ...] = ()  # followed by cmd, it runs with entrypoint=True
    cmd: tuple[Text, ...] = ()
    on_build: tuple[Text, ...] = ()  # an imported image's ONBUILD instructions
    healthcheck: HealthCheck | None = None
    stop_signal: Text = ""

    def __post_init__(self) -> None:
        check_environment(self.env)


class Contents(Struct, frozen=True, kw_only=True):
    """A room's files and defaults. It is stored in the records of images and snapshots."""

    # The layers of a whole root. None stands for the host's system.
    base: Annotated[tuple[Digest, ...], Meta(max_length=MAX_BASE_LAYERS)] | None = None
    layers: Annotated[tuple[LayerName, ...], Meta(max_length=MAX_LAYERS)] = ()  # made in rooms
    changes_usr: bool = False  # of the host's system
    python: str = ""  # the host's, such as "python3.11", once there are layers over its system
    config: ImageConfig = ImageConfig()
    # Whether a snapshot has a file with several names. It is unset in an image.
    hard_links: bool | UnsetType = UNSET

    @property
    def blobs(self) -> tuple[str, ...]:
        """The layers that are archives."""
        return (*(self.base or ()), *(name for name in self.layers if not is_capture(name)))

    @property
    def captures(self) -> tuple[str, ...]:
        """The layers that are only folders, on this machine."""
        return tuple(filter(is_capture, self.layers))


def is_capture(layer: str) -> bool:
    return layer.startswith(CAPTURE)


class ImageInfo(Struct, frozen=True, kw_only=True):
    """An image that has been built, and is ready for rooms.

    Attributes:
        name: Its name. An image with an empty name lasts until the next prune.
        id: Its id, which is the same for the same contents.
        created: When it was built, as a Unix time.
        size: The size of its layers in bytes. Other images may share some of them.
        base: Whether it builds on the host's system, or has a system of its own.
        architecture: Its processor architecture as OCI names it, such as `"amd64"`.
        config: Its settings, which include `env`, `user`, `workdir`, `entrypoint` and `cmd`.
    """

    name: str
    id: str
    created: float
    size: int
    base: Literal["host", "own"]
    architecture: str
    config: ImageConfig


def absolute(path: str) -> str:
    """Normalises a path, and takes a relative one from the root."""
    return posixpath.normpath("/" + path.lstrip("/"))


def is_image_id(text: str) -> bool:
    return bool(_ID.fullmatch(text))


def image_name(text: str) -> str:
    """Normalises a name: ":latest" is the same as no tag."""
    return text.removesuffix(":latest")


def check_image_name(name: str) -> None:
    if not _NAME.fullmatch(name) or image_name(name) in (HOST, SCRATCH) or is_image_id(name):
        raise InvalidRequestError(
            f"{name!r:.80} cannot name an image.", 'Use one like "reports:v2".'
        )


class Step(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, tag=str.lower):
    label: Text = ""  # what progress and errors call it


class Configure(Step, frozen=True, kw_only=True):
    """Changes the defaults of rooms. None keeps one."""

    env: dict[Text, Text] = {}
    extends: bool = False  # in a variable's value, its own $NAME stands for the earlier value
    user: Text | None = None
    shell: tuple[Text, ...] | None = None
    entrypoint: tuple[Text, ...] | None = None
    cmd: tuple[Text, ...] | None = None
    healthcheck: HealthCheck | None = None
    stop_signal: Text | None = None

    def __post_init__(self) -> None:
        check_environment(self.env)


class Workdir(Step, frozen=True, kw_only=True):
    """Makes a folder, and makes it the one where commands and relative paths start."""

    path: Annotated[Text, Meta(min_length=1)]
    owner: Text = ""  # the image's user


class CopyTarget(Step, frozen=True, kw_only=True):
    # A folder if it is one, or ends in a slash. Otherwise the name for the only file.
    target: Annotated[Text, Meta(min_length=1)]
    owner: Text | None = None  # empty is the image's user, and None keeps each file's own
    mode: Annotated[int, Meta(ge=0, le=0o7777)] | None = None
    # Whether folders that exist below the target get the owner and mode of their copies.
    updates_folders: bool | UnsetType = UNSET


class Copy(CopyTarget, frozen=True, kw_only=True):
    """Adds an uploaded tar archive, in GNU's format. A time of 0 stands for now."""

    upload: Digest


class CopyFrom(CopyTarget, frozen=True, kw_only=True):
    """Adds files, or the contents of folders, from another image. Sources may have wildcards."""

    image: str
    sources: Annotated[tuple[Text, ...], Meta(min_length=1, max_length=1000)]


class Cache(CopyTarget, frozen=True, kw_only=True):
    """A mounted folder that starts with what the build's last step with the same `id` left in it.

    The owner and the mode are those of the folder itself.
    """

    id: Text


AnyCopy = Copy | CopyFrom
AnyMount = Copy | CopyFrom | Cache
ImageSources = Literal["base", "none"] | UnsetType


class Run(Step, frozen=True, kw_only=True):
    """Runs argv, a shell command, or a script that starts with #!."""

    command: Code | Annotated[tuple[Code, ...], Meta(min_length=1)]
    user: Text = ""  # the image's
    cwd: Text = ""
    env: dict[Text, Text] = {}
    network: Network = Network(registries=True)
    # Which of the image's own package sources `registries` opens too: those that its base came
    # with, or none. Unset adds npm's, as earlier steps have left it, and is in no cache key.
    image_sources: ImageSources = UNSET
    # Files that take the place of their targets while the command runs, and stay out of the image.
    mounts: Annotated[tuple[AnyMount, ...], Meta(max_length=MAX_RUN_MOUNTS)] | UnsetType = UNSET

    def __post_init__(self) -> None:
        check_environment(self.env)


class Install(Step, frozen=True, kw_only=True):
    packages: Annotated[tuple[Text, ...], Meta(max_length=10000)] = ()

    def __post_init__(self) -> None:
        for package in self.packages:
            if not package.strip() or package.lstrip()[0] == "-" or not package.isprintable():
                raise InvalidRequestError(
                    f"{package!r:.80} is not a package.", "Give names. Flags need .run()."
                )


class Pip(Install, frozen=True, kw_only=True):
    """Installs for the python3 on the image's PATH. Paths can lead into FILES."""

    requirements: Text = ""
    upload: Digest | None = None  # as for Copy


class Npm(Install, frozen=True, kw_only=True):
    """Installs into /opt/npm."""


class Conda(Install, frozen=True, kw_only=True):
    """Installs from conda-forge into /opt/conda."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for package in self.packages:
            if re.search(r"::|/|channel\s*=", package.removeprefix("conda-forge::")):
                raise InvalidRequestError(
                    f"{package!r:.80} names a channel or a file.", "Packages come from conda-forge."
                )


class Apt(Install, frozen=True, kw_only=True):
    """Installs Debian packages, without those that they only recommend."""


AnyStep = Configure | Workdir | Run | Copy | CopyFrom | Pip | Npm | Conda | Apt
