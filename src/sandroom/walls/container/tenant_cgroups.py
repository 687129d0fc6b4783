"""A cgroup for each tenant of a server, between the server's and its rooms'.

When one of these reaches its limit, the kernel chooses only among that tenant's processes. It also
shares the CPUs by tenant, however many rooms each has.
"""

from collections.abc import Mapping
from contextlib import suppress

from sandroom.linux.cgroups import NO_LIMIT, Cgroup, held_memory, remove_cgroups

_STEP = 1 << 20  # a smaller change of a limit is not worth a write
_UNKNOWN = NO_LIMIT // 2  # after a failed write, which on v1 may have changed one file of two


class TenantCgroups:
    """They last as long as the parent does. In its methods, the name "" stands for the parent."""

    def __init__(self, parent: Cgroup) -> None:
        self.parent = parent
        self._cgroups = {"": parent}
        self._limits: dict[str, int] = {}

    def get(self, tenant: str) -> Cgroup:
        if tenant not in self._cgroups:
            cgroup = Cgroup(self.parent.locations, f"tenant-{tenant}")
            try:
                cgroup.create(as_parent=True)
            except OSError:
                remove_cgroups(cgroup.folders)
                raise
            self._cgroups[tenant] = cgroup
        return self._cgroups[tenant]

    def held(self, tenant: str, rooms: int) -> int:
        cgroup = self._cgroups.get(tenant)
        return held_memory(cgroup.locations["memory"], rooms) if cgroup else 0

    def limit_memory(self, limits: Mapping[str, int], error: int) -> None:
        """Sets these limits, and lifts all others. It blocks while the kernel drops caches.

        Each may be too high by up to `error`, so a limit is moved only as far as is certain.
        """
        for tenant, cgroup in self._cgroups.copy().items():
            size, current = NO_LIMIT, self._limits.get(tenant, NO_LIMIT)
            if tenant in limits:
                size = min(max(current, limits[tenant] - error), limits[tenant])
            if abs(size - current) >= _STEP:
                self._limits[tenant] = _UNKNOWN
                with suppress(OSError):  # more is in use by now, and the next call knows that
                    cgroup.limit_memory(size)
                    self._limits[tenant] = size
