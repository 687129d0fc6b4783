"""Operations on stacks. A service is an ordinary room, which takes the operations on rooms."""

from sandroom.api.compose import Project
from sandroom.api.images import Seconds, Text
from sandroom.api.operations.base import Count, Operation, R
from sandroom.api.results import Output, RoomInfo
from sandroom.api.specs import Network, RoomSpec
from sandroom.api.stacks import ServiceInfo, StackInfo
from sandroom.api.volumes import KeptVolumesInfo, VolumeOptions


class OnStack(Operation[R], frozen=True, kw_only=True):
    scope = "rooms"
    stack: str

    @property
    def room_id(self) -> str:
        return self.stack


class OnService(OnStack[R], frozen=True, kw_only=True):
    scope = "exec"
    service: str


class CreateStack(Operation[StackInfo], frozen=True, kw_only=True):
    """Start a compose project, and wait until its services are ready. A failure leaves nothing.

    Each service names a stored image. The options of a room apply to every service.
    """

    scope, route = "rooms", "POST /api/stacks"
    status = 201
    starts_room = True
    placement = "best_node"
    waits_freely = True
    project: Project
    spec: RoomSpec
    volumes: VolumeOptions = VolumeOptions()
    timeout: float | str | None = None  # for the services to be ready, once their rooms are

    @property
    def may_store_room(self) -> bool:
        """The handler checks the quota itself, for all of the rooms together."""
        return False

    @property
    def exposes_ports(self) -> bool:
        return any(service.ports for service in self.project.services.values())

    @property
    def abort_seconds(self) -> float:
        """How long services get to stop if the start is given up. Only lasting files need any."""
        return 10 if self.volumes.keep or self.volumes.live_paths else 0

    def undo(self, result: StackInfo) -> "CloseStack":
        return CloseStack(stack=result.id, grace_period=self.abort_seconds)

    def leased(self, result: StackInfo) -> list[RoomInfo]:
        return [service.room for service in result.services]


class ListStacks(Operation[list[StackInfo]], frozen=True, kw_only=True):
    """List open stacks, oldest first."""

    scope, route = "rooms", "GET /api/stacks"
    placement = "every_node"
    is_paged = True


class GetStack(OnStack[StackInfo], frozen=True, kw_only=True):
    """Describe a stack, with the state and health of each service."""

    route = "GET /api/stacks/{stack}"


class ReadServiceLogs(OnService[Output], frozen=True, kw_only=True):
    """Read what a service's command has printed past an offset, over all of its runs."""

    route = "GET /api/stacks/{stack}/services/{service}/logs"
    delays_shutdown = False
    offset: Count = 0
    wait: bool = False  # until there is some, or the service has ended


class StopService(OnService[ServiceInfo], frozen=True, kw_only=True):
    """Send a service its stop signal, wait for it, and then kill every process in its room."""

    route = "POST /api/stacks/{stack}/services/{service}/stop"
    grace_period: Seconds | None = None  # in place of its stop_grace_period


class RestartService(OnService[ServiceInfo], frozen=True, kw_only=True):
    """Stop a service if it is running, start its command again, and wait until it is ready."""

    route = "POST /api/stacks/{stack}/services/{service}/restart"
    grace_period: Seconds | None = None


class SetStackNetwork(OnStack[None], frozen=True, kw_only=True):
    """Replace the network rules of each service that is not confined to internal networks."""

    scope, route = "doors", "PUT /api/stacks/{stack}/network"
    network: Network


class ListVolumes(Operation[list[KeptVolumesInfo]], frozen=True, kw_only=True):
    """List the projects that have kept volumes, by name."""

    scope, route = "rooms", "GET /api/volumes"
    is_paged = True


class RemoveVolumes(Operation[bool], frozen=True, kw_only=True):
    """Remove the named volumes that a project has kept, and say whether it had any."""

    scope, route = "rooms", "DELETE /api/volumes/{project}"
    can_be_cancelled = False
    project: Text
    folder: Text = ""  # if it is given, volumes that were made for another are a conflict


class CloseStack(OnStack[list[str]], frozen=True, kw_only=True):
    """Stop each service before those that it depends on, and destroy the rooms.

    Its volumes go too, unless they are kept. The result has warnings about its binds.
    """

    route = "DELETE /api/stacks/{stack}"
    can_be_cancelled = False
    grace_period: Seconds | None = None  # in place of each stop_grace_period
