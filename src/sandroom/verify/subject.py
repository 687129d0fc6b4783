"""What is being verified: one wall, under one policy, here or on a server."""

import os
from dataclasses import dataclass, field
from typing import Any, cast

from msgspec import Struct

from sandroom.api.metering import RateCard
from sandroom.api.results import Enforced
from sandroom.api.specs import Mount
from sandroom.sdk.handles.room_options import RoomOptions
from sandroom.sdk.policy import Policy
from sandroom.sdk.transport.client import Client
from sandroom.walls import catalog
from sandroom.walls.capabilities import Capabilities

_DOORS = ("mounts", "network", "secrets", "functions")


class Goals(Struct, frozen=True, kw_only=True):
    """The user's task, and what they ask of it."""

    workload: str = "basic"
    samples: int = 10
    max_seconds: float | None = None
    max_cost: float | None = None
    rates: RateCard | None = None


def _harmless(mount: Mount) -> Mount:
    copies = mount.mode != "ro" and not os.path.isfile(mount.source)
    return Mount(mount.source, mount.target, copy_on_write=copies)


@dataclass
class Subject:
    wall: str
    policy: Policy  # an inert one
    client: Client | None
    policy_file: str | None = None
    goals: Goals = field(default_factory=Goals)
    enforced: Enforced = field(init=False)
    is_here: bool = False  # its rooms' host sees our files and our loopback
    rooms: list[str] = field(default_factory=list)  # the ids of all that were made
    secrets: list[str] = field(default_factory=list)
    latency: dict[str, list[float]] = field(default_factory=dict)

    @property
    def capabilities(self) -> Capabilities:
        return catalog.capabilities(self.wall)

    @property
    def options(self) -> RoomOptions:
        return self.policy.options

    def room_options(self, *, doors: bool) -> RoomOptions:
        """No write reaches a mount. A seed or clock would make all rooms alike, as it should."""
        left_out = ("seed", "clock", *(() if doors else _DOORS))
        kept: dict[str, Any] = {k: v for k, v in self.options.items() if k not in left_out}
        kept["mounts"] = list(map(_harmless, kept.get("mounts", ())))
        kept |= {"wall": self.wall, "client": self.client, "labels": {"made-by": "verify"}}
        return cast(RoomOptions, kept)

    def doors(self) -> dict[str, str]:
        options = self.options
        network = options.get("network")
        opened = {
            "mounts": [f"{m.source} at {m.target} ({m.mode})" for m in options.get("mounts") or ()],
            "network": [*network.allow, *["package registries"] * network.registries]
            if network
            else [],
            "secrets": [
                f"{name} for {', '.join(secret.hosts)}"
                for name, secret in (options.get("secrets") or {}).items()
            ],
            "host functions": list(options.get("functions") or ()),
            "ports": list(map(str, self.policy.expose)),
            "variables": list(options.get("env") or ()),
        }
        return {door: "; ".join(uses) or "shut" for door, uses in opened.items()}
