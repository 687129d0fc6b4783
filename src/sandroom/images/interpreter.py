"""The host's Python, which rooms borrow read-only."""

import shutil
import subprocess
import sys
from functools import cached_property
from pathlib import Path

from msgspec import Struct

from sandroom.api.errors import WallUnavailableError

VENV = "/opt/venv"
_DESCRIBE = (
    "import sys; assert sys.version_info >= (3, 11); "
    "print(sys._base_executable, sys.version.split()[0], getattr(sys, 'abiflags', ''), sep='\\n')"
)


class Interpreter(Struct, frozen=True, dict=True):
    executable: Path
    version: str
    abi_flags: str

    @cached_property
    def prefix(self) -> Path:
        return self.executable.parent.parent

    @property
    def name(self) -> str:
        return "python" + ".".join(self.version.split(".")[:2])

    @property
    def site_packages(self) -> str:
        """The site-packages folder, relative to a prefix or a virtual environment."""
        free_threaded = "t" if "t" in self.abi_flags else ""
        return f"lib/{self.name}{free_threaded}/site-packages"

    @cached_property
    def parts(self) -> list[Path]:
        """The paths outside /usr that it needs. The whole prefix may hold the user's own files."""
        if self.executable.is_relative_to("/usr"):
            return []
        # conda's Python looks for time zones and terminals only in its own prefix.
        names = ("lib", "lib64", "include", "share/zoneinfo", "share/terminfo")
        folders = [self.prefix / name for name in names]
        return [self.executable, *(folder for folder in folders if folder.is_dir())]

    @cached_property
    def hidden(self) -> list[Path]:
        """The folders of packages that the user installed into it, which rooms must not see."""
        return [
            packages
            for folder in self.parts
            for packages in folder.glob("python3*/site-packages")
            if not packages.parent.is_symlink()
        ]


def find_interpreter(setting: str) -> Interpreter:
    """Describes the Python that SANDROOM_PYTHON names, or else the running one."""
    if not setting:
        executable = getattr(sys, "_base_executable", sys.executable)
        return Interpreter(Path(executable).resolve(), sys.version.split()[0], sys.abiflags)
    try:
        command = [shutil.which(setting) or setting, "-I", "-c", _DESCRIBE]
        described = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        executable, version, abi_flags = described.splitlines()
    except (OSError, ValueError, subprocess.CalledProcessError):
        raise WallUnavailableError(
            f"SANDROOM_PYTHON={setting} is not Python 3.11 or later.",
            "Point it at an interpreter, or unset it.",
        ) from None
    return Interpreter(Path(executable).resolve(), version, abi_flags)
