"""Finds the user's own programs, so that a wrapped command gets the ones that it gets outside.

It starts at the folders of PATH and at virtual environments, and follows symlinks and `#!` lines.
Of each installation that it reaches, only the subfolders that hold code are shown. Tools keep their
logins beside those, as in `~/.cargo/credentials.toml`.
"""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path

from sandroom.api.specs import Mount

_SYSTEM = re.compile(r"/(usr|s?bin|lib\w*|etc|proc|sys|dev|mnt/[a-z])(/.*)?", re.DOTALL)
_STORES = (Path("/nix/store"), Path("/gnu/store"))  # public, and every package needs others
_PROGRAM_FOLDERS = ("bin", "sbin", "shims", "condabin")
_LIBRARIES = ("lib", "lib32", "lib64", "libexec", "include")
# A version manager keeps whole installations in these.
_COLLECTIONS = ("versions", "installs", "toolchains", "tools", "Cellar")
_CODE = (
    *(*_PROGRAM_FOLDERS, *_LIBRARIES, *_COLLECTIONS),
    *("share", "opt", "plugins", "*env.d", "version", "pyvenv.cfg", "*-linux-gnu"),
    *("compiler_compat", "ssl/*cert.pem", "ssl/openssl.cnf", "boot", "conf/logging"),
)
# If an installation has the first path, the others hold code too.
_MORE_CODE = {
    "pkg/tool": ("pkg", "src", "go.env", "VERSION"),  # Go
    "lib/jvm.cfg": ("conf", "jmods", "release"),  # Java
    "codex-package.json": ("codex-package.json", "codex-path", "codex-resources"),
}
# Folders that a program finds by a variable and not beside itself: the default, and what to show.
# With no parts, the room gets the variable. Otherwise the parts are linked into a writable folder.
_DATA_FOLDERS = {
    "RUSTUP_HOME": (".rustup", ("toolchains", "settings.toml")),
    "UV_PYTHON_INSTALL_DIR": (".local/share/uv/python", ()),
}
_VERSION_FILES = (
    ".python-version",
    ".node-version",
    ".nvmrc",
    ".ruby-version",
    ".tool-versions",
    "rust-toolchain",
    "rust-toolchain.toml",
)
_CHOICE = re.compile(
    r"(\w+ENV|ASDF_\w+|MISE_\w+)_VERSION|RUSTUP_TOOLCHAIN|UV_PYTHON|CONDA_DEFAULT_ENV"
)
_LOCATION = re.compile(r"(?!CARGO_)\w+_(HOME|ROOT|PREFIX|DATA_DIR)|GOROOT|VIRTUAL_ENV")
_SETTINGS_FILES = ("pip.conf", ".condarc", "etc/npmrc", "bin/postactivate")
_PRIVATE_NAME = re.compile(
    r"^\.|credential|token|secret|passw|auth|config|activate$|\.(pem|key|env)$", re.IGNORECASE
)
_MAX_LINKS = 40


def _is_program(path: Path) -> bool:
    return os.path.isfile(path) and os.access(path, os.X_OK)


def _is_python(path: Path) -> bool:
    """Whether this is the interpreter of a whole installation, which has the standard library."""
    is_named = path.parent.name == "bin" and path.name.startswith(("python", "pypy"))
    return is_named and _is_program(path) and any(path.parent.parent.glob("lib*/py*/os.py"))


def _symlink_chain(path: Path, barred: Path | None) -> list[Path]:
    """The path after each symlink on the way to it, ending with the real one.

    Empty if the path is missing, or if the way leads through the folder `barred`.
    """
    chain, done, rest = [Path(os.path.normpath(path))], "/", list(path.parts[1:])
    while rest and len(chain) < _MAX_LINKS:
        step = os.path.normpath(os.path.join(done, rest.pop(0)))
        if barred and step == str(barred):
            return []
        if os.path.islink(step):
            target = Path(done, os.readlink(step), *rest)
            chain.append(Path(os.path.normpath(target)))
            done, rest = "/", list(target.parts[1:])
        else:
            done = step
    return [*chain, Path(done)] if not rest and os.path.exists(done) else []


