"""A room's limits and doors, read from a TOML file."""

import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal, Self

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from sandroom.api.errors import InvalidRequestError
from sandroom.api.isolate_specs import clock_start
from sandroom.api.limits import Limits
from sandroom.api.specs import (
    Function,
    Mount,
    Network,
    RoomSpec,
    Sudo,
    check_function_name,
    check_text,
    checked,
)
from sandroom.api.toml_files import read_table, reading_toml
from sandroom.sdk.handles.room_options import RoomOptions
from sandroom.sdk.policy_secrets import CredentialReader, Credentials, error_location
from sandroom.sdk.profiles import named_profile

imported_functions: set[str] = set()  # by any policy in this process


class _File(Struct):
    """The top-level keys of a policy file."""

    version: Literal[1] = 1
    extends: str | None = None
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
    pass_env: list[str] = []
    endpoints: dict[str, dict[str, Any]] = {}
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
    command: list[str] = []
    setup: str = ""
    persist: list[str] = []
    discard: list[str] = []
    login_hint: str = ""


class _MountEntry(Struct):
    source: str
    target: str
    writable: bool = False
    copy_on_write: bool = False


class _FunctionEntry(Struct):
    call: str
    max_calls: int | None = None
    timeout: Annotated[float, msgspec.Meta(gt=0)] = 60
    approval: bool = False
    idempotent: bool = False

    def of(self, function: Callable[..., Any]) -> Function:
        flags: dict[str, Any] = {"approval": self.approval, "idempotent": self.idempotent}
        return Function(function, self.max_calls, self.timeout, **flags)


def _check_values(file: _File) -> None:
    """Validates values now, while the error can still name their key in the file."""
    for key in ("packages", "preload", "env", "lease"):
        with error_location(f"the key {key!r}"):
            RoomSpec(**{key: getattr(file, key)})
    with error_location("the key 'clock'"):
        clock_start(file.clock)
    check_text("The key 'command' or 'setup'", *file.command, file.setup)
    for key in ("protect", "unprotect", "hide", "show", "discard"):
        if any(not path or "\0" in path for path in getattr(file, key)):
            raise InvalidRequestError(f"The key {key!r} in the policy has an item that is no path.")


def _persistent_folder(text: str) -> str:
    path = PurePosixPath(text.removeprefix("~/"))
    is_below = path.parts and not path.is_absolute() and ".." not in path.parts
    if not (text.startswith("~/") and is_below and text.isprintable()):
        raise InvalidRequestError(
            f"The key 'persist' has {text!r}, which is no folder of the room's home.",
            'Write it as "~/.name".',
        )
    return str(path)


