"""The isolate wall: JavaScript in WebAssembly, inside the host's own process.

guest/isolate is the other end, and js/ has the same host for JavaScript programs.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from sandroom.api.isolate_specs import isolate_quota
from sandroom.walls.capabilities import Capabilities

if TYPE_CHECKING:
    from sandroom.walls.driver import Driver, Host

CAPABILITIES = Capabilities(
    name="isolate",
    strength=0,
    language="javascript",
    runs_programs=False,
    captures=("files", "variables"),
    writable_mounts=False,
    counts_gas=True,
    unsupported_options=(
        "packages",
        "preload",
        "mounts",
        "image",
        "databases",
        "files_only",
        "keep",
        "sudo",
        "entrypoint",
    ),
    resolve_limits=isolate_quota,
)


async def prepare(host: "Host") -> "Driver[Any]":
    import asyncio  # a bare isolate does without it

    # Loading wasmtime is slow enough to stall the other rooms on the event loop.
    await asyncio.to_thread(import_module, f"{__name__}.driver")
    from sandroom.walls.isolate.driver import IsolateDriver

    return IsolateDriver()
