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
    """The user's workload, and the time and cost that they accept for it."""

    workload: str = "basic"
    samples: int = 10
    max_seconds: float | None = None
    max_cost: float | None = None
    rates: RateCard | None = None


def _without_host_writes(mount: Mount) -> Mount:
    copies = mount.mode != "ro" and not os.path.isfile(mount.source)
    return Mount(mount.source, mount.target, copy_on_write=copies)


@dataclass
class Subject:
    """The configuration under test, and what its checks have recorded so far."""

    wall: str
    policy: Policy  # loaded with inert=True, so it has no real secret or function
    client: Client | None
    policy_file: str | None = None
    goals: Goals = field(default_factory=Goals)
    enforced: Enforced = field(init=False)
    is_here: bool = False  # whether the rooms' host shares the verifier's files and loopback
    rooms: list[str] = field(default_factory=list)  # the id of every room that a check made
    secrets: list[str] = field(default_factory=list)
    latency: dict[str, list[float]] = field(default_factory=dict)

    @property
    def capabilities(self) -> Capabilities:
        return catalog.capabilities(self.wall)

    @property
    def options(self) -> RoomOptions:
        return self.policy.options

    def room_options(self, *, doors: bool) -> RoomOptions:
        """Returns the policy's options, changed so that no write reaches a host folder.

        A fixed seed or clock is left out, because it rightly makes all rooms alike.
        """
        left_out = ("seed", "clock", *(() if doors else _DOORS))
        kept: dict[str, Any] = {k: v for k, v in self.options.items() if k not in left_out}
        kept["mounts"] = list(map(_without_host_writes, kept.get("mounts", ())))
        kept |= {"wall": self.wall, "client": self.client, "labels": {"made-by": "verify"}}
        return cast(RoomOptions, kept)

    def doors(self) -> dict[str, str]:
        """Describes how the policy leaves each door, for the report."""
        options = self.options
        allowed: list[str] = []
        if network := options.get("network"):
            allowed += network.allow
            if network.registries:
                allowed.append("package registries")
        opened = {
            "mounts": [f"{m.source} at {m.target} ({m.mode})" for m in options.get("mounts") or ()],
            "network": allowed,
            "secrets": [
                f"{name} for {', '.join(secret.hosts)}"
                for name, secret in (options.get("secrets") or {}).items()
            ],
            "host functions": list(options.get("functions") or ()),
            "ports": list(map(str, self.policy.expose)),
            "variables": list(options.get("env") or ()),
        }
        return {door: "; ".join(uses) or "shut" for door, uses in opened.items()}
