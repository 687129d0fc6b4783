"""The host names of E2B_DOMAIN: api.DOMAIN, and PORT-SANDBOX.DOMAIN for each port of a sandbox."""

import re
from typing import NamedTuple

from starlette.datastructures import Headers
from starlette.types import Scope

from sandroom.rooms.doors.browser_hosts import is_loopback
from sandroom.server.options import Options
from sandroom.server.previews.hosts import preview_label, preview_suffix

OWN_PORTS = (49983, 49999)  # of E2B's daemon and its interpreter, which the server stands in for
# With no domain in a reply, the SDKs would make host names of E2B's own. This one never resolves.
_NOWHERE = "sandroom.invalid"
_LABEL = re.compile(r"api|([1-9][0-9]{0,4})-(rm-[0-9a-f]{1,64})")


class Host(NamedTuple):
    """What a request's Host names. For the API, both fields are empty."""

    port: int
    room: str


class Domain:
    """The domain of --preview-url. Without one, a server on the loopback has `localhost`."""

    def __init__(self, options: Options, *, has_default: bool) -> None:
        is_local = has_default and options.host in ("127.0.0.1", "::1", "localhost")
        self._suffix = preview_suffix(options) or (".localhost" if is_local else "")
        self._stated = (options.preview_url or "").partition("*.")[2]
        self._api_is_taken = not self._stated and "api.localhost" in options.hostnames

    def name_for(self, scope: Scope) -> str:
        """Gives the domain, with any port, as the sender of this request can reach it."""
        headers = Headers(scope=scope)
        if self._stated or not (self._suffix and (is_loopback(headers) or self.host_of(scope))):
            return self._stated or _NOWHERE
        port = re.search(r":[0-9]+$", headers["host"])
        return "localhost" + (port[0] if port else "")

    def host_of(self, scope: Scope) -> Host | None:
        if not (found := _LABEL.fullmatch(preview_label(scope, self._suffix) or "")):
            return None
        if not found[1]:
            return None if self._api_is_taken else Host(0, "")
        return Host(int(found[1]), found[2]) if int(found[1]) < 65536 else None
