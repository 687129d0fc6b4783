"""Creates, resumes and deletes sessions.

Saved state may have been edited, so it holds none of a room's options. They come from the client.
"""

import hashlib
import os
import uuid
from typing import Any, Literal, Unpack

import msgspec
from agents.sandbox import Manifest
from agents.sandbox.entries import Mount as StorageMount
from agents.sandbox.errors import MountConfigError, WorkspaceStartError
from agents.sandbox.session import SandboxSession, SandboxSessionState
from agents.sandbox.session.dependencies import Dependencies
from agents.sandbox.session.manager import Instrumentation
from agents.sandbox.session.sandbox_client import BaseSandboxClient, BaseSandboxClientOptions
from agents.sandbox.snapshot import SnapshotBase, SnapshotSpec, resolve_snapshot
from agents.sandbox.workspace_paths import sandbox_path_grant_host_path

from sandroom.api.errors import ConflictError, InvalidRequestError, NotFoundError, RoomClosedError
from sandroom.api.operations.rooms import GetRoom
from sandroom.api.specs import Mount
from sandroom.integrations.common import eval_options
from sandroom.integrations.images import stored_or_pulled
from sandroom.integrations.openai_agents.session import RoomSandboxSession, RoomSandboxSessionState
from sandroom.sdk.handles.async_room import AsyncRoom
from sandroom.sdk.handles.room_options import RoomOptions
from sandroom.sdk.transport.routing import link_for

_SESSION_LABEL, _GRANTS_LABEL = "openai_agents.session", "openai_agents.grants"


class RoomSandboxClientOptions(BaseSandboxClientOptions):
    """The options of one session. All else about its room is an argument of the client."""

    model_config = {"extra": "forbid"}  # noqa: RUF012

    type: Literal["sandroom"] = "sandroom"
    image: str | None = None
    exposed_ports: tuple[int, ...] = ()


def _digest_of_grants(options: RoomOptions) -> str:
    """Sums up all that the options let a room do. No secret's value goes into it."""
    stated: dict[str, Any] = dict(options)
    grants = {name: stated.get(name) or None for name in ("wall", "sudo", "network", "mounts")}
    grants |= {name: sorted(stated.get(name) or ()) for name in ("functions", "databases")}
    grants["limits"] = stated["limits"]
    grants["secrets"] = {name: s.hosts for name, s in (stated.get("secrets") or {}).items()}
    return hashlib.sha256(msgspec.json.encode(grants, order="sorted")).hexdigest()


def _granted_mounts(manifest: Manifest) -> list[Mount]:
    for path, entry in manifest.iter_entries():
        if isinstance(entry, StorageMount):
            raise MountConfigError(
                message=f"A room cannot mount the remote storage at {path}. Mount it on the host, "
                "and give its folder as the host_path of a path grant."
            )
    return [
        Mount(sandbox_path_grant_host_path(grant), grant.path, writable=not grant.read_only)
        for grant in manifest.extra_path_grants
        if grant.host_path is not None
    ]


