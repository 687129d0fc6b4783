"""Reads compose files into a Project. A compose file is as untrusted as the code that it runs."""

import fnmatch
import os
import re
import warnings
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from sandroom.api.compose import Project
from sandroom.api.errors import InvalidRequestError, SandroomWarning
from sandroom.api.specs import checked
from sandroom.sdk.compose import nodes, values
from sandroom.sdk.compose.access import Access, join
from sandroom.sdk.compose.loader import Document, Loader
from sandroom.sdk.compose.nodes import Scope
from sandroom.sdk.compose.problems import Place, Problems
from sandroom.sdk.compose.project import to_project
from sandroom.sdk.compose.variables import Variables
from sandroom.sdk.host_paths import StrPath, host_errors, host_path

Source = StrPath | Mapping[str, Any]
_FILES = ("compose.yaml", "compose.yml", "docker-compose.yml", "docker-compose.yaml")
_OVERRIDES = [
    f"{stem}.override.{end}" for stem in ("compose", "docker-compose") for end in ("yml", "yaml")
]


def _absolute(path: StrPath) -> str:
    return join(os.getcwd(), str(host_path(path)))


def _split(text: str | None) -> list[str]:
    return [word.strip() for word in (text or "").split(",") if word.strip()]


def _option(name: str, stated: Sequence[str]) -> list[str]:
    """Adds a variable's words to an option, for those who start Sandroom through a framework."""
    from_variable = _split(os.environ.get(f"SANDROOM_COMPOSE_{name.upper()}"))
    return [*checked(name, stated, list[str]), *from_variable]


def _files(path: str) -> list[str]:
    """A folder stands for its compose file, and that file's override if it has one."""
    if not os.path.isdir(path):
        with host_errors():
            os.stat(path)
        return [path]
    main, overrides = (
        [file for name in names if os.path.lexists(file := join(path, name))]
        for names in (_FILES, _OVERRIDES)
    )
    if not main:
        raise InvalidRequestError(f"{path} has no {' or '.join(_FILES)}.", "Name the file.")
    return [main[0], *overrides[:1]]


def _name(documents: Sequence[Document], scope: Scope, problems: Problems) -> str:
    name = os.path.basename(scope.folder)
    for file, parsed in documents:
        if isinstance(parsed.value, dict) and "name" in parsed.value:
            node = nodes.expand(parsed.value["name"], Place(file, 0, ("name",)), scope, problems)
            with problems.at(node.place):
                name = name if node.value is None else values.text(node) or name
    name = scope.variables.get("COMPOSE_PROJECT_NAME") or name
    plain = re.sub(r"[^a-z0-9_-]", "", name.lower()).lstrip("_-")[:128]
    # Names that are wholly in another script must not all become the same one.
    return plain or f"project-{zlib.crc32(name.encode(errors='replace')):08x}"


class _Opened(NamedTuple):
    """A project's own files, parsed, with its variables and its name."""

    loader: Loader
    documents: list[Document]
    scope: Scope
    name: str
    folder: str  # its real path, if the project has one


