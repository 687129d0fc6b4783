"""One agent in its room: its repository, its conversations, and what counts as success."""

import asyncio
import io
import re
import time
from contextlib import AbstractAsyncContextManager, nullcontext

from msgspec.structs import asdict, replace

from sandroom.api.agents import (
    GIT_TOKEN,
    AgentInfo,
    AgentResult,
    AgentUsage,
    Remote,
    RepositoryError,
    Setup,
    Site,
    check_prompt,
    check_ref,
    provider_of,
)
from sandroom.api.capture import Capture, Emit
from sandroom.api.errors import (
    ConflictError,
    FileError,
    InvalidRequestError,
    NotFoundError,
    SpawnError,
)
from sandroom.api.limits import deadline
from sandroom.api.operations.agents import RunAgent
from sandroom.api.operations.rooms import Exec
from sandroom.api.results import Result
from sandroom.api.specs import MissingSecret, Network
from sandroom.api.stored_rooms import AgentState
from sandroom.api.tenants import TenantPolicy
from sandroom.rooms.features import commands
from sandroom.rooms.identity import RoomIdentity
from sandroom.rooms.open_room import OpenLinuxRoom
from sandroom.rooms.run_store import RunStore
from sandroom.workloads.agents.adapter import AgentAdapter
from sandroom.workloads.agents.probe import refusals, repository_error
from sandroom.workloads.agents.recipes import ADAPTERS, recipe
from sandroom.workloads.agents.workspace import Workspace, why_failed

_KEPT_STDERR = 4096
_MAX_REFUSALS = 3  # of the first request, which some CLIs would retry for ever
_REMEMBERED_CONVERSATIONS = 1000
# What a CLI says if a conversation's files were removed, or it was killed before saving them.
_LOST = re.compile(r"No conversation found|no rollout found|Session not found")


class _CliOutput(Capture):
    """Hands stdout to the adapter, and keeps the end of stderr."""

    def __init__(self, adapter: AgentAdapter) -> None:
        super().__init__(0)
        self.aborted = asyncio.get_running_loop().create_future()
        self._adapter = adapter

    def __call__(self, number: int, data: bytes) -> None:
        if number == 2:
            self.buffers["stderr"] = io.BytesIO((self.kept["stderr"] + data)[-_KEPT_STDERR:])
        elif not self.aborted.done():
            self._adapter.feed(data)
            if self._adapter.should_abort:
                self.aborted.set_result(None)


def failure(adapter: AgentAdapter, done: Result | None) -> str | None:
    """Returns why a run failed, if it did. Each CLI exits with 0 after a denied edit."""
    if done and done.stopped_by:
        return why_failed(done)
    if adapter.error or not done:
        return adapter.error
    if adapter.denials:
        return f"{adapter.denials[0].tool} was denied: {adapter.denials[0].text}"
    if not done.ok:
        return why_failed(done)
    return None if adapter.is_finished else "It ended before it had finished its answer."


def _difference(total: AgentUsage, earlier: AgentUsage) -> AgentUsage:
    if total.input_tokens < earlier.input_tokens:  # the CLI has lost count, or said nothing
        return total
    return AgentUsage(
        input_tokens=total.input_tokens - earlier.input_tokens,
        cached_tokens=max(total.cached_tokens - earlier.cached_tokens, 0),
        output_tokens=max(total.output_tokens - earlier.output_tokens, 0),
        cost=total.cost and round(max(total.cost - (earlier.cost or 0), 0), 10),
    )


def describe(room: RoomIdentity, state: AgentState) -> AgentInfo:
    return AgentInfo(
        id=room.id,
        name=state.name,
        version=recipe(state.name).version,
        model=state.model,
        permission_mode=state.mode,
        state=room.state,
        created=room.created,
        enforced=room.enforced,
    )


def _rules_for(repository: Site | None) -> list[str]:
    return Remote(repository, "", None).rules if repository else []


