"""A room's limits and doors, read from a TOML file."""

import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

import msgspec
from msgspec import Struct

from sandroom.model.errors import InvalidRequestError, SandroomError, host_file_error, suggestion
from sandroom.model.limits import Limits
from sandroom.model.specs import Function, Mount, Network, Secret, checked
from sandroom.sdk.async_room import RoomOptions

MAX_SIZE = 1 << 20
S = TypeVar("S", bound=Struct)


class _File(Struct):
    version: Literal[1] = 1
    wall: str | None = None
    image: str | None = None
    packages: list[str] = []
    preload: list[str] = []
    env: dict[str, str] = {}
    expose: list[Annotated[int, msgspec.Meta(ge=1, le=65535)]] = []
    limits: dict[str, Any] = {}
    network: dict[str, Any] | None = None
    mounts: list[dict[str, Any]] = []
    secrets: dict[str, dict[str, Any]] = {}
    functions: dict[str, dict[str, Any]] = {}
    modules: dict[str, str] = {}
    seed: int | str | None = None
    clock: Any = None  # TOML has times of its own


class _MountEntry(Struct):
    source: str
    target: str
    writable: bool = False
    copy_on_write: bool = False


class _SecretEntry(Struct):
    hosts: list[str]
    env: str | None = None
    file: str | None = None


class _FunctionEntry(Struct):
    call: str
    max_calls: int | None = None
    timeout: float = 60


def _known_keys(table: dict[str, Any], known: Iterable[str], where: str) -> dict[str, Any]:
    result = {}
    for key, value in table.items():
        if key.lower() not in known:
            raise InvalidRequestError(f"Unknown key {key!r} in {where}.", suggestion(key, known))
        if key.lower() in result:
            raise InvalidRequestError(f"{where} has {key.lower()!r} twice.", "Keep one.")
        result[key.lower()] = value
    return result


def _table(table: dict[str, Any], kind: type[S], where: str) -> S:
    fields = _known_keys(table, kind.__struct_fields__, where)
    # Specs check themselves, with better hints than a conversion keeps.
    return kind(**fields) if kind in (Limits, Network) else checked(where, fields, kind)


def _read(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_SIZE + 1)
    except OSError as error:
        raise host_file_error(error) from None
    except UnicodeError:
        raise InvalidRequestError(f"{path.name} is not UTF-8.", "Save it as UTF-8.") from None
    if len(text) > MAX_SIZE:
        raise InvalidRequestError(f"{path.name} is larger than 1 MiB.")
    return text


def secret_from_environment(variable: str, hosts: list[str]) -> Secret:
    if not os.environ.get(variable):
        raise InvalidRequestError(
            f"The secret's variable {variable} is not set.", "Export it before starting the room."
        )
    return Secret(os.environ[variable], hosts)


class Policy(Struct):
    """`Room(**Policy.load(path).options)`. A policy opens doors: load only one that you trust."""

    options: RoomOptions = msgspec.field(default_factory=RoomOptions)
    expose: list[int] = []
    folder: Path = Path()
    function_files: list[Path] = []
    secret_files: list[Path] = []

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Relative paths in the file start at its own folder."""
        import tomllib

        policy = cls(folder=Path(os.path.abspath(path)).parent)
        text = _read(Path(path))
        try:
            policy._take(_table(tomllib.loads(text), _File, "the policy"))
        except SandroomError as error:
            raise InvalidRequestError(f"{path}: {error.message}", error.hint) from None
        except (ValueError, RecursionError) as error:
            raise InvalidRequestError(f"{path} is not valid TOML: {error}.") from None
        return policy

    def _path(self, text: str) -> Path:
        return self.folder / os.path.expanduser(text)

    def _take(self, file: _File) -> None:
        mounts = [_table(table, _MountEntry, "[[mounts]]") for table in file.mounts]
        self.expose = file.expose
        self.options = RoomOptions(
            packages=[str(self._path(p)) if p.startswith(".") else p for p in file.packages],
            preload=file.preload,
            env=file.env,
            limits=_table(file.limits, Limits, "[limits]"),
            network=None if file.network is None else _table(file.network, Network, "[network]"),
            mounts=[
                Mount(m.source and self._path(m.source), m.target, m.writable, m.copy_on_write)
                for m in mounts
            ],
            secrets={name: self._secret(name, table) for name, table in file.secrets.items()},
            functions={name: self._function(name, table) for name, table in file.functions.items()},
        )
        if file.modules:
            self.options["modules"] = {n: self._path(path) for n, path in file.modules.items()}
        if file.seed is not None:
            self.options["seed"] = file.seed
        if file.clock is not None:
            self.options["clock"] = file.clock
        if file.image is not None:
            self.options["image"] = file.image
        if file.wall is not None:
            self.options["wall"] = file.wall.lower()

    def _secret(self, name: str, table: dict[str, Any]) -> Secret:
        entry = _table(table, _SecretEntry, f"[secrets.{name}]")
        if entry.file is None:
            return secret_from_environment(entry.env or name, entry.hosts)
        if entry.env is not None:
            raise InvalidRequestError(f"[secrets.{name}] has both env and file.", "Keep one.")
        self.secret_files.append(self._path(entry.file))
        return Secret(_read(self.secret_files[-1]).strip(), entry.hosts)

    def _function(self, name: str, table: dict[str, Any]) -> Function:
        import pkgutil

        entry = _table(table, _FunctionEntry, f'[functions."{name}"]')
        try:
            function = pkgutil.resolve_name(entry.call)
        except (ImportError, AttributeError, ValueError) as error:
            raise InvalidRequestError(
                f"The function {entry.call!r} cannot be imported: {error}.",
                'Write call = "module:function", for a module that is installed or on PYTHONPATH.',
            ) from None
        if source := getattr(
            sys.modules.get(getattr(function, "__module__", "")), "__file__", None
        ):
            self.function_files.append(Path(source))
        return Function(function, entry.max_calls, entry.timeout)
