"""doctor: starts a real room, and says what holds in it."""

import platform
import re
import warnings
from typing import Any

import click

from sandroom.cli.logs import json_flag, print_json
from sandroom.model.errors import SandroomError, SandroomWarning, WallUnavailableError
from sandroom.model.settings import Settings, printable
from sandroom.sdk.room import Room

_NO_ROOT = "no: it needs the uidmap package, and a range in /etc/subuid and /etc/subgid"
_OLD_KERNEL = (
    "before Linux 6.6, a room cannot remove or replace a folder that comes from packages= or a "
    "copy-on-write mount"
)


def _try_container() -> dict[str, Any]:
    warnings.simplefilter("ignore", SandroomWarning)  # they are part of the report
    try:
        with Room() as room:
            cell = room.run("import sys; sys.version.split()[0]")
            if not cell.ok:
                raise WallUnavailableError(
                    f"Python does not run in a room: {cell.stderr.strip()[-500:]}",
                    "Set SANDROOM_PYTHON to another interpreter.",
                )
            return {"works": True, "python": cell.value, "enforced": room.enforced}
    except SandroomError as error:
        return {
            "works": False,
            "error": {"code": error.code, "message": error.message, "hint": error.hint},
        }


@click.command()
@json_flag
def doctor(as_json: bool) -> int:
    """Say what this machine can do, and how to get what it lacks."""
    machine = f"{platform.system()} {platform.release()} {platform.machine()}"
    home, container = Settings.from_environment().home, _try_container()
    rows = {
        "machine": machine,
        "home": home,
        "container": "works" if container["works"] else "unavailable",
    }
    if as_json:
        print_json({"machine": machine, "home": home, "walls": {"container": container}})
        return 0 if container["works"] else 1
    if enforced := container.get("enforced"):
        rows |= enforced.mechanisms | {"python": str(container["python"])}
        if tuple(map(int, re.findall(r"\d+", platform.release())[:2])) < (6, 6):
            rows["note"] = _OLD_KERNEL
        rows["user=root"] = "works" if enforced.root_user else _NO_ROOT
        rows |= {"warning": " ".join(enforced.warnings)} if enforced.warnings else {}
    else:
        rows |= {"cause": container["error"]["message"], "remedy": container["error"]["hint"]}
    for name, text in rows.items():
        click.echo(f"{name:10} {printable(text)}")
    return 0 if container["works"] else 1
