"""The sync coding-agent handle, derived from AsyncAgent method by method."""

import threading
from typing import Self, Unpack

from sandroom.api.agents import AgentName
from sandroom.sdk.handles.async_agent import AgentOptions, AsyncAgent
from sandroom.sdk.handles.handle import Handle
from sandroom.sdk.transport.link import blocking, finish


class _ThreadLock:
    """Replaces an asyncio.Lock in a sync handle, whose coroutines run on their callers' threads."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.locked = self._lock.locked

    async def __aenter__(self) -> None:
        self._lock.acquire()

    async def __aexit__(self, *_: object) -> None:
        self._lock.release()


class Agent(Handle):
    """A coding agent in a room of its own, which works on a copy of a repository.

    The agent never holds the model's API key or the git token. Its room starts with `init`, or with
    its first use. Use it in a `with` block, or call `close`. Threads can share one `Agent`, and
    their runs take turns.

    Args:
        name: Which agent to run: `"claude-code"`, `"codex"` or `"opencode"`.
    """

    _inner: AsyncAgent

    def __init__(self, name: str = "claude-code", **options: Unpack[AgentOptions]) -> None:
        self._inner = AsyncAgent(name, **options)
        self._inner._link = self._inner._link.sync
        self._inner._starting = _ThreadLock()  # type: ignore[assignment]

    def init(self) -> Self:
        """Starts the room, and returns this handle. The first use of an agent also installs it."""
        finish(self._inner.init())
        return self

    def __repr__(self) -> str:
        return f"<Agent {self.name} {self.id if self._inner._info else '(not started)'}>"

    def _started(self) -> AsyncAgent:
        return self._inner if self._inner._info else self.init()._inner

    @property
    def name(self) -> AgentName:
        """Which agent this is."""
        return self._inner.name

    @property
    def version(self) -> str:
        """The version of the agent's command-line program."""
        return self._started().version

    run = blocking(AsyncAgent.run)
    run_on_repo = blocking(AsyncAgent.run_on_repo)
    exec = blocking(AsyncAgent.exec)
    read_file = blocking(AsyncAgent.read_file)
    write_file = blocking(AsyncAgent.write_file)
    close = blocking(AsyncAgent.close)
