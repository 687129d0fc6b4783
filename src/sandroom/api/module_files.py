"""Reads an isolate's `modules` from the host's files, with the npm packages that they depend on.

The result is the flat map that guest/isolate/prelude/resolve.js describes.
js/src/isolate/module_files.js does the same for Node.
"""

import json
import os
import re
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from sandroom.api.errors import InvalidRequestError, host_file_error

_MAX_SIZE = 256 << 20
_JAVASCRIPT = re.compile(r".\.([mc]?js|json)\Z")
_TYPESCRIPT = re.compile(r".(?<!\.d)\.[mc]?ts\Z")
_PACKAGE_NAME = re.compile(r"(@[\w~-][\w.~-]{0,200}/)?[\w~-][\w.~-]{0,200}", re.ASCII)
_DEPENDENCIES = ("dependencies", "optionalDependencies", "peerDependencies")
_STORE = "node_modules"


class _Package(NamedTuple):
    folder: Path  # with no symlink in it
    prefix: str  # of its files' names in the isolate
    stores: frozenset[Path]  # the node_modules folders that its dependencies must be in


def _outermost_store(path: Path) -> Iterator[Path]:
    if _STORE in path.parts:
        yield Path(*path.parts[: path.parts.index(_STORE) + 1]).resolve()


def _dependency_names(manifest: str) -> list[str]:
    """A package.json is untrusted, so only what npm could have installed counts as a name."""
    try:
        fields = json.loads(manifest)
    except (ValueError, RecursionError):
        return []  # the guest reports it, if the package is imported
    groups = [fields.get(key) for key in _DEPENDENCIES] if isinstance(fields, dict) else []
    names = {name for group in groups if isinstance(group, dict) for name in group}
    return sorted(filter(_PACKAGE_NAME.fullmatch, names))


def _installed(name: str, package: _Package) -> Path | None:
    """Finds a dependency as Node does, unless that leads anywhere but to an installed package."""
    for folder in (package.folder, *package.folder.parents):
        if os.path.isfile(folder / _STORE / name / "package.json"):
            found = (folder / _STORE / name).resolve()
            holder = found.parent.parent if found.parent.name.startswith("@") else found.parent
            is_inside = holder.name == _STORE and not package.stores.isdisjoint(found.parents)
            return found if is_inside else None
    return None


class _Reader:
    def __init__(self) -> None:
        self.sources: dict[str, str] = {}
        self._size = 0
        self._prefixes: dict[Path, str] = {}  # of the folders that have been read

    def _decode(self, file: Path, errors: str) -> str:
        self._size += file.stat().st_size
        if self._size > _MAX_SIZE:
            raise InvalidRequestError("The modules are larger than 256 MiB.")
        return file.read_text("utf-8-sig", errors)

    def read_file(self, name: str, file: Path, errors: str = "strict") -> None:
        try:
            self.sources[name] = self._decode(file, errors)
        except UnicodeError:
            raise InvalidRequestError(f"{file} is not UTF-8.", "Save it as UTF-8.") from None

    def read_folder(self, prefix: str, folder: Path) -> None:
        """A symlink is left out, not followed."""
        self._prefixes[folder] = prefix
        pending = [(prefix, str(folder), _STORE in folder.parts)]
        while pending:
            prefix, path, is_installed = pending.pop()
            for entry in list(os.scandir(path)):
                name = prefix + entry.name
                if entry.is_dir(follow_symlinks=False) and os.access(entry, os.R_OK):
                    pending.append((f"{name}/", entry.path, is_installed or entry.name == _STORE))
                elif not entry.is_file(follow_symlinks=False):
                    continue
                elif _JAVASCRIPT.search(entry.name):
                    # Nobody can mend an installed package, so it is decoded as Node would.
                    self.read_file(name, Path(entry), "replace" if is_installed else "strict")
                elif _TYPESCRIPT.search(entry.name) and not is_installed:
                    with suppress(UnicodeError):  # video has this suffix too
                        self.sources[name] = self._decode(Path(entry), "strict")

    def _prefix_of(self, folder: Path) -> str | None:
        """Says where a folder's files are, if they have been read."""
        for holder in (folder, *folder.parents):
            if holder in self._prefixes:
                parts = folder.relative_to(holder).parts
                return self._prefixes[holder] + "".join(f"{part}/" for part in parts)
        return None

    def read_dependencies(self, granted: list[_Package], replaced: Collection[str]) -> None:
        """Reads each package once, under the first that needs it, and links the others to it."""
        pending, seen = deque(granted), {package.prefix for package in granted}
        while pending:
            package = pending.popleft()
            for name in _dependency_names(self.sources.get(f"{package.prefix}package.json", "")):
                if name in replaced or not (folder := _installed(name, package)):
                    continue
                place = f"{package.prefix}{_STORE}/{name}/"
                prefix = self._prefix_of(folder)
                if prefix is None:
                    self.read_folder(prefix := place, folder)
                if prefix != place:
                    self.sources[place] = prefix
                if prefix not in seen:
                    seen.add(prefix)
                    pending.append(_Package(folder, prefix, package.stores))


def _with_suffix(name: str, file: Path) -> str:
    """The guest knows JSON and TypeScript by the name."""
    is_special = file.suffix in (".json", ".ts", ".mts", ".cts")
    return name + file.suffix if is_special and not name.endswith(file.suffix) else name


def read_paths(paths: Mapping[str, Path], sources: Collection[str]) -> dict[str, str]:
    """`sources` names the modules that were given as text. They replace installed packages."""
    reader, packages, replaced = _Reader(), [], set(sources)
    try:
        for name, path in paths.items():
            if not path.is_dir():
                reader.read_file(_with_suffix(name, path), path)
                replaced.add(name)
                continue
            folder, prefix = path.resolve(), f"{name}/".removeprefix("./")
            reader.read_folder(prefix, folder)
            stores = {*_outermost_store(Path(os.path.abspath(path))), *_outermost_store(folder)}
            packages.append(_Package(folder, prefix, frozenset({*stores, folder / _STORE})))
        reader.read_dependencies(packages, replaced)
    except OSError as error:
        raise host_file_error(error) from None
    return reader.sources