class Policy(Struct):
    """A room's options, read from a TOML file. Use it as `Room(**Policy.load(path).options)`.

    A policy opens doors and imports functions, so load only one that you trust.

    Attributes:
        options: The keyword arguments for `Room`.
        expose: The ports that the file lists. Pass each to `Room.expose` yourself.
    """

    options: RoomOptions = msgspec.field(default_factory=RoomOptions)
    expose: list[int] = []
    folder: Path = Path()
    file: Path | None = None
    files: list[Path] = []  # with the profiles that it extends
    function_files: list[Path] = []
    secret_files: list[Path] = []
    inert: bool = False
    # Patterns for the paths of a writable folder. The command line applies them.
    protect: list[str] = []
    unprotect: list[str] = []
    hide: list[str] = []
    show: list[str] = []
    # Only wrap applies these.
    command: list[str] = []
    setup: list[str] = []  # shell code, from each file
    persist: list[str] = []  # relative to the room's home folder
    discard: list[str] = []  # relative to the project
    login_hint: str = ""
    lacks_login: bool = False  # no secret was found, and no endpoint is open

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, inert: bool = False) -> Self:
        """Reads a policy file, and returns its `Policy`.

        Args:
            path: The file. Relative paths in it start at its own folder.
            inert: Whether to read no secret and import no function, and put stand-ins in their
                place. Use that to inspect a policy without running it.

        Raises:
            InvalidRequestError: The file has an unknown key or a wrong value.
        """
        return cls.merged([Path(path)], inert=inert)

    @classmethod
    def merged(
        cls,
        paths: Sequence[Path],
        *,
        inert: bool = False,
        check_profile: Callable[[Path], object] = lambda _: None,
    ) -> Self:
        """Reads policy files, each of which adds to or overrides those before it.

        `check_profile` gets each profile that one of them extends, before it is read.
        """
        policy, reader = cls(inert=inert), CredentialReader(inert=inert)

        def read(path: Path, extending: list[Path]) -> None:
            if (absolute := Path(os.path.abspath(path))) in policy.files:
                return
            with reading_toml(path) as table:
                file = read_table(table, _File, "the policy")
                if file.extends is not None:
                    check_profile(base := named_profile(file.extends, [*extending, absolute]))
                    read(base, [*extending, absolute])
                policy.folder, policy.file = absolute.parent, absolute
                policy.files.append(absolute)
                policy._apply(file, reader)

        for path in paths:
            read(path, [])
        if paths:
            with error_location(str(paths[-1])):
                policy._add_credentials(reader.read())
        return policy

    def _path(self, text: str) -> Path:
        return self.folder / os.path.expanduser(text)

    def _add_credentials(self, found: Credentials) -> None:
        options = self.options
        options["secrets"], self.secret_files = found.secrets, found.files
        options["env"] = {**(options.get("env") or {}), **found.env}
        self.lacks_login = not (found.secrets or found.allow)
        if found.allow:
            network = options.get("network") or Network()
            options["network"] = replace(network, allow=[*network.allow, *found.allow])

    def _apply_to_wrap(self, file: _File) -> None:
        self.command = file.command or self.command
        self.persist += map(_persistent_folder, file.persist)
        self.discard += file.discard
        self.setup += [file.setup] if file.setup else []
        self.login_hint = file.login_hint or self.login_hint

    def _apply_network(self, table: dict[str, Any]) -> None:
        stated = read_table(table, Network, "[network]")
        before = self.options.get("network") or Network()
        changes = {key: getattr(stated, key) for key in map(str.lower, table)}
        changes["allow"] = [*before.allow, *stated.allow]
        self.options["network"] = replace(before, **changes)

    def _apply_variables(self, file: _File, reader: CredentialReader) -> None:
        passed = {name: os.environ[name] for name in file.pass_env if name in os.environ}
        earlier = self.options.get("env") or {}
        earlier = {name: value for name, value in earlier.items() if name not in file.secrets}
        self.options["env"] = earlier | file.env | passed
        for name in (*file.env, *passed):
            reader.drop_secret(name)
        for name, table in file.endpoints.items():
            reader.add_endpoint(name, table, self.folder)
        for name, table in file.secrets.items():
            reader.add_secret(name, table, self.folder)

    def _apply(self, file: _File, reader: CredentialReader) -> None:
        _check_values(file)
        for key in ("expose", "protect", "unprotect", "hide", "show"):
            getattr(self, key).extend(getattr(file, key))
        self._apply_to_wrap(file)
        self._apply_variables(file, reader)
        options = self.options
        options.setdefault("network", None)
        if file.network is not None:
            self._apply_network(file.network)
        packages = [str(self._path(p)) if p.startswith(".") else p for p in file.packages]
        options["packages"] = [*(options.get("packages") or ()), *packages]
        options["preload"] = [*(options.get("preload") or ()), *file.preload]
        limits = read_table(file.limits, Limits, "[limits]")
        stated = {key: getattr(limits, key) for key in map(str.lower, file.limits)}
        options["limits"] = replace(options.get("limits") or limits, **stated)
        mounts = list(map(self._mount, file.mounts))
        targets = {mount.target for mount in mounts}
        kept = [mount for mount in options.get("mounts") or () if mount.target not in targets]
        options["mounts"] = [*kept, *mounts]
        functions = {name: self._function(name, table) for name, table in file.functions.items()}
        options["functions"] = {**(options.get("functions") or {}), **functions}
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
            with error_location("the key 'storage'"):
                spec = checked("storage", {"storage": file.storage.lower()}, RoomSpec)
            self.options["storage"] = spec.storage

    def _mount(self, table: dict[str, Any]) -> Mount:
        entry = read_table(table, _MountEntry, "[[mounts]]")
        source = self._path(entry.source) if entry.source else ""  # Mount refuses an empty one
        with error_location("[[mounts]]"):
            return Mount(source, entry.target, entry.writable, entry.copy_on_write)

    def _function(self, name: str, table: dict[str, Any]) -> Function:
        entry = read_table(table, _FunctionEntry, f'[functions."{name}"]')
        with error_location(f'[functions."{name}"]'):
            check_function_name(name)
            return self._import_function(entry)

    def _import_function(self, entry: _FunctionEntry) -> Function:
        import pkgutil

        if self.inert:
            return entry.of(lambda *_, **__: None)
        imported_functions.add(entry.call)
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
