"""Tells a room's dpkg which of the host's packages are installed.

A room has the files of every package in /usr, but not what a service's scripts set up on the host:
its users, keys, data folders and generated configuration. So the room's dpkg does not list such a
package, and `apt-get install` sets it up anew, as on a machine that never had it.
"""

import hashlib
import re
from collections import defaultdict
from pathlib import Path

from sandroom.images.package_database import (
    Stanza,
    conffiles,
    info_file,
    info_name,
    installed_by_dpkg,
)
from sandroom.images.packaged_etc import Entries, File, is_hook

_DEPENDS = ("Pre-Depends", "Depends")
_SERVICE = re.compile(r"^(?:/etc/init\.d/.+|(?:/usr)?/lib/systemd/system/[^/\n]+\.service)$", re.M)
_ADDS_ACCOUNTS = re.compile(r"^[^#\n]*\b(?:add(?:user|group)|(?:user|group)add|sysusers)\b", re.M)


def _clauses(package: Stanza, field: str) -> list[str]:
    return [clause.strip() for clause in package.get(field, "").split(",") if clause.strip()]


def _names(clause: str) -> list[str]:
    """Lists the alternatives of a clause such as `a (>= 1) | b:any`."""
    return re.findall(r"(?:^|\|)\s*([^\s:(|]+)", clause)


class _Dependencies:
    """Says which installed packages meet a dependency, by their names or by what they provide."""

    def __init__(self, packages: list[Stanza]) -> None:
        self._providers: dict[str, set[str]] = defaultdict(set)
        for package in packages:
            for clause in (package["Package"], *_clauses(package, "Provides")):
                self._providers[_names(clause)[0]].add(package["Package"])
        self.needs: dict[str, list[set[str]]] = defaultdict(list)  # one of each set is enough
        for package in packages:
            clauses = (clause for field in _DEPENDS for clause in _clauses(package, field))
            self.needs[package["Package"]] += filter(None, map(self.providers, clauses))

    def providers(self, clause: str) -> set[str]:
        return {provider for name in _names(clause) for provider in self._providers[name]}

    def closure(self, names: set[str]) -> set[str]:
        found, pending = set(), list(names)
        while pending:
            if (name := pending.pop()) not in found:
                found.add(name)
                pending += [provider for need in self.needs[name] for provider in need]
        return found


def _is_service(system: Path, package: Stanza) -> bool:
    scripts = info_file(system, package, "preinst") + info_file(system, package, "postinst")
    return bool(
        _ADDS_ACCOUNTS.search(scripts) or _SERVICE.search(info_file(system, package, "list"))
    )


def _unlisted(system: Path, packages: list[Stanza], dependencies: _Dependencies) -> set[str]:
    """Returns the services, and the packages that need them, but for libraries and the base."""
    essential = {package["Package"] for package in packages if package.get("Essential") == "yes"}
    base = dependencies.closure({"apt", *essential})
    optional = [package for package in packages if package["Package"] not in base]
    unlisted = {package["Package"] for package in optional if _is_service(system, package)}
    # A library works without its service. Through libraries, most of a desktop would follow.
    others = {each["Package"] for each in optional if not each.get("Section", "").endswith("libs")}
    while more := {
        name
        for name in others - unlisted
        if any(need <= unlisted for need in dependencies.needs[name])
    }:
        unlisted |= more
    return unlisted


def _conffiles_in_room(package: Stanza, entries: Entries) -> dict[str, str]:
    """Describes the room's files as the shipped ones, so that dpkg replaces them without asking."""
    return {
        path: hashlib.md5(entry.data, usedforsecurity=False).hexdigest()
        for path in conffiles(package)
        if isinstance(entry := entries.get(path), File)
    }


def room_database(system: Path, entries: Entries) -> dict[str, str]:
    """Returns dpkg's status and lists, by their names, for a room whose /etc has `entries`.

    A list has only the package's configuration files, which dpkg would otherwise take for a user's.
    """
    packages = installed_by_dpkg(system)
    dependencies = _Dependencies(packages)
    unlisted = _unlisted(system, packages, dependencies)
    stanzas, lists = [], {}
    for package in packages:
        shipped, present = conffiles(package), _conffiles_in_room(package, entries)
        stanza = {**package, "Conffiles": "".join(f"\n {p} {md5}" for p, md5 in present.items())}
        lists[info_name(package, "list")] = "".join(f"{path}\n" for path in present)
        if package["Package"] in unlisted:
            if not present:
                continue
            stanza["Status"] = "deinstall ok config-files"
            stanza.pop("Config-Version", None)  # so that its scripts see a first installation
        # apt reinstalls a package that it is asked for, if its size or dependencies differ from
        # those in the index. That brings back the files and services that the room lacks.
        if any(present.get(path) != md5 and not is_hook(path) for path, md5 in shipped.items()):
            stanza.pop("Installed-Size", None)
        for field in _DEPENDS:
            clauses = _clauses(package, field)
            stanza[field] = ", ".join(
                c for c in clauses if not dependencies.providers(c) & unlisted
            )
        lines = (f"{name}: {text}\n" for name, text in stanza.items() if text)
        stanzas.append("".join(lines).replace(": \n", ":\n"))
    return {"status": "\n".join(stanzas), **lists}
