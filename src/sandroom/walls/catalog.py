"""The walls that there are, and what each can do. Importing it loads no driver."""

from sandroom.api.errors import InvalidRequestError, suggestion
from sandroom.api.settings import Settings
from sandroom.api.tenants import TenantPolicy
from sandroom.walls import container, gvisor, isolate, microvm
from sandroom.walls.capabilities import Capabilities

_PACKAGES = (container, isolate, gvisor, microvm)
WALLS: dict[str, Capabilities] = {wall.CAPABILITIES.name: wall.CAPABILITIES for wall in _PACKAGES}
PREPARE = {wall.CAPABILITIES.name: wall.prepare for wall in _PACKAGES}
# The default wall. It needs nothing installed, and the other Linux walls run inside it.
BASE = container.CAPABILITIES


def capabilities(name: str) -> Capabilities:
    if name not in WALLS:
        raise InvalidRequestError(f"There is no wall {name!r}.", suggestion(name, list(WALLS)))
    return WALLS[name]


def default_wall(settings: Settings) -> Capabilities:
    """The wall that SANDROOM_WALL names."""
    choices = [wall.name for wall in WALLS.values() if wall.runs_programs]
    if settings.wall and settings.wall not in choices:
        raise InvalidRequestError(
            f"SANDROOM_WALL cannot be {settings.wall!r}.", f"Use one of: {', '.join(choices)}."
        )
    return WALLS[settings.wall] if settings.wall else BASE


def wall_for_language(language: str) -> Capabilities:
    """The first wall whose cells are in that language."""
    return next(wall for wall in WALLS.values() if wall.language == language)


def permitted_walls(policy: TenantPolicy | None) -> tuple[str, ...]:
    if policy is None or policy.walls is None:
        return tuple(WALLS)
    return policy.walls
