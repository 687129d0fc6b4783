"""E2B's settings for the traffic that comes to a sandbox's ports."""

import re
from typing import Any

from msgspec import Struct

from sandroom.api.errors import InvalidRequestError
from sandroom.server.e2b.fields import parse


class Ingress(Struct, kw_only=True, rename="camel", omit_defaults=True):
    allow_public_traffic: bool | None = None
    expose_localhost_ports: bool | None = None
    mask_request_host: str | None = None

    def host_for(self, port: int) -> str:
        """Gives the Host that the sandbox's server sees, or nothing if that is the visitor's."""
        return (self.mask_request_host or "").replace("${PORT}", str(port))


def split_settings(settings: dict[str, Any]) -> tuple[Ingress, dict[str, Any]]:
    """Takes these settings out of a new sandbox's `network`, and gives the others with them."""
    others = dict(settings)
    own = {name: others.pop(name, None) for name in Ingress.__struct_encode_fields__}
    wanted = parse(own, Ingress)
    if not re.fullmatch(r"[\w.:\[\]-]{0,260}", wanted.host_for(1), re.ASCII):
        raise InvalidRequestError("mask_request_host is not a host.", 'Try "localhost:${PORT}".')
    return wanted, others
