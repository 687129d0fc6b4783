"""Operations on contexts: further interpreters in a room, each with variables of its own."""

from typing import Annotated, Literal, TypeVar

from msgspec import Meta, Struct

from sandroom.api.operations.base import OnRoom

R = TypeVar("R")
Language = Literal["python", "bash"]
MAX_CONTEXTS = 64  # for each room


class ContextInfo(Struct, frozen=True, kw_only=True):
    id: str  # its name
    language: Language
    cwd: str
    created: float
    cells: int = 0  # begun since it was opened or restarted


class OnContext(OnRoom[R], frozen=True, kw_only=True):
    scope = "exec"
    name: Annotated[str, Meta(pattern=r"^[A-Za-z0-9_-]{1,64}\Z")]


class OpenContext(OnContext[ContextInfo], frozen=True, kw_only=True):
    """Add a context, unless one has that name. Its Python takes a notebook's ! and % lines."""

    route = "PUT /api/rooms/{room}/contexts/{name}"
    language: Language = "python"
    cwd: str = "."


class ListContexts(OnRoom[list[ContextInfo]], frozen=True, kw_only=True):
    """List the room's contexts, oldest first."""

    scope, route = "exec", "GET /api/rooms/{room}/contexts"
    is_paged = True
    wakes_room = False


class RestartContext(OnContext[None], frozen=True, kw_only=True):
    """End a context's interpreter, so that its next cell has no variables."""

    route = "POST /api/rooms/{room}/contexts/{name}/restart"
    audit_event = "context.restart"


class CloseContext(OnContext[None], frozen=True, kw_only=True):
    """End a context's interpreter, and forget the context."""

    route = "DELETE /api/rooms/{room}/contexts/{name}"
    audit_event = "context.close"
