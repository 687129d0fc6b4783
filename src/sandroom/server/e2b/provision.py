"""Makes a new room look as programs for E2B expect."""

import asyncio
from contextlib import suppress

from sandroom.api.errors import ForbiddenError, SpawnError
from sandroom.api.operations import rooms as ops
from sandroom.api.specs import WORKSPACE
from sandroom.images.bare_root import CELL_RUNNER
from sandroom.server.e2b.sandbox import Sandbox

_TIMEOUT = 20
# Each step may fail in an unusual image, which then goes without.
# guest/python/_sandroom/sudo.py sends its requests to the FIFO that this script serves.
_AS_ROOT = f"""
own="export PATH='$PATH' # Sandroom"
while IFS= read -r line; do [ "$line" = "$own" ] && own=; done </etc/profile
prompt='[ -z "$PS1" ] || [ -z "$BASH" ] || PS1="\\u@\\h:\\w\\\\$ "'
[ -z "$own" ] || printf '\\n%s\\n%s\\n' "$own" "$prompt" >>/etc/profile

python=$(command -v python3) || exit
sudo="$python -I -S {CELL_RUNNER}/_sandroom/sudo.py" fifo=/dev/shm/.sudo
IFS=:
for folder in $PATH; do
    [ -d "$folder" ] && [ -w "$folder" ] || continue
    printf '#!/bin/sh\\nexec %s ask "$@"\\n' "$sudo" >"$folder/sudo" && chmod 755 "$folder/sudo"
    break
done
unset IFS
mkfifo -m 622 $fifo || exit
exec 3<>$fifo
cd /
while read -r name <&3; do ($sudo serve "$name" 3<&- &); done >/dev/null 2>&1 &
"""


def _shell(sandbox: Sandbox, script: str, user: str | None) -> ops.Exec:
    timeout_seconds = min(sandbox.info.enforced.timeout or _TIMEOUT, _TIMEOUT)
    command = ["/bin/sh", "-c", script]
    return ops.Exec(room=sandbox.id, command=command, user=user, timeout=timeout_seconds)


def _as_root(sandbox: Sandbox) -> ops.Exec:
    return _shell(sandbox, _AS_ROOT, "root" if sandbox.info.enforced.root_user else None)


async def provision_again(sandbox: Sandbox) -> None:
    """Starts sudo's server in a room that has a new instance, as after a restart."""
    if sandbox.attributes.instance != (instance := sandbox.info.instance):
        with suppress(ForbiddenError, SpawnError):  # the request itself may still work
            await sandbox.call(_as_root(sandbox))
            await sandbox.set_attributes(instance=instance)


async def provision(sandbox: Sandbox) -> None:
    """Makes sudo work and login shells keep the image's PATH. Notes where relative paths start."""
    found, _ = await asyncio.gather(
        sandbox.call(_shell(sandbox, 'printf "%s\\n" "$PWD"; cd && printf %s "$PWD"', None)),
        sandbox.call(_as_root(sandbox)),
    )
    workdir, _, home = found.stdout[:4096].partition("\n")
    await sandbox.set_attributes(
        home=home or workdir or "/",
        workdir="" if workdir == WORKSPACE else workdir,
        instance=sandbox.info.instance,
    )