def _open(
    source: Source | Sequence[Source],
    *,
    folder: StrPath | None,
    env: Mapping[str, str | None] | None = None,
    env_files: Sequence[StrPath],
    pass_env: Sequence[str],
    allow_paths: Sequence[StrPath] = (),
    ignore: Sequence[str] = (),
    name: str | None = None,
) -> _Opened:
    sources: list[str | Mapping[str, Any]] = []
    for each in source if isinstance(source, list | tuple) else [source]:
        sources += [each] if isinstance(each, Mapping) else _files(_absolute(each))  # type: ignore[arg-type]
    if not sources:
        raise InvalidRequestError("The list of compose files is empty.")
    first_file = next((each for each in sources if isinstance(each, str)), None)
    own_folder = first_file and os.path.dirname(first_file) if folder is None else _absolute(folder)
    start = own_folder or os.getcwd()
    if isinstance(allow_paths, str | os.PathLike):
        raise InvalidRequestError("allow_paths takes a list of paths.")
    allowed = [_absolute(p) for p in _option("allow_paths", [*map(_absolute, allow_paths)])]
    allowed += [own_folder] if own_folder else []
    if isinstance(env_files, str | os.PathLike):
        raise InvalidRequestError("env_files takes a list of paths.")
    named_env_files = [*map(_absolute, env_files)]
    problems = Problems(_option("ignore", ignore))
    loader = Loader(start, Access(allowed), problems)

    documents = []
    for number, each in enumerate(sources, start=1):
        label = loader.name_of(each) if isinstance(each, str) else f"mapping {number}"
        with problems.at(Place(label)):
            if isinstance(each, str):  # the caller named it, but not where a symlink leads
                documents += loader.documents(each, Access([*allowed, os.path.dirname(each)]))
            else:
                documents.append(Document(label, nodes.from_mapping(each, problems)))
    if not documents:
        problems.raise_any()
        raise InvalidRequestError(f"{first_file} is empty.", "A compose file has `services`.")

    # Files use $PWD to mean their own folder, and Compose's two settings are no secrets.
    given: dict[str, str | None] = {"PWD": start}
    for pattern in (*_option("pass_env", pass_env), "COMPOSE_PROFILES", "COMPOSE_PROJECT_NAME"):
        given |= {key: os.environ[key] for key in fnmatch.filter(os.environ, pattern)}
    given |= checked("env", dict(env or {}), dict[str, str | None])
    scope = Scope(start, Variables(given, {}))
    if own_folder or named_env_files:
        scope = loader.scope(start, scope.variables, named_env_files, Access(named_env_files))
    name = name or _name(documents, scope, problems)
    given["COMPOSE_PROJECT_NAME"] = checked("name", name, str)
    is_folder = isinstance(source, str | os.PathLike) and os.path.isdir(_absolute(source))
    if is_folder and "COMPOSE_FILE" in scope.variables.from_files:
        problems.add(Place(".env"), "COMPOSE_FILE is not followed. Name the files.")
    if own_folder:  # one of these that a service made would be read the next time
        loader.files |= dict.fromkeys(join(own_folder, file) for file in (*_FILES, *_OVERRIDES))
    return _Opened(loader, documents, scope, name, os.path.realpath(start) if own_folder else "")


def read_project(
    source: Source | Sequence[Source],
    *,
    folder: StrPath | None = None,
    env: Mapping[str, str | None] | None = None,
    env_files: Sequence[StrPath] = (),
    pass_env: Sequence[str] = (),
    allow_paths: Sequence[StrPath] = (),
    ignore: Sequence[str] = (),
    profiles: Sequence[str] = (),
    name: str | None = None,
) -> Project:
    """Reads a file, a folder's file, a parsed mapping, or a list of those, merged in order.

    Relative paths start at `folder`, which is by default the first file's. The project can use what
    is in that folder and in `allow_paths`. Its variables are `env`, those of this process that
    match `pass_env`, and those of `env_files`, by default the folder's .env. A key that is not
    honoured is an error, unless it is in `ignore`. This blocks.
    """
    variable = "COMPOSE_PROJECT_NAME"
    caller_names_it = name or (env or {}).get(variable, os.environ.get(variable))
    loader, documents, scope, name, real_folder = _open(
        source,
        folder=folder,
        env=env,
        env_files=env_files,
        pass_env=pass_env,
        allow_paths=allow_paths,
        ignore=ignore,
        name=name,
    )
    enabled = checked("profiles", profiles, list[str])
    enabled = enabled or _split(scope.variables.get("COMPOSE_PROFILES"))
    project = to_project(loader.load(documents, scope), name, enabled, loader)
    for warning in loader.problems.warnings:
        warnings.warn(warning, SandroomWarning, stacklevel=2)
    named_by = "" if caller_names_it else os.path.realpath(scope.folder)
    return replace(project, named_by=named_by, folder=real_folder, files=tuple(loader.files))


def read_name(
    source: Source | Sequence[Source],
    *,
    folder: StrPath | None = None,
    env_files: Sequence[StrPath] = (),
) -> tuple[str, str]:
    """Gives the project's name and folder. It needs no grants, since nothing is run."""
    opened = _open(source, folder=folder, env_files=env_files, pass_env=["*"])
    opened.loader.problems.raise_any()
    return opened.name, opened.folder


def default_folder() -> str:
    """Gives the nearest folder with a compose file, from the current one up, as Docker does."""
    for folder in (here := Path.cwd(), *here.parents):
        if any(os.path.lexists(folder / name) for name in _FILES):
            return str(folder)
    return str(here)  # reading it names the files that are missing
