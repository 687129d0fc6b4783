"""Operations on a room's host functions."""

from sandroom.api.operations.base import OnRoom


class DescribeFunctions(OnRoom[str], frozen=True, kw_only=True):
    """Declare the room's host functions, for a model's prompt."""

    scope, route = "rooms", "GET /api/rooms/{room}/functions"
    wakes_room = False
    needs_programs = False
    language: str | None = None  # "typescript" or "python"; by default, that of the wall's cells
