"""The `doctor` command, which starts a room behind each wall and says what is enforced in it."""

import os
import platform
import warnings
from typing import Any

import click

from sandroom.api.errors import SandroomError, SandroomWarning, WallUnavailableError
from sandroom.api.results import Enforced
from sandroom.api.settings import Settings, printable
from sandroom.cli import storage_report
from sandroom.cli.tables import json_flag, print_json
from sandroom.images.apt_layer import why_no_apt
from sandroom.linux import libc
from sandroom.linux.host.distribution import distribution
from sandroom.linux.host.environment import environment
from sandroom.linux.host.restrictions import cgroup_remedy, kernel_version, range_remedy
from sandroom.sdk.handles.room import Room
from sandroom.walls.capabilities import Capabilities
from sandroom.walls.catalog import BASE, WALLS

_NO_CGROUP = "none for memory, so a room can pass its limit for a moment."
_OVERLAYFS = 0x794C7630
_HOME_ON_OVERLAY = (
    "on an overlay, which cannot hold a layer that deletes a file. For images and snapshots, put "
    "SANDROOM_HOME on a volume."
)
_OLD_KERNEL = (
    "before Linux 6.6, a room cannot remove or replace a folder that comes from packages= or a "
    "copy-on-write mount"
)


def _probe_python(room: Room) -> dict[str, Any]:
    cell = room.run("import sys; sys.version.split()[0]")
    if not cell.ok:
        raise WallUnavailableError(
            f"Python does not run in a room: {cell.stderr.strip()[-500:]}",
            "Set SANDROOM_PYTHON to another interpreter.",
        )
    return {"python": cell.value}


def _probe_javascript(room: Room) -> dict[str, Any]:
    if (cell := room.run("6 * 7")).value != 42:
        raise WallUnavailableError(f"JavaScript does not run: {cell.error}", "Reinstall Sandroom.")
    return {}


def _try_wall(wall: Capabilities) -> dict[str, Any]:
    """Runs a cell in a new room behind this wall. Gives the wall's part of the JSON report."""
    probe = _probe_javascript if wall.language == "javascript" else _probe_python
    warnings.simplefilter("ignore", SandroomWarning)  # they are part of the report
    try:
        with Room(wall=wall.name) as room:
            return {"works": True, **probe(room), "enforced": room.enforced}
    except SandroomError as error:
        return {
            "works": False,
            "error": {"code": error.code, "message": error.message, "hint": error.hint},
        }


def _host_rows(enforced: Enforced, settings: Settings) -> dict[str, str]:
    """Says what this machine keeps from containers, and how to get it."""
    rows = {}
    if kernel_version() < (6, 6):
        rows["note"] = _OLD_KERNEL
    if libc.file_system_type(settings.home) == _OVERLAYFS:
        rows["home"] = _HOME_ON_OVERLAY
    if not enforced.mechanisms["memory"].startswith("cgroup"):
        rows["cgroup"] = f"{_NO_CGROUP} {cgroup_remedy()}"
    if enforced.root_user:
        rows["apt"] = f"only in an image. {why}" if (why := why_no_apt()) else "works"
    else:
        rows["user=root"] = f"no. {range_remedy()}"
    return rows


def _machine() -> str:
    kernel = f"{platform.system()} {platform.release()} {platform.machine()}"
    if platform.system() != "Linux":
        return kernel
    inside = environment()
    return f"{kernel}, {distribution().name}" + (f" in {inside}" if inside else "")


def _rows(wall: Capabilities, report: dict[str, Any], settings: Settings) -> dict[str, str]:
    if not (enforced := report.get("enforced")):
        return {"cause": report["error"]["message"], "remedy": report["error"]["hint"]}
    rows = dict(enforced.mechanisms)
    if wall.shares_kernel:
        rows["python"] = str(report["python"])
        rows["user=root"] = "works" if enforced.root_user else "no"
        if not os.environ.get("SANDROOM_URL"):  # a server's machine is not this one
            rows |= _host_rows(enforced, settings)
    if enforced.warnings:
        rows["warning"] = " ".join(enforced.warnings)
    return rows


@click.command()
@json_flag
def doctor(as_json: bool) -> int:
    """Check what works on this machine.

    This starts a room behind each wall, and reports which protections hold, how to get what is
    missing, and what takes disk space. The exit code is 1 if no container can start.
    """
    machine, settings = _machine(), Settings.from_environment()
    home = settings.home
    walls = {name: _try_wall(wall) for name, wall in WALLS.items()}
    storage = storage_report.examine(settings)
    if as_json:
        print_json({"machine": machine, "home": home, "walls": walls, "storage": storage})
    else:
        click.echo(printable(f"{'machine':12} {machine}\n{'home':12} {home}"))
        for wall, report in walls.items():
            click.echo(f"{wall:12} {'works' if report['works'] else 'unavailable'}")
            for name, text in _rows(WALLS[wall], report, settings).items():
                click.echo(f"  {name:10} {printable(text)}")
        click.echo(printable("\n".join(storage_report.doctor_lines(storage))))
    return 0 if walls[BASE.name]["works"] else 1