class LiveAgent:
    """Runs tasks in one instance of an agent's room, one at a time."""

    saves_memory = True

    def __init__(self, store: RunStore, opened: OpenLinuxRoom, state: AgentState) -> None:
        self.room = room = opened.room
        self._network = opened.network
        self._store = store
        self._state = state
        provider, no_key = provider_of(state.name, state.model), MissingSecret("", ())
        self._setup = Setup(state.name, provider, state.site, no_key, state.model, state.mode)
        self._workspace = Workspace(room, state)
        self._lock = asyncio.Lock()
        self._totals = state.totals

    @property
    def is_busy(self) -> bool:
        return self._lock.locked()

    def stopped(self) -> AbstractAsyncContextManager[None]:
        return nullcontext()  # its runs have ended with their calls

    async def _allow_remote(self, remote: Remote | None) -> None:
        """Replaces the last repository's network rules and token with this one's."""
        room, earlier = self.room, _rules_for(self._state.repository)
        network = room.spec.network or Network()
        allow = [rule for rule in network.allow if rule not in earlier]
        network = replace(network, allow=(*allow, *(remote.rules if remote else ())))
        token = remote.token if remote else None
        secrets = {name: each for name, each in room.spec.secrets.items() if name != GIT_TOKEN}
        secrets |= {GIT_TOKEN: token} if token else {}
        room.audit.record("network.changed", allow=network.allow, secrets=list(secrets))
        room.identity.spec = replace(room.spec, network=network, secrets=secrets)
        self._state.repository = remote.site if remote else None
        self._network.set_secret(GIT_TOKEN, token)
        await self._network.set_network(network)

    async def _clone(self, remote: Remote, ref: str | None) -> None:
        room, site, started = self.room, self._state.repository, time.time()
        earlier = Remote(site, "", room.spec.secrets.get(GIT_TOKEN)) if site else None
        await self._allow_remote(remote)
        try:
            url = remote.site.url(remote.login(room.env.get(GIT_TOKEN, "")))
            if not (done := await self._workspace.fetch(url, ref)).ok:
                raise await repository_error(
                    self._store, room, remote.site, started, why_failed(done)
                )
            await self._workspace.install()
        except BaseException:
            if not room.why_closed:
                await self._allow_remote(earlier)
            raise

    async def _load(self, op: RunAgent, remote: Remote | None) -> None:
        if remote:
            await self._clone(remote, op.ref)
        elif op.archive is not None:
            await self._workspace.unpack(op.archive)
            await self._workspace.install()
            if self._state.repository:
                await self._allow_remote(None)
        else:
            return
        self._state.last = None

    async def _run_cli(
        self, adapter: AgentAdapter, argv: list[str], prompt: bytes, timeout: float | None
    ) -> Result | None:
        """Runs the CLI to its end. Returns None if it was stopped because it could not succeed."""
        room, site, started = self.room, self._setup.site, time.time()
        payload, cwd = await commands.command_payload(room, Exec(room=room.id, command=argv))
        output = _CliOutput(adapter)
        running = asyncio.create_task(
            commands.run_to_end(room, payload, cwd, prompt, output, timeout)
        )
        try:
            while not (running.done() or adapter.should_abort):
                poll_timeout = None if adapter.was_answered else 1 + (time.time() - started) / 10
                ends = [running, output.aborted]
                await asyncio.wait(ends, timeout=poll_timeout, return_when=asyncio.FIRST_COMPLETED)
                if not (adapter.was_answered or adapter.should_abort):
                    reasons = await refusals(self._store, room, site, started)
                    if len(reasons) >= (1 if running.done() else _MAX_REFUSALS):
                        adapter.abort(f"No request got to the model. {reasons[-1]}")
            if not running.done():
                return None
            adapter.feed(b"\n")
            return running.result()
        finally:
            running.cancel()  # this kills the CLI, with all that it started
            await asyncio.gather(running, return_exceptions=True)

    def _record_usage(self, adapter: AgentAdapter) -> AgentUsage:
        """Returns this run's usage, and remembers the conversation if the model has answered."""
        if not (name := adapter.conversation) or not (adapter.was_answered or name in self._totals):
            return adapter.usage
        earlier = self._totals.pop(name, AgentUsage())
        self._totals[name] = adapter.usage if adapter.usage.input_tokens else earlier
        if len(self._totals) > _REMEMBERED_CONVERSATIONS:
            del self._totals[next(iter(self._totals))]
        self._state.last = name
        return _difference(adapter.usage, earlier) if adapter.counts_earlier_runs else adapter.usage

    async def _run_task(
        self, conversation: str | None, prompt: bytes, timeout: float | None, emit: Emit | None
    ) -> AgentResult:
        await self._workspace.begin()
        adapter = ADAPTERS[self._setup.name](lambda line: emit and emit("stdout", line))
        argv, started = adapter.command(self._setup, conversation), time.perf_counter()
        denials = self.room.audit.denials.count
        try:
            done = await self._run_cli(adapter, argv, prompt, timeout)
        finally:
            usage = self._record_usage(adapter)
        seconds = time.perf_counter() - started
        error, diff = failure(adapter, done), ""
        if conversation and error and not adapter.was_answered and _LOST.search(error):
            del self._totals[conversation]
            self._state.last = None
            error = "The CLI no longer has that conversation. The next run begins a new one."
        try:
            diff = await self._workspace.diff()
        except (RepositoryError, SpawnError, FileError) as problem:
            error = f"{error or ''} {problem.message} {problem.hint}".lstrip()
        return AgentResult(
            ok=error is None,
            error=error,
            text=adapter.text,
            diff=diff,
            usage=usage,
            denials=adapter.denials,
            network_denials=self.room.audit.denials.since(denials),
            events=adapter.events,
            truncated=adapter.truncated,
            conversation=adapter.conversation if adapter.conversation in self._totals else None,
            stopped_by=done.stopped_by if done else None,
            seconds=seconds,
        )

    def _remote_of(self, op: RunAgent, policy: TenantPolicy | None) -> Remote | None:
        if op.repo is None:
            if op.ref is not None or op.git_token is not None:
                raise InvalidRequestError("ref and git_token go with a repository's URL.")
            return None
        if op.archive is not None:
            raise InvalidRequestError("Give either repo or archive, not both.")
        remote = Remote.of(op.repo, op.git_token)
        check_ref(op.ref)
        if policy:
            policy.check_network(Network(allow=remote.rules))
        return remote

    async def run(
        self, op: RunAgent, policy: TenantPolicy | None, emit: Emit | None
    ) -> AgentResult:
        room, remote = self.room, self._remote_of(op, policy)
        prompt, timeout = check_prompt(op.prompt), deadline(op.timeout, room.quota.timeout)
        variable = self._setup.provider.key_variable
        if isinstance(room.spec.secrets.get(variable), MissingSecret):
            raise ConflictError(
                "The agent's key has not been given again since its server restarted.",
                f"Send it to /api/agents/{room.id}/connect, or set the secret {variable}.",
            )
        async with self._lock:
            if isinstance(op.resume, str) and op.resume not in self._totals:
                raise NotFoundError(f"This agent has no conversation {op.resume!r:.80}.")
            room.audit.record("agent.run", prompt=op.prompt, repo=remote and remote.site.url())
            room.hold()
            try:
                await self._load(op, remote)
                conversation = self._state.last if op.resume is True else op.resume or None
                result = await self._run_task(conversation, prompt, timeout, emit)
            except BaseException as error:
                code = getattr(error, "code", "interrupted")
                room.audit.record_end("agent.run.failed", error=code)
                raise
            finally:
                room.release()
        outcome = {"ok": result.ok, "stopped_by": result.stopped_by, "denials": len(result.denials)}
        room.audit.record_end("agent.run.done", **outcome, **asdict(result.usage))
        return result
