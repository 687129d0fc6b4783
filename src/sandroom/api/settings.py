"""Settings of this installation, read from SANDROOM_* variables."""

import os
import sys
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from sandroom.api.errors import InvalidRequestError, WallUnavailableError
from sandroom.api.units import parse_size


def _default_home() -> str:
    import platformdirs

    return platformdirs.user_data_dir("sandroom")


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    home: str = ""
    wall: str = ""  # checked by walls.catalog.default_wall
    offline: bool = False
    quiet: bool = False
    bwrap: str = ""
    python: str = ""
    runsc: str = ""
    qemu: str = ""
    kernel: str = ""
    accelerator: Literal["kvm", "tcg"] = "kvm"
    seal_key: str = ""
    store: str = ""  # a PostgreSQL URL, in place of SQLite
    bucket: str = ""  # an S3 URL, for snapshots and images
    cluster_key: str = ""
    sleep_to_disk: bool = False
    cgroup: str = ""
    registry: str = ""  # in place of Docker Hub
    registry_mirrors: str = ""  # of Docker Hub, with commas between them
    postgres: str = ""
    pool: Annotated[int, msgspec.Meta(ge=0, le=1024)] = 2
    max_rooms: Annotated[int, msgspec.Meta(ge=1)] = 1024
    hot_isolates: Annotated[int, msgspec.Meta(ge=1)] = 1024
    audit_days: Annotated[float, msgspec.Meta(gt=0)] = 30
    snapshot_days: Annotated[float, msgspec.Meta(gt=0)] = 30
    max_image_size: str = "16GiB"
    undo: bool = True
    undo_size: str = "4GiB"  # of a project's files, of which wrap keeps a copy
    disk_reserve: str = ""  # the free space that rooms must leave on the home's disk
    loop_devices: bool = True  # whether root may use them, for hard quotas

    @property
    def image_size_limit(self) -> int:
        return parse_size("SANDROOM_MAX_IMAGE_SIZE", self.max_image_size) or 2**62

    @property
    def undo_size_limit(self) -> int:
        return parse_size("SANDROOM_UNDO_SIZE", self.undo_size) or 2**62

    def reserve_of(self, disk_size: int) -> int:
        """The free space that rooms must leave: by default a tenth of the disk, up to 2 GiB."""
        if not self.disk_reserve:
            return min(disk_size // 10, 2 << 30)
        if not (reserve := parse_size("SANDROOM_DISK_RESERVE", self.disk_reserve)):
            raise InvalidRequestError("SANDROOM_DISK_RESERVE cannot be unlimited.", "Use a size.")
        return reserve

    @classmethod
    def from_environment(cls) -> "Settings":
        values = {"home": os.environ.get("SANDROOM_HOME") or _default_home()}
        for name in cls.__struct_fields__:
            variable = f"SANDROOM_{name.upper()}"
            if value := os.environ.get(variable):
                values[name] = value
                try:
                    msgspec.convert(values, cls, strict=False)
                except msgspec.ValidationError as error:
                    raise InvalidRequestError(f"{variable} cannot be {value!r}: {error}.") from None
        values["home"] = os.path.abspath(os.path.expanduser(values["home"]))
        settings = msgspec.convert(values, cls, strict=False)
        settings.reserve_of(0)  # so that a bad size shows now
        return settings

    def folder(self, name: str) -> Path:
        """A folder of the home, private to this user."""
        path = Path(self.home, name)
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        return path

    def say(self, progress: str) -> None:
        if not self.quiet:
            print(f"sandroom: {printable(progress)}", file=sys.stderr, flush=True)


def need_linux(what: str, *, is_local_only: bool = False) -> None:
    """Raises on other systems. `is_local_only` says that a server could not do it either."""
    if sys.platform != "linux":
        hint = "Run it in a Linux virtual machine, or in WSL 2 on Windows."
        if not is_local_only:
            hint += " Or set SANDROOM_URL to a Sandroom server. Isolates run here."
        raise WallUnavailableError(f"{what} needs Linux, and this is {sys.platform}.", hint)


def printable(text: str) -> str:
    """Text from a room, with nothing left in it that a terminal would act on."""
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)
