"""A room's limits and doors, read from a TOML file."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import msgspec
from msgspec import Struct

from sandroom.api.errors import InvalidRequestError
from sandroom.api.isolate_specs import clock_start
from sandroom.api.limits import Limits
from sandroom.api.specs import (
    Function,
    Mount,
    Network,
    RoomSpec,
    Secret,
    Sudo,
    check_function_name,
    check_secret_name,
    checked,
)
from sandroom.api.toml_files import read_table, read_text, reading_toml
from sandroom.sdk.handles.room_options import RoomOptions


class _File(Struct):
    """The top-level keys of a policy file."""

    version: Literal[1] = 1
    wall: str | None = None
    storage: str | None = None
    image: str | None = None
    keep: bool = False
    lease: float | str | None = None
    sudo: Sudo | None = None
    entrypoint: bool = False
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
    clock: Any = None  # text, a number, or one of TOML's own date and time values
    protect: list[str] = []
    unprotect: list[str] = []
    hide: list[str] = []
    show: list[str] = []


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
    timeout: Annotated[float, msgspec.Meta(gt=0)] = 60
    approval: bool = False
    idempotent: bool = False

    def of(self, function: Callable[..., Any]) -> Function:
        flags: dict[str, Any] = {"approval": self.approval, "idempotent": self.idempotent}
        return Function(function, self.max_calls, self.timeout, **flags)


@contextmanager
def _error_location(where: str) -> Iterator[None]:
    """Adds the place in the file to an InvalidRequestError that is raised in the block."""
    try:
        yield
    except InvalidRequestError as error:
        raise InvalidRequestError(f"In {where}: {error.message}", error.hint) from None


def _check_values(file: _File) -> None:
    """Validates values now, while the error can still name their key in the file."""
    for key in ("packages", "preload", "env", "lease"):
        with _error_location(f"the key {key!r}"):
            RoomSpec(**{key: getattr(file, key)})
    with _error_location("the key 'clock'"):
        clock_start(file.clock)
    for key in ("protect", "unprotect", "hide", "show"):
        if any(not path or "\0" in path for path in getattr(file, key)):
            raise InvalidRequestError(f"The key {key!r} in the policy has an item that is no path.")


def secret_from_environment(variable: str, hosts: list[str]) -> Secret:
    """Returns a Secret whose value is that of an environment variable, which must be set."""
    if not os.environ.get(variable):
        raise InvalidRequestError(
            f"The secret's variable {variable} is not set.", "Export it before starting the room."
        )
    return Secret(os.environ[variable], hosts)


class Policy(Struct):
    """The options in a policy file, for `Room(**Policy.load(path).options)`.

    A policy opens doors and imports functions, so load only one that you trust.
    """

    options: RoomOptions = msgspec.field(default_factory=RoomOptions)
    expose: list[int] = []
    folder: Path = Path()
    file: Path | None = None
    function_files: list[Path] = []
    secret_files: list[Path] = []
    inert: bool = False
    # Patterns for the paths of a writable folder. The command line applies them.
    protect: list[str] = []
    unprotect: list[str] = []
    hide: list[str] = []
    show: list[str] = []

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, inert: bool = False) -> Self:
        """Reads a policy file. Relative paths in it start at the file's own folder.

        With `inert`, no secret is read and no function is imported. Stand-ins take their place.
        """
        file = Path(os.path.abspath(path))
        policy = cls(folder=file.parent, file=file, inert=inert)
        with reading_toml(Path(path)) as table:
            policy._apply(read_table(table, _File, "the policy"))
        return policy

    def _path(self, text: str) -> Path:
        return self.folder / os.path.expanduser(text)

    def _apply(self, file: _File) -> None:
        _check_values(file)
        self.expose = file.expose
        self.protect, self.unprotect = file.protect, file.unprotect
        self.hide, self.show = file.hide, file.show
        network = None
        if file.network is not None:
            network = read_table(file.network, Network, "[network]")
        self.options = RoomOptions(
            packages=[str(self._path(p)) if p.startswith(".") else p for p in file.packages],
            preload=file.preload,
            env=file.env,
            limits=read_table(file.limits, Limits, "[limits]"),
            network=network,
            mounts=list(map(self._mount, file.mounts)),
            secrets={name: self._secret(name, table) for name, table in file.secrets.items()},
            functions={name: self._function(name, table) for name, table in file.functions.items()},
        )
        if file.keep:
            self.options["keep"] = True
        if file.lease is not None:
            self.options["lease"] = file.lease
        if file.sudo is not None:
            self.options["sudo"] = file.sudo
        if file.entrypoint:
            self.options["entrypoint"] = True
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
        if file.storage is not None:
            with _error_location("the key 'storage'"):
                spec = checked("storage", {"storage": file.storage.lower()}, RoomSpec)
            self.options["storage"] = spec.storage

    def _mount(self, table: dict[str, Any]) -> Mount:
        entry = read_table(table, _MountEntry, "[[mounts]]")
        source = self._path(entry.source) if entry.source else ""  # Mount refuses an empty one
        with _error_location("[[mounts]]"):
            return Mount(source, entry.target, entry.writable, entry.copy_on_write)

    def _secret(self, name: str, table: dict[str, Any]) -> Secret:
        entry = read_table(table, _SecretEntry, f"[secrets.{name}]")
        with _error_location(f"[secrets.{name}]"):
            check_secret_name(name)
            return self._read_secret(name, entry)

    def _read_secret(self, name: str, entry: _SecretEntry) -> Secret:
        if self.inert:
            return Secret(f"throw-away-{os.urandom(12).hex()}", entry.hosts)
        if entry.file is None:
            return secret_from_environment(entry.env or name, entry.hosts)
        if entry.env is not None:
            raise InvalidRequestError("It has both env and file.", "Keep one.")
        self.secret_files.append(self._path(entry.file))
        return Secret(read_text(self.secret_files[-1]).strip(), entry.hosts)

    def _function(self, name: str, table: dict[str, Any]) -> Function:
        entry = read_table(table, _FunctionEntry, f'[functions."{name}"]')
        with _error_location(f'[functions."{name}"]'):
            check_function_name(name)
            return self._import_function(entry)

    def _import_function(self, entry: _FunctionEntry) -> Function:
        import pkgutil

        if self.inert:
            return entry.of(lambda *_, **__: None)
        try:
            function = pkgutil.resolve_name(entry.call)
        except (ImportError, AttributeError, ValueError) as error:
            raise InvalidRequestError(
                f"The function {entry.call!r} cannot be imported: {error}.",
                'Write call = "module:function", for a module that is installed or on PYTHONPATH.',
            ) from None
        module = sys.modules.get(getattr(function, "__module__", ""))
        if source := getattr(module, "__file__", None):
            self.function_files.append(Path(source))
        return entry.of(function)
