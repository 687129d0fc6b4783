"""Reads what the host's packages shipped, from the databases of dpkg, rpm and pacman.

`system` is the root folder of the host, or of a stand-in for it.
"""

import gzip
import os
import re
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from sandroom.api.diagnostics import logger

DPKG = "var/lib/dpkg"
_RPM_TIMEOUT = 120
_CONFIG_OR_STATE = re.compile(r"^/(?:etc|var)/.+", re.MULTILINE)
_FIELD = re.compile(r"^([^\s:]+):[ \t]*(.*(?:\n[ \t].*)*)", re.MULTILINE)

Stanza = dict[str, str]  # the fields of one package in dpkg's status file


@dataclass
class Shipped:
    """The contents of the installed packages."""

    checksums: dict[str, str] = field(default_factory=dict)  # by each file's absolute path
    paths: set[str] = field(default_factory=set)  # all that is below /etc and /var, of any type
    generated: set[str] = field(default_factory=set)  # what a package makes from a template


def read_text(path: Path) -> str:
    """Reads a file of a database, which may be missing, and may name files in any encoding."""
    try:
        return os.fsdecode(path.read_bytes())
    except (FileNotFoundError, PermissionError):
        return ""


def installed_by_dpkg(system: Path) -> list[Stanza]:
    blocks = read_text(system / DPKG / "status").split("\n\n")
    stanzas = (dict(_FIELD.findall(block)) for block in blocks)
    gone = ("not-installed", "config-files")
    return [each for each in stanzas if "Status" in each and not each["Status"].endswith(gone)]


def conffiles(package: Stanza) -> dict[str, str]:
    """Returns the checksum of each of a package's configuration files, as it was shipped."""
    return dict(re.findall(r"^ (/.*?) ([0-9a-f]{32})\b", package.get("Conffiles", ""), re.M))


def info_name(package: Stanza, kind: str) -> str:
    """Names one of the files that dpkg keeps for a package, such as its `list` or `postinst`."""
    architecture = f":{package['Architecture']}" if package.get("Multi-Arch") == "same" else ""
    return f"info/{package['Package']}{architecture}.{kind}"


def info_file(system: Path, package: Stanza, kind: str) -> str:
    return read_text(system / DPKG / info_name(package, kind))


def _add_dpkg(system: Path, shipped: Shipped) -> None:
    for package in installed_by_dpkg(system):
        lines = info_file(system, package, "md5sums").splitlines()
        shipped.checksums |= {f"/{line[34:]}": line[:32] for line in lines} | conffiles(package)
        shipped.paths.update(_CONFIG_OR_STATE.findall(info_file(system, package, "list")))
    shipped.generated.update(re.findall(r"/etc/.*", read_text(system / "var/lib/ucf/registry")))


def _add(shipped: Shipped, entries: Iterator[tuple[str, str]]) -> None:
    for path, checksum in entries:
        if checksum.strip("0"):  # a folder or a link has none, or zeros
            shipped.checksums[path] = checksum
        if _CONFIG_OR_STATE.match(path):
            shipped.paths.add(path)


def _rpm_entries(system: Path) -> Iterator[tuple[str, str]]:
    """Asks rpm itself, since its database has had three formats."""
    if not any((system / folder).is_dir() for folder in ("var/lib/rpm", "usr/lib/sysimage/rpm")):
        return
    query = [
        "rpm",
        "-qa",
        "--nosignature",
        "--nodigest",
        "--qf",
        r"[%{FILEDIGESTS} %{FILENAMES}\n]",
    ]
    try:
        done = subprocess.run(
            query, stdin=subprocess.DEVNULL, capture_output=True, check=True, timeout=_RPM_TIMEOUT
        )
    except (OSError, subprocess.SubprocessError) as error:
        logger.warning("Rooms get only part of /etc, since rpm cannot list its files: %s", error)
        return
    for line in os.fsdecode(done.stdout).splitlines():
        checksum, _, path = line.partition(" ")
        yield path, checksum


def _pacman_entries(system: Path) -> Iterator[tuple[str, str]]:
    """Reads each package's mtree file, which writes unusual bytes of a name in octal."""
    for path in system.glob("var/lib/pacman/local/*/mtree"):
        with suppress(OSError, EOFError):
            for line in gzip.decompress(path.read_bytes()).splitlines():
                name, _, facts = line.partition(b" ")
                if name.startswith(b"./"):
                    name = re.sub(rb"\\([0-3][0-7]{2})", lambda m: bytes([int(m[1], 8)]), name)
                    checksum = facts.partition(b"sha256digest=")[2][:64]
                    yield os.fsdecode(name[1:]), os.fsdecode(checksum)


def read_shipped(system: Path) -> Shipped:
    """Reads every database that the system has. With none, the result is empty."""
    shipped = Shipped()
    _add_dpkg(system, shipped)
    _add(shipped, _rpm_entries(system))
    _add(shipped, _pacman_entries(system))
    return shipped