class RoomSandboxClient(BaseSandboxClient[RoomSandboxClientOptions | None]):
    """Gives each session a room. It takes the options of `Room`, over those of a `policy` file."""

    backend_id = "sandroom"
    supports_default_options = True

    def __init__(
        self,
        *,
        policy: str | os.PathLike[str] | None = None,
        instrumentation: Instrumentation | None = None,
        dependencies: Dependencies | None = None,
        **options: Unpack[RoomOptions],
    ) -> None:
        self._options = eval_options(policy, **options)
        AsyncRoom(**self._options)  # checks them, and starts nothing
        self._instrumentation = instrumentation or Instrumentation()
        self._dependencies = dependencies

    def _room_options(self, state: RoomSandboxSessionState, image: str | None) -> RoomOptions:
        options = self._options.copy()
        options["mounts"] = [*(options.get("mounts") or ()), *_granted_mounts(state.manifest)]
        options["labels"] = {
            **(options.get("labels") or {}),
            _SESSION_LABEL: state.session_id.hex,
            _GRANTS_LABEL: _digest_of_grants(options),
        }
        chosen = options.get("image") or (None if options.get("snapshot") else image)
        options["image"] = stored_or_pulled(chosen) if isinstance(chosen, str) else chosen
        return options

    async def _session(
        self, state: RoomSandboxSessionState, room: AsyncRoom, options: RoomOptions
    ) -> SandboxSession:
        env = await state.manifest.environment.resolve()
        inner = RoomSandboxSession(state, room, env, options.get("mounts") or ())
        return self._wrap_session(inner, instrumentation=self._instrumentation)

    async def create(
        self,
        *,
        snapshot: SnapshotSpec | SnapshotBase | None = None,
        manifest: Manifest | None = None,
        options: RoomSandboxClientOptions | None = None,
    ) -> SandboxSession:
        options = options or RoomSandboxClientOptions()
        if not isinstance(options, RoomSandboxClientOptions):
            raise TypeError("RoomSandboxClient takes RoomSandboxClientOptions, or none.")
        if options.image and (self._options.get("image") or self._options.get("snapshot")):
            raise InvalidRequestError("The client has its image already.", "Name only one.")
        session_id = uuid.uuid4()
        state = RoomSandboxSessionState(
            session_id=session_id,
            manifest=self._validate_manifest_for_create(manifest or Manifest()),
            snapshot=resolve_snapshot(snapshot, str(session_id)),
            exposed_ports=options.exposed_ports,
        )
        room_options = self._room_options(state, options.image)
        session = await self._session(state, AsyncRoom(**room_options), room_options)
        await session._inner.open_room()
        return session

    async def _live_room(self, room_id: str, options: RoomOptions) -> AsyncRoom | None:
        """Connects to a session's room if it still lives, once it is shown to be the right one."""
        client, labels = options.get("client"), options.get("labels") or {}
        try:
            info = await link_for(client, blocks=False).call(GetRoom(room=room_id))
            if info.state == "closed":
                return None
            if info.labels.get(_SESSION_LABEL) != labels[_SESSION_LABEL]:
                raise ConflictError(f"Room {room_id} is not this session's.", "Start a new one.")
            if info.labels.get(_GRANTS_LABEL) != labels[_GRANTS_LABEL]:
                raise ConflictError(
                    f"The session's room {room_id} has another wall, or other limits or doors, "
                    "than this client gives.",
                    "Use the same options. Or close that room, to resume from the snapshot.",
                )
            secrets, functions = options.get("secrets"), options.get("functions")
            return await AsyncRoom.connect(
                room_id, secrets=secrets, functions=functions, client=client
            )
        except (NotFoundError, RoomClosedError):
            return None

    async def resume(self, state: SandboxSessionState) -> SandboxSession:
        """Goes on in the same room if it lives, or else in a new one, from the snapshot."""
        if not isinstance(state, RoomSandboxSessionState):
            raise TypeError("RoomSandboxClient resumes only a RoomSandboxSessionState.")
        state.assert_path_grants_rebound()
        options = self._room_options(state, state.image_id)
        if state.room_id and (room := await self._live_room(state.room_id, options)):
            session = await self._session(state, room, options)
        else:
            room, session = None, await self._session(state, AsyncRoom(**options), options)
        has_workspace = bool(room) and state.workspace_root_ready
        try:
            if state.was_started and not has_workspace:
                await _check_restorable(session)
            if not room:
                await session._inner.open_room()
        except BaseException:
            await session._aclose_dependencies()
            raise
        session._inner._set_start_state_preserved(has_workspace)
        return session

    async def delete(self, session: SandboxSession) -> SandboxSession:
        if not isinstance(session._inner, RoomSandboxSession):
            raise TypeError("RoomSandboxClient deletes only its own sessions.")
        await session._inner.close_room()
        return session

    def deserialize_session_state(self, payload: dict[str, object]) -> SandboxSessionState:
        return self._deserialize_session_state_payload(payload, RoomSandboxSessionState)


async def _check_restorable(session: SandboxSession) -> None:
    """Left to itself, the framework would start over from the manifest, and say nothing."""
    state = session.state
    if not await state.snapshot.restorable(dependencies=session.dependencies):
        raise WorkspaceStartError(
            path=session._workspace_root_path(),
            message="The session's room has ended, and there is no snapshot of its workspace. "
            "Start a new session. Give it a snapshot, or give the client keep=True.",
            context={"room": state.room_id, "snapshot": state.snapshot.id},
            retryable=False,
        )
