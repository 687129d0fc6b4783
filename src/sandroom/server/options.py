"""How the operator has set the server up."""

from msgspec import Struct

from sandroom.api.metering import RateCard
from sandroom.api.specs import RoomSpec


class Options(Struct, frozen=True, kw_only=True):
    host: str = "127.0.0.1"
    port: int = 8700
    tls_cert: str | None = None
    tls_key: str | None = None
    hostnames: tuple[str, ...] = ()  # by which clients reach it, beside addresses and localhost
    origins: tuple[str, ...] = ()  # of other sites whose pages may call it
    preview_url: str | None = None  # such as https://*.preview.example.com
    drain_seconds: float = 30
    save_seconds: float = 45  # with 0, rooms are closed instead
    rates: RateCard | None = None
    mcp_room: RoomSpec = RoomSpec()
