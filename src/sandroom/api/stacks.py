"""What operations on a stack give back. A stack is a compose project that is running."""

from typing import Literal

from msgspec import Struct

from sandroom.api.errors import SandroomError
from sandroom.api.limits import Limits
from sandroom.api.results import RoomInfo

# Compose files are written for Docker, which sets no limits. A room's usual defaults would kill a
# database or a build, so these take their place. Each comes down to a tenant's ceiling.
SERVICE_LIMITS = Limits(
    memory="up to 4GiB",
    cpus="up to 4",
    processes="up to 4096",
    disk="up to 10GiB",
    timeout="up to 1h",
    idle="unlimited",
    lifetime="up to 1d",
)

# "created" waits for its dependencies. "exited" still has its room, and "closed" does not.
ServiceState = Literal["created", "running", "restarting", "exited", "closed"]
Health = Literal["starting", "healthy", "unhealthy"]


class ServiceError(SandroomError):
    """A service did not become ready. The message quotes its last output."""

    code = "service_failed"
    default_hint = "Check the service's command, health check and limits."
    service = ""  # its name


class ServiceInfo(Struct, frozen=True, kw_only=True):
    name: str
    room: RoomInfo
    state: ServiceState
    health: Health | None  # None unless it is running, and has a health check
    exit_code: int | None  # of its command's last run, unless one is running
    restarts: int  # by its restart policy
    ports: dict[int, str]  # for each published port of the service, the URL that reaches it
    error: str | None  # why it failed, or why its room closed


class StackInfo(Struct, frozen=True, kw_only=True):
    id: str  # the same as that of its first service's room
    name: str  # the project's
    folder: str  # the project's, on the machine of the caller that started it
    created: float
    labels: dict[str, str]
    services: list[ServiceInfo]  # in the file's order
    warnings: list[str]  # where the stack differs from what its file asked for
