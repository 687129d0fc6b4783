"""What a wall can do, stated as data so that no caller has to test a wall's name."""

from collections.abc import Callable
from typing import Literal

from msgspec import Struct

from sandroom.api.limits import Limits, Quota


class Capabilities(Struct, frozen=True, kw_only=True):
    """The defaults describe a wall that runs Linux programs on the host's kernel."""

    name: str
    # A room that asks for no wall may be given a stronger one, and never a weaker one.
    strength: int
    language: Literal["python", "javascript"] = "python"  # of its cells
    runs_programs: bool = True  # it has Linux processes, and so commands, ports and mounts
    own_kernel: bool = False
    captures: tuple[str, ...] = ("files",)  # what a snapshot or a fork holds
    has_disks: bool = False  # a room's files can be on the host's disk
    has_volumes: bool = False  # and tmpfs mounts, and a read-only root
    sleeps_on_disk: bool = False
    keeps_attributes: bool = True  # a room that starts from stored files has their extended ones
    writable_mounts: bool = True
    private_networks: bool = False  # its rooms can be on a network together
    counts_gas: bool = False
    unsupported_options: tuple[str, ...] = ("modules", "seed", "clock")  # fields of RoomSpec
    resolve_limits: Callable[[Limits], Quota] = Limits.resolve

    @property
    def shares_kernel(self) -> bool:
        """Whether a room's programs make system calls to the host's kernel."""
        return self.runs_programs and not self.own_kernel
