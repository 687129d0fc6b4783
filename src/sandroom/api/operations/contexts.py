"""Operations on contexts: each has its interpreters and a shell, with state of their own."""

from typing import Annotated, Literal, TypeVar

from msgspec import UNSET, Meta, Struct, UnsetType

from sandroom.api.operations.base import OnRoom
from sandroom.api.results import Cell

R = TypeVar("R")
Language = Literal["python", "bash", "javascript", "typescript", "r"]
LANGUAGES: dict[str, Language] = {  # by each name that a cell may give, in lower case
    **dict.fromkeys(("python", "python3", "py"), "python"),
    **dict.fromkeys(("bash", "sh", "shell"), "bash"),
    **dict.fromkeys(("javascript", "js", "node"), "javascript"),
    **dict.fromkeys(("typescript", "ts"), "typescript"),
    "r": "r",
}
MAX_CONTEXTS = 64  # for each room


class ContextInfo(Struct, frozen=True, kw_only=True):
    id: str  # its name
    language: Language
    cwd: str
    created: float
    cells: int = 0  # begun since it was opened or restarted
    user: str | UnsetType = UNSET
    env: dict[str, str] | UnsetType = UNSET


class OnContext(OnRoom[R], frozen=True, kw_only=True):
    scope = "exec"
    name: Annotated[str, Meta(pattern=r"^[A-Za-z0-9_-]{1,64}\Z")]


class OpenContext(OnContext[ContextInfo], frozen=True, kw_only=True):
    """Add a context, which is a separate interpreter and shell, unless one has that name.

    A session is a context for bash. A context's Python also returns tables and charts as data.
    """

    route = "PUT /api/rooms/{room}/contexts/{name}"
    language: Language = "python"
    cwd: str = "."
    user: str | None = None  # this and `env` are for bash only
    env: dict[str, str] | None = None


class ExecInShell(OnRoom[Cell], frozen=True, kw_only=True):
    """Run a command in a bash that keeps its folder, variables, functions and jobs."""

    scope, route = "exec", "POST /api/rooms/{room}/shell"
    audit_event = "exec"
    command: str | Annotated[list[str], Meta(min_length=1)]
    context: str | None = None  # a session; by default, the shell of the room's bash cells
    stdin: bytes = b""
    cwd: str | None = None  # this and `env` are for this command only
    env: dict[str, str] | None = None
    timeout: float | str | None = None


class ListContexts(OnRoom[list[ContextInfo]], frozen=True, kw_only=True):
    """List the room's contexts, oldest first."""

    scope, route = "exec", "GET /api/rooms/{room}/contexts"
    is_paged = True
    wakes_room = False


class RestartContext(OnContext[None], frozen=True, kw_only=True):
    """End a context's interpreter and shell, so that its next cell has no variables."""

    route = "POST /api/rooms/{room}/contexts/{name}/restart"
    audit_event = "context.restart"


class CloseContext(OnContext[None], frozen=True, kw_only=True):
    """End a context's interpreter and its shell with its jobs, and forget the context."""

    route = "DELETE /api/rooms/{room}/contexts/{name}"
    audit_event = "context.close"
