"""The coding-agent handle. `Agent` is derived from it."""

import inspect
import os
import tempfile
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import suppress
from typing import IO, TYPE_CHECKING, Any, Self, TypedDict, TypeVar, Unpack

import msgspec
from msgspec.structs import asdict, replace

from sandroom.api.agents import (
    AgentEvent,
    AgentInfo,
    AgentName,
    AgentResult,
    Setup,
    agent_name,
    check_prompt,
    check_ref,
    is_url,
    provider_of,
)
from sandroom.api.capture import OnText
from sandroom.api.errors import InvalidRequestError, NotFoundError, SandroomError
from sandroom.api.limits import Limits, Seconds, deadline, option_hint
from sandroom.api.operations import agents as ops
from sandroom.api.operations import rooms as room_ops
from sandroom.api.operations.base import Operation
from sandroom.api.operations.transfers import CancelTransfer
from sandroom.api.results import Result
from sandroom.api.specs import Network, checked
from sandroom.sdk.handles.async_room import AsyncRoom
from sandroom.sdk.handles.handle import AsyncHandle
from sandroom.sdk.handles.room_options import Recipe
from sandroom.sdk.host_paths import StrPath
from sandroom.sdk.transport.link import Link, OnOutput, show_progress
from sandroom.sdk.transport.routing import link_for

if TYPE_CHECKING:
    from sandroom.sdk.image.recipe import Image
    from sandroom.sdk.transport.client import Client

R = TypeVar("R")
OnEvent = Callable[[AgentEvent], object] | None
_AGENT_OPERATIONS: dict[type, Callable[..., ops.OnAgent[Any]]] = {
    room_ops.Exec: ops.ExecInAgent,
    room_ops.ReadFile: ops.ReadAgentFile,
    room_ops.WriteFile: ops.WriteAgentFile,
    CancelTransfer: ops.CancelAgentTransfer,
}


class AgentOptions(TypedDict, total=False):
    """The keyword arguments of `Agent` and `AsyncAgent`.

    Attributes:
        api_key: The key for the model's API. The default is `ANTHROPIC_API_KEY` or
            `OPENAI_API_KEY`, whichever the model's provider uses.
        base_url: Another server for the model. If `api_key` is left out, the default is
            `ANTHROPIC_BASE_URL` or `OPENAI_BASE_URL`.
        model: The model's name. By default the agent chooses.
        permission_mode: Which of its tools the agent may use. The default, `"bypassPermissions"`,
            allows all. The others are `"acceptEdits"`, `"default"` and `"plan"`, which Codex does
            not have.
        image: What to install the agent on: an `Image`, or a stored image's name. The default is
            the host's system.
        limits: What its room may use. The defaults are 2 GiB of memory, 2 CPUs, 1,024 processes, 4
            GiB of disk, 32 MiB of output, 30 minutes for a run and 4 hours for the room.
        wall, env, client: As for `Room`.
        network: Where it may connect, beside the model's host and the repository.
    """

    api_key: str | None
    base_url: str | None
    model: str | None
    permission_mode: str | None
    image: "Image | str | None"
    limits: Limits | None
    wall: str | None
    env: Mapping[str, str] | None
    network: Network | None
    client: "Client | None"


class _AgentLink(Link):
    """Sends room operations as agent operations, so that a token needs only the agents' scope."""

    def __init__(self, link: Link) -> None:
        self.blocks, self._link = link.blocks, link

    def _translate(self, op: Operation[R]) -> ops.OnAgent[R]:
        kind = _AGENT_OPERATIONS[type(op)]
        fields = asdict(op)
        fields["agent"] = fields.pop("room")
        accepted = kind.__struct_fields__  # type: ignore[attr-defined]
        return kind(**{name: value for name, value in fields.items() if name in accepted})

    async def call(self, op: Operation[R], on_output: OnOutput | None = None) -> R:
        return await self._link.call(self._translate(op), on_output)

    def send(self, op: Operation[Any]) -> None:
        self._link.send(self._translate(op))


