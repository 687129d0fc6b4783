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
    """A compose service did not become ready. The message quotes its last output.

    Attributes:
        service: The service's name.
    """

    code = "service_failed"
    default_hint = "Check the service's command, health check and limits."
    service = ""  # its name


class ServiceInfo(Struct, frozen=True, kw_only=True):
    """The state of one service of a compose stack.

    Attributes:
        name: The service's name.
        room: Its room.
        state: What it is doing. A `"created"` service waits for its dependencies. An `"exited"` one
            still has its room, and a `"closed"` one does not.
        health: The result of its health check, or `None` unless it is running and has one.
        exit_code: The exit code of its command's last run, or `None` while that is running.
        restarts: How often its restart policy has restarted it.
        ports: The URL that reaches each of its published ports.
        error: Why it failed, or why its room closed.
    """

    name: str
    room: RoomInfo
    state: ServiceState
    health: Health | None
    exit_code: int | None
    restarts: int
    ports: dict[int, str]
    error: str | None


class StackInfo(Struct, frozen=True, kw_only=True):
    """A description of a stack, which is a compose project that is running.

    Attributes:
        id: The id that `Compose.connect` takes. It is also that of the first service's room.
        name: The project's name.
        folder: The project's folder, on the machine of the caller that started it.
        created: When it started, as a Unix time.
        labels: The labels that it was given.
        services: Its services, in the file's order.
        warnings: Where the stack differs from what its file asked for.
    """

    id: str
    name: str
    folder: str
    created: float
    labels: dict[str, str]
    services: list[ServiceInfo]
    warnings: list[str]
