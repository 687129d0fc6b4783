"""Which distribution the host runs, and the command that installs a program on it."""

import os
import re
from pathlib import Path
from typing import Literal, NamedTuple

from sandroom.linux.host import read_setting

Family = Literal["debian", "fedora", "arch"]

_INSTALL: dict[Family, str] = {
    "debian": "apt-get install",
    "fedora": "dnf install",
    "arch": "pacman -S",
}
# The package that has each program. A family that is left out has none.
_PACKAGES: dict[str, dict[Family, str]] = {
    "newuidmap": {"debian": "uidmap", "fedora": "shadow-utils", "arch": "shadow"},
    "postgres": {"debian": "postgresql", "fedora": "postgresql-server", "arch": "postgresql"},
    "qemu-system-x86_64": {
        "debian": "qemu-system-x86",
        "fedora": "qemu-system-x86-core",
        "arch": "qemu-system-x86",
    },
    "setcap": {"debian": "libcap2-bin", "fedora": "libcap", "arch": "libcap"},
    "vmlinuz": {"fedora": "kernel-core", "arch": "linux"},  # Debian's and Ubuntu's are fetched
}
_FIELD = re.compile(r"""^(\w+)=(["']?)(.*)\2[ \t\r]*$""", re.MULTILINE)


class Distribution(NamedTuple):
    id: str  # as in os-release, such as "ubuntu"
    version: str  # such as "24.04"; a rolling release has none
    name: str  # for people to read
    family: Family | None  # whose package manager and package names it has

    def install_command(self, program: str) -> str | None:
        """Returns the command that installs a program, or None if no package is known for it."""
        if self.family and (package := _PACKAGES[program].get(self.family)):
            return as_root(f"{_INSTALL[self.family]} {package}")
        return None


def archive_keyring(vendor: str) -> Path:
    """Returns the file of the keys that sign Debian's or Ubuntu's packages. It may not exist."""
    return Path(f"/usr/share/keyrings/{vendor}-archive-keyring.gpg")


def as_root(command: str) -> str:
    """Puts `sudo` before a command that the user is told to run, unless the user is root."""
    return f"sudo {command}" if os.geteuid() else command


def distribution(system: Path = Path("/")) -> Distribution:
    text = read_setting("/etc/os-release", system) or read_setting("/usr/lib/os-release", system)
    fields = {name: value for name, _, value in _FIELD.findall(text)}
    own_id = fields.get("ID", "linux")
    kin = [own_id, *fields.get("ID_LIKE", "").split()]
    aliases = {"ubuntu": "debian", "rhel": "fedora"}
    families = (family for name in kin for family in _INSTALL if aliases.get(name, name) == family)
    name = fields.get("PRETTY_NAME", "Linux")
    return Distribution(own_id, fields.get("VERSION_ID", ""), name, next(families, None))


def install_hint(program: str) -> str:
    """Says how to install a program on this host, as a sentence without its full stop."""
    command = distribution().install_command(program)
    return f"Run `{command}`" if command else f"Install the package that has {program}"
