"""What every operation has: its policy, and the types that several families share."""

from collections.abc import Iterable
from typing import Annotated, Any, ClassVar, Generic, Literal, Self, TypeVar

import msgspec
from msgspec import Meta, Struct

from sandroom.api.errors import invalid
from sandroom.api.results import RoomInfo

R = TypeVar("R")
Count = Annotated[int, Meta(ge=0, le=2**62)]
Extent = Annotated[int, Meta(ge=1, le=65535)]
END_OF_TIME = 1e12
Time = Annotated[float, Meta(ge=0, le=END_OF_TIME)]  # seconds since 1970
TransferId = Annotated[str, Meta(pattern=r"^[A-Za-z0-9_-]{1,64}\Z")]
# Which of a cluster's nodes runs an operation that names no room: the one that keeps the tenant's
# uploads and build steps, the one best placed for a new room, or all, whose lists are joined.
Placement = Literal["tenant_node", "best_node", "every_node"]
MAX_READ = 8 << 20
MAX_COUNT = 2**62


class Operation(Struct, Generic[R], frozen=True, kw_only=True, forbid_unknown_fields=True):
    """One thing that a caller can ask for, whose result is an `R`. Its fields are the arguments.

    The class variables are its policy, which the dispatcher and every protocol follow.
    """

    scope: ClassVar[str]  # that a token needs
    route: ClassVar[str]  # in the REST API
    status: ClassVar[int] = 200  # of a REST reply that succeeds
    # False for one that cleans up or commits. That also exempts it from the tenant's rate limit.
    can_be_cancelled: ClassVar[bool] = True
    starts_room: ClassVar[bool] = False  # so a server that is draining refuses it
    is_paged: ClassVar[bool] = False  # its result is a list, which a server sends in pages
    # Its `timeout` may pass the tenant's ceiling, since the room's lifetime bounds the wait.
    waits_freely: ClassVar[bool] = False
    delays_shutdown: ClassVar[bool] = True  # a server that is draining waits for it to end
    is_long_poll: ClassVar[bool] = False  # its caller sends the next one as soon as it returns
    has_large_reply: ClassVar[bool] = False  # raw bytes, which REST streams and RPC never batches
    has_raw_body: ClassVar[bool] = False  # REST streams its `data` from the request's body
    placement: ClassVar[Placement] = "tenant_node"
    # All that it does is lost with its node, so a gateway may then run it again on another.
    retries_on_node_loss: ClassVar[bool] = False
    closes_own_room: ClassVar[bool] = False  # so a node stores the room's usage before it replies
    frees_space: ClassVar[bool] = False  # though it is no DELETE

    @property
    def room_id(self) -> str | None:
        """The room, database or agent that it is about. A gateway sends it to that one's node."""
        return getattr(self, "room", None)

    @property
    def may_store_room(self) -> bool:
        """Whether the room that it starts, copies or puts away can add to the tenant's storage."""
        return self.starts_room

    @property
    def exposes_ports(self) -> bool:
        """Whether it makes a port of a room reachable, which a cluster needs previews for."""
        return False

    @property
    def runs_on_full_disk(self) -> bool:
        """Whether it only looks or cleans up, which is how a caller makes space."""
        is_look_or_delete = self.route.startswith(("GET", "DELETE"))
        return is_look_or_delete or self.frees_space or not self.can_be_cancelled

    def validated(self) -> Self:
        """A struct's constructor checks no types."""
        try:
            return msgspec.convert(msgspec.structs.asdict(self), type(self))
        except msgspec.ValidationError as error:
            raise invalid(error) from None

    def undo(self, result: R) -> "Operation[Any] | None":
        """What to do if the caller has given up, and so will never hear of the result."""
        return None

    def leased(self, result: R) -> Iterable[RoomInfo]:
        """The rooms that it hands to its caller, who from then on renews any lease of theirs."""
        return ()


class OnRoom(Operation[R], frozen=True, kw_only=True):
    audit_event: ClassVar[str | None] = None  # recorded before it runs, and again as it ends
    wakes_room: ClassVar[bool] = True
    pins_instance: ClassVar[bool] = False  # a restore, or sleeping on disk, waits for it to end
    changes_record: ClassVar[bool] = False  # a kept room's record is written before it returns
    needs_programs: ClassVar[bool] = True  # an isolate has a handler of its own for it, or none

    room: str
