"""Makes a new room look as programs for E2B expect."""

import asyncio

from sandroom.api.operations import rooms as ops
from sandroom.api.specs import WORKSPACE
from sandroom.server.e2b.sandbox import Sandbox

_TIMEOUT = 20
# It may fail in an unusual image, which then goes without.
_EXTEND_PROFILE = """
own="export PATH='$PATH' # Sandroom"
while IFS= read -r line; do [ "$line" = "$own" ] && own=; done </etc/profile
prompt='[ -z "$PS1" ] || [ -z "$BASH" ] || PS1="\\u@\\h:\\w\\\\$ "'
[ -z "$own" ] || printf '\\n%s\\n%s\\n' "$own" "$prompt" >>/etc/profile
"""


def _shell(sandbox: Sandbox, script: str, user: str | None) -> ops.Exec:
    timeout_seconds = min(sandbox.info.enforced.timeout or _TIMEOUT, _TIMEOUT)
    command = ["/bin/sh", "-c", script]
    return ops.Exec(room=sandbox.id, command=command, user=user, timeout=timeout_seconds)


async def provision(sandbox: Sandbox) -> None:
    """Makes login shells keep the image's PATH, and notes where relative paths start."""
    root = "root" if sandbox.info.enforced.root_user else None
    found, _ = await asyncio.gather(
        sandbox.call(_shell(sandbox, 'printf "%s\\n" "$PWD"; cd && printf %s "$PWD"', None)),
        sandbox.call(_shell(sandbox, _EXTEND_PROFILE, root)),
    )
    workdir, _, home = found.stdout[:4096].partition("\n")
    await sandbox.set_attributes(
        home=home or workdir or "/", workdir="" if workdir == WORKSPACE else workdir
    )