def leads_through(path: Path, folder: Path) -> bool:
    """Whether the path, which need not exist, is in the folder or follows a symlink there."""
    pending, seen = [Path(os.path.abspath(path))], set()
    while pending:
        for step in (*(way := pending.pop()).parents, way):
            if step.is_symlink():
                link = Path(os.path.realpath(step.parent), step.name)
                pending += [] if link in seen else [link.parent / os.readlink(link)]
                seen.add(link)
    return any(each.is_relative_to(folder) for each in (*seen, Path(os.path.realpath(path))))


class Toolchain:
    """Collects the host paths that the user's programs need, to be mounted read-only.

    A room can write to `project`, so a symlink in it is never simply followed. No folder that holds
    the project, the home folder or a path of `private` is shown.
    """

    def __init__(self, project: Path, private: Sequence[Path]) -> None:
        self._project, self._home = project, Path.home()
        self._private = [path.resolve() for path in (project, self._home, *private)]
        self._shown: dict[Path, Path] = {}  # from the path in the room to the real one
        self._installations: set[Path] = set()
        self._followed: set[Path] = set()
        self._hidden: set[Path] = set()
        self._links: dict[Path, Path] = {}
        self.env: dict[str, str] = {}

    def _symlink_chain(self, path: Path, *, through_project: bool = False) -> list[Path]:
        return _symlink_chain(path, None if through_project else self._project)

    def _show(self, path: Path) -> None:
        chain = self._symlink_chain(path)
        if not chain or any(own.is_relative_to(chain[-1]) for own in self._private):
            return
        real = chain[-1]
        if not (real.is_dir() or real.is_file()):
            return
        for link_path in chain:
            if store := next(filter(link_path.is_relative_to, _STORES), None):
                self._shown[store] = store
            elif not _SYSTEM.fullmatch(str(link_path)) and os.path.realpath(link_path) == str(real):
                self._shown[link_path] = real

    def _show_programs(self, folder: Path) -> None:
        """Shows a folder of programs, and the code of the installation around it."""
        if folder in self._followed or _SYSTEM.fullmatch(str(folder)):
            return
        self._followed.add(folder)
        self._show(folder)
        with suppress(OSError):
            self._hidden.update(filter(_is_private, folder.iterdir()))
        prefix = folder.parent
        if folder.name not in _PROGRAM_FOLDERS or self._home.is_relative_to(prefix):
            return
        self._installations.add(prefix)
        # Every program keeps its data in ~/.local/share.
        patterns = [*(_LIBRARIES if prefix == self._home / ".local" else _CODE)]
        for mark, more in _MORE_CODE.items():
            if os.path.exists(prefix / mark):
                patterns += more
        for pattern in patterns:
            for part in prefix.glob(pattern):
                self._show(part)
                if part.name in _COLLECTIONS:
                    for depth, name in product(("*", "*/*", "*/envs/*"), _SETTINGS_FILES):
                        self._hidden.update(part.glob(f"{depth}/{name}"))
        if os.path.isfile(prefix / "pyvenv.cfg"):
            self.add_program(prefix / "bin/python")

    def add_program(self, program: Path) -> None:
        """Shows a program, what its symlinks lead to, and the interpreter of its `#!` line."""
        if program in self._followed or not _is_program(program):
            return
        self._followed.add(program)
        chain = self._symlink_chain(program)
        for path in dict.fromkeys(chain):
            if "node_modules" in path.parts:
                self._show(Path(*path.parts[: path.parts.index("node_modules") + 1]))
            elif path.parent.name in _PROGRAM_FOLDERS:
                self._show_programs(path.parent)
            elif path.parent not in self._shown:
                self._show(path)
        with suppress(OSError, ValueError), program.open("rb") as file:
            if chain and (line := re.match(rb"#![ \t]*(/\S+)", file.read(512))):
                self.add_program(Path(os.fsdecode(line[1])))

    def add_path(self, entries: Iterable[str]) -> None:
        """Shows the user's own programs in these entries of PATH."""
        for entry in dict.fromkeys(map(Path, filter(os.path.isabs, entries))):
            for folder in dict.fromkeys(self._symlink_chain(entry)):
                is_users = self._home in folder.parents or folder.name in _PROGRAM_FOLDERS
                with suppress(OSError):
                    if is_users and not _SYSTEM.fullmatch(str(folder)):
                        self._show_programs(folder)
                        for program in folder.iterdir():
                            self.add_program(program)
                    elif folder.is_relative_to("/usr/local"):
                        for link in filter(Path.is_symlink, folder.iterdir()):
                            if self._home in Path(os.path.realpath(link)).parents:
                                self.add_program(link)

    def add_environment(self, folder: Path) -> None:
        """Shows a venv's Python, if it really is one: an earlier room may have made the symlink."""
        chain = self._symlink_chain(folder / "bin/python", through_project=True)
        if not chain or not _is_python(chain[-1]):
            return
        for path in (path for path in chain if not path.is_relative_to(self._project)):
            is_linked_environment = path.parent.parent == Path(os.path.realpath(folder))
            if _is_python(path) or (is_linked_environment and _has_config(folder)):
                self._show_programs(path.parent)
            else:
                self._show(path)

    def add_settings(self, environ: Mapping[str, str], start: Path) -> None:
        """Shows the files, and copies the variables, by which version managers choose a version."""
        for variable, (default, parts) in _DATA_FOLDERS.items():
            folder = self._home / (environ.get(variable) or default)
            if os.path.isdir(folder) and not parts:
                self.env[variable] = str(folder)
                self._show(folder)
            for part in (part for part in parts if os.path.exists(folder / part)):
                self._links[Path(default, part)] = folder / part
                self._show(folder / part)
        for folder in (*start.parents, self._home):
            for name in _VERSION_FILES:
                if not os.path.islink(folder / name):
                    self._show(folder / name)
        for name, value in environ.items():
            path = Path(value)
            is_known = path in self._installations or path.is_relative_to(self._project)
            if _CHOICE.fullmatch(name) or (_LOCATION.fullmatch(name) and is_known):
                self.env[name] = value

    def home_links(self) -> dict[Path, Path]:
        """Symlinks for the room's home folder, since programs look for their files under `~`."""
        targets = (Path(mount.target) for mount in self.mounts())
        links = {
            path.relative_to(self._home): path for path in targets if self._home in path.parents
        }
        links.pop(Path(".local/bin"), None)  # the room has its own, which is writable
        return links | self._links

    def mounts(self) -> list[Mount]:
        # pyenv's `pip install` fails unless it can rewrite the shims.
        return [
            Mount(real, str(path), copy_on_write=path.name == "shims" and real.is_dir())
            for path, real in sorted(self._shown.items())
            if self._shown.keys().isdisjoint(path.parents)
        ]

    def shows(self, path: Path) -> bool:
        """Whether the room has this path."""
        is_shown = not self._shown.keys().isdisjoint((path, *path.parents))
        return is_shown or path.is_relative_to(self._project) or bool(_SYSTEM.fullmatch(str(path)))

    def reaches(self, program: Path) -> bool:
        """Whether the room has the program and each symlink on the way to it."""
        return all(map(self.shows, self._symlink_chain(program, through_project=True)))

    def hidden(self) -> Iterator[Path]:
        """The files among the code that may hold logins, at each path that the room has them."""
        real_paths = {
            Path(os.path.realpath(path)) for path in self._hidden if not path.is_symlink()
        }
        for mount in self.mounts():
            for path in sorted(real_paths):
                if Path(mount.source) in path.parents:
                    yield Path(mount.target, path.relative_to(mount.source))


def _has_config(environment: Path) -> bool:
    return os.path.isfile(environment / "pyvenv.cfg")


def _is_private(path: Path) -> bool:
    """Whether a file that lies directly in a folder of programs may hold a login."""
    return bool(_PRIVATE_NAME.search(path.name)) and not _is_program(path)
