"""Operations on coding-agent rooms."""

from typing import Annotated

from msgspec import Meta

from sandroom.api.agents import AgentInfo, AgentResult
from sandroom.api.limits import Limits
from sandroom.api.operations.base import MAX_COUNT, MAX_READ, Count, Operation, R, TransferId
from sandroom.api.results import Result
from sandroom.api.specs import Network

_HIDDEN = ("api_key", "git_token", "repo")  # a URL can hold a token


class AgentOperation(Operation[R], frozen=True, kw_only=True):
    scope = "agents"

    def __rich_repr__(self) -> list[tuple[str, object]]:
        return [(n, getattr(self, n)) for n in self.__struct_fields__ if n not in _HIDDEN]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({dict(self.__rich_repr__())})"


class OnAgent(AgentOperation[R], frozen=True, kw_only=True):
    agent: str

    @property
    def room_id(self) -> str:
        return self.agent


class CreateAgent(AgentOperation[AgentInfo], frozen=True, kw_only=True):
    """Start a room with claude-code, codex or opencode. An install's progress is on stderr."""

    route = "POST /api/agents"
    status = 201
    starts_room = True
    placement = "best_node"
    retries_on_node_loss = True
    name: str
    api_key: str = ""
    base_url: str | None = None
    model: str | None = None
    permission_mode: str | None = None
    image: str | None = None  # a stored one, to install the agent on
    limits: Limits = Limits()
    wall: str | None = None
    env: dict[str, str] | None = None
    network: Network | None = None  # beside the model's host and the repository

    def undo(self, result: AgentInfo) -> "CloseAgent":
        return CloseAgent(agent=result.id)


class CheckRepository(AgentOperation[None], frozen=True, kw_only=True):
    """Check that a room can read the repository at this URL, without installing an agent."""

    route = "POST /api/agents/check-repository"
    repo: str
    git_token: str | None = None
    wall: str | None = None
    network: Network | None = None


class ListAgents(AgentOperation[list[AgentInfo]], frozen=True, kw_only=True):
    """List open agents, oldest first."""

    route = "GET /api/agents"
    placement = "every_node"
    is_paged = True


class GetAgent(OnAgent[AgentInfo], frozen=True, kw_only=True):
    """Describe an agent, without waking it."""

    route = "GET /api/agents/{agent}"


class ConnectAgent(OnAgent[AgentInfo], frozen=True, kw_only=True):
    """After a restart, give an agent its key again, and the token for its present repository."""

    route = "POST /api/agents/{agent}/connect"
    api_key: str | None = None
    repo: str | None = None
    git_token: str | None = None


class CloseAgent(OnAgent[None], frozen=True, kw_only=True):
    """Destroy an agent's room, with its files and conversations."""

    route = "DELETE /api/agents/{agent}"
    can_be_cancelled = False


class RunAgent(OnAgent[AgentResult], frozen=True, kw_only=True):
    """Give the agent a task, perhaps on a repository. Events are sent as JSON lines on stdout."""

    route = "POST /api/agents/{agent}/run"
    prompt: str
    repo: str | None = None  # a URL
    ref: str | None = None
    git_token: str | None = None
    archive: str | None = None  # or else a tar file in the room, which is unpacked and removed
    resume: bool | str = True  # the last conversation, unless a repository is given; or its id
    timeout: float | str | None = None


class ExecInAgent(OnAgent[Result], frozen=True, kw_only=True):
    """Run a command in an agent's room, to its end."""

    route = "POST /api/agents/{agent}/exec"
    command: str | Annotated[list[str], Meta(min_length=1)]
    stdin: bytes = b""
    cwd: str | None = None
    env: dict[str, str] | None = None
    user: str | None = None
    timeout: float | str | None = None


class ReadAgentFile(OnAgent[bytes], frozen=True, kw_only=True):
    """Read part of a file in an agent's room. Less than `length` means that the file ended."""

    route = "GET /api/agents/{agent}/files"
    has_large_reply = True
    path: str
    user: str | None = None
    offset: Count = 0
    length: Annotated[int, Meta(ge=0, le=MAX_READ)] = MAX_READ
    limit: Count = MAX_COUNT
    transfer: TransferId | None = None
    part: Count = 0


class WriteAgentFile(OnAgent[None], frozen=True, kw_only=True):
    """Write or append to a file in an agent's room, making its folders."""

    route = "PUT /api/agents/{agent}/files"
    path: str
    data: bytes
    user: str | None = None
    append: bool = False
    mode: Annotated[int, Meta(ge=0, le=0o777)] | None = None
    transfer: TransferId | None = None
    part: Count = 0
    more: bool = False


class CancelAgentTransfer(OnAgent[None], frozen=True, kw_only=True):
    """Cancel a read or a write that is under way in an agent's room."""

    route = "DELETE /api/agents/{agent}/transfers/{transfer}"
    can_be_cancelled = False
    transfer: TransferId
