"""A sandbox client for the OpenAI Agents SDK: `SandboxRunConfig(client=RoomSandboxClient())`."""

from sandroom.integrations.openai_agents.client import RoomSandboxClient, RoomSandboxClientOptions
from sandroom.integrations.openai_agents.session import RoomSandboxSession, RoomSandboxSessionState

__all__ = [
    "RoomSandboxClient",
    "RoomSandboxClientOptions",
    "RoomSandboxSession",
    "RoomSandboxSessionState",
]