def _event_reader(on_event: OnEvent) -> OnOutput | None:
    """Returns an output callback that decodes JSON lines, and passes each to `on_event`."""
    if on_event is None:
        return None
    pending = bytearray()

    async def read(_: str, data: bytes) -> None:
        pending.extend(data)
        *lines, pending[:] = pending.split(b"\n")
        for line in lines:
            if inspect.isawaitable(handled := on_event(msgspec.json.decode(line, type=AgentEvent))):
                await handled

    return read


class AsyncAgent(AsyncHandle[AgentInfo]):
    """An `Agent` for async code. It starts with `init`, `await`, or its first call."""

    _noun = "agent"
    _start_hint = "Call init() first."

    def __init__(self, name: str = "claude-code", **options: Unpack[AgentOptions]) -> None:
        for option in options.keys() - AgentOptions.__optional_keys__:
            hint = option_hint(option, AgentOptions.__optional_keys__)
            raise InvalidRequestError(f"An agent has no option {option!r}.", hint)
        self._name = agent_name(checked("agent", name, str))
        super().__init__(link_for(options.pop("client", None), blocks=False))
        fields: dict[str, Any] = {
            option: dict(value) if isinstance(value, Mapping) else value
            for option, value in options.items()
            if value is not None
        }
        self._recipe = fields.pop("image") if isinstance(fields.get("image"), Recipe) else None
        op = checked("agent option", {"name": self.name, **fields}, ops.CreateAgent)
        if "api_key" not in fields:
            provider = provider_of(self.name, op.model)
            url = op.base_url or os.environ.get(provider.url_variable) or None
            op = replace(op, api_key=os.environ.get(provider.key_variable, ""), base_url=url)
        Setup.of(op.name, op.api_key, op.base_url, op.model, op.permission_mode)
        self._request = op

    def _lookup(self) -> ops.GetAgent:
        return ops.GetAgent(agent=self.id)

    async def _create(self) -> AgentInfo:
        op = self._request
        if self._recipe:
            op = replace(op, image=await self._recipe._build_for(self._link, op.wall))
        return await self._link.call(op, show_progress)

    async def init(self) -> Self:
        """Starts the room, and returns this handle. The first use of an agent also installs it."""
        self._check_open()
        if not self._info:
            await self._start_once(self._create)
        return self

    def __await__(self) -> Generator[Any, None, Self]:
        return self.init().__await__()

    async def __aenter__(self) -> Self:
        return self

    @property
    def name(self) -> AgentName:
        """Which agent this is."""
        return self._name

    @property
    def version(self) -> str:
        """The version of the agent's command-line program."""
        return self._started().version

    def _run_request(self, on_event: OnEvent, **fields: Any) -> ops.RunAgent:
        self._check_open()
        op = ops.RunAgent(agent="", **fields).validated()
        check_prompt(op.prompt)
        check_ref(op.ref)
        deadline(op.timeout, None)
        if not (on_event is None or callable(on_event)):
            raise InvalidRequestError("on_event takes a function.")
        return op

    async def _send_run(self, op: ops.RunAgent, on_event: OnEvent) -> AgentResult:
        op = replace(op, agent=(await self.init()).id)
        return await self._link.call(op, _event_reader(on_event))

    async def run(
        self,
        prompt: str,
        *,
        resume: bool | str = True,
        timeout: Seconds = None,
        on_event: OnEvent = None,
    ) -> AgentResult:
        """Has the agent work on the files in `/workspace`, and returns an `AgentResult`.

        A run that fails raises nothing, so check `ok`.

        Args:
            prompt: What the agent should do.
            resume: `True` continues the last conversation, and `False` starts a new one. The
                `conversation` of an earlier result continues that one.
            timeout: How long the run may take, in seconds or as text such as `"1h"`. The default is
                `limits.timeout`, which is 30 minutes unless you set it.
            on_event: A function that is called with each `AgentEvent` as it happens.
        """
        op = self._run_request(on_event, prompt=prompt, resume=resume, timeout=timeout)
        return await self._send_run(op, on_event)

    async def run_on_repo(
        self,
        repo: StrPath,
        prompt: str,
        *,
        ref: str | None = None,
        git_token: str | None = None,
        timeout: Seconds = None,
        on_event: OnEvent = None,
    ) -> AgentResult:
        """Has the agent work on a copy of a repository, and returns an `AgentResult`.

        The copy is put in `/workspace`, where it replaces any earlier one, and a new conversation
        begins. The repository itself is never changed: apply the result's `diff` to it.

        Args:
            repo: An HTTP or HTTPS URL, or a path on the host.
            prompt: What the agent should do.
            ref: A branch, tag or commit to start from. The default is a URL's default branch, or a
                checkout's files as they are now.
            git_token: The token for a private repository's URL.
            timeout: How long the run may take, in seconds or as text such as `"1h"`. The default is
                `limits.timeout`, which is 30 minutes unless you set it.
            on_event: A function that is called with each `AgentEvent` as it happens.

        Raises:
            RepositoryError: The repository cannot be reached or read.
        """
        op = self._run_request(
            on_event, prompt=prompt, ref=ref, git_token=git_token, timeout=timeout
        )
        if isinstance(repo, str) and is_url(repo):
            if not self._info:
                # A URL that would be refused must not cost the installation of an agent.
                wall, network = self._request.wall, self._request.network
                await self._link.call(
                    ops.CheckRepository(repo=repo, git_token=git_token, wall=wall, network=network)
                )
            return await self._send_run(replace(op, repo=repo), on_event)
        from sandroom.sdk.transport.checkout import pack_checkout

        archive = f"/tmp/repository-{os.urandom(8).hex()}.tar"
        with tempfile.TemporaryFile() as file:
            await self._link.offload(pack_checkout, repo, ref, file)
            try:
                await self.write_file(archive, file)
            except SandroomError:
                if self._info:
                    with suppress(SandroomError):
                        await self.exec(["rm", "-f", archive])
                raise
        return await self._send_run(
            replace(op, archive=archive, ref=None, git_token=None), on_event
        )

    async def _room(self) -> AsyncRoom:
        """Returns a room handle whose calls go to the agent's room."""
        await self.init()
        room = AsyncRoom()
        room._link = _AgentLink(self._link)
        room._info = self._info  # type: ignore[assignment]
        return room

    async def exec(
        self,
        command: str | Sequence[StrPath],
        *,
        stdin: str | bytes | None = None,
        cwd: StrPath | None = None,
        env: Mapping[str, str] | None = None,
        user: str | None = None,
        timeout: Seconds = None,
        on_stdout: OnText = None,
        on_stderr: OnText = None,
    ) -> Result:
        """Runs a command in the agent's room, and returns its `Result`.

        Args:
            command, stdin, cwd, env, user, timeout, on_stdout, on_stderr: As for `Room.exec`.
        """
        return await (await self._room()).exec(
            command,
            stdin=stdin,
            cwd=cwd,
            env=env,
            user=user,
            timeout=timeout,
            on_stdout=on_stdout,
            on_stderr=on_stderr,
        )

    async def read_file(
        self, path: StrPath, *, user: str | None = None, max_size: int | str | None = None
    ) -> bytes:
        """Returns the contents of a file in the agent's room.

        Args:
            path, user, max_size: As for `Room.read_file`.
        """
        return await (await self._room()).read_file(path, user=user, max_size=max_size)

    async def write_file(
        self,
        path: StrPath,
        data: str | bytes | IO[bytes] | IO[str],
        *,
        mode: int | None = None,
        user: str | None = None,
    ) -> None:
        """Writes a file in the agent's room.

        Args:
            path, data, mode, user: As for `Room.write_file`.
        """
        await (await self._room()).write_file(path, data, mode=mode, user=user)

    async def close(self) -> None:
        """Destroys the room, with its files and conversations. Closing it again does nothing."""
        if info := await self._mark_closed():
            with suppress(NotFoundError):
                await self._link.call(ops.CloseAgent(agent=info.id))
