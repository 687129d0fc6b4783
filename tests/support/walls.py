"""What a test may ask about a wall, so that it never has to compare a wall's name."""

from dataclasses import asdict, dataclass
from types import SimpleNamespace

from msgspec import structs

from sandroom.walls.catalog import BASE, WALLS


@dataclass(frozen=True)
class KernelBehaviour:
    """Where a wall's kernel differs from Linux. Sandroom itself does not depend on these."""

    limits_inodes: bool = True
    counts_first_process: bool = True  # towards the limit on processes
    reports_refused_chmod: bool = True  # when the host refuses a set-id bit in a mount
    checks_read_only_first: bool = True  # before the folder's mode


_GVISOR = KernelBehaviour(
    limits_inodes=False,
    counts_first_process=False,
    reports_refused_chmod=False,
    checks_read_only_first=False,
)


def wall_of(backend):
    """The capabilities and the kernel's behaviour. A server or a cluster has the default wall."""
    wall = WALLS.get(backend, BASE)
    kernel = _GVISOR if backend == "gvisor" else KernelBehaviour()
    return SimpleNamespace(
        **structs.asdict(wall), **asdict(kernel), shares_kernel=wall.shares_kernel
    )
