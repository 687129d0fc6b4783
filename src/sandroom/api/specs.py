"""What a caller asks a room to be. Each spec checks itself when it is made."""

import keyword
import os
import posixpath
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import PurePath
from typing import Any, Literal, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import force_setattr

from sandroom.api.errors import InvalidRequestError
from sandroom.api.limits import Limits
from sandroom.api.rules import Rule, SshRule, is_ssh_rule, parse_rule, parse_ssh_rule
from sandroom.api.units import parse_count, parse_seconds, parse_size

WORKSPACE = "/workspace"
PRIVATE_FOLDER = "/.sandroom"
MAX_RULES = 1000
MAX_MOUNTS = 900  # bubblewrap takes 9,000 arguments, and a mount needs five or more
_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")

T = TypeVar("T")
Storage = Literal["memory", "disk"]


def checked(name: str, value: object, kind: type[T]) -> T:
    try:
        return msgspec.convert(value, kind)
    except (msgspec.ValidationError, UnicodeError) as error:
        if isinstance(cause := error.__cause__, InvalidRequestError):
            raise cause from None
        raise InvalidRequestError(f"Bad {name}: {error}.") from None


def as_bytes(data: str | bytes) -> bytes:
    try:
        return data.encode(errors="surrogateescape") if isinstance(data, str) else data
    except UnicodeEncodeError as error:
        raise InvalidRequestError(f"The text is not valid Unicode: {error.reason}.") from None


def check_text(name: str, *texts: str) -> None:
    """Checks text that is about to become a C string."""
    for text in texts:
        try:
            if b"\0" in text.encode(errors="surrogateescape"):
                raise InvalidRequestError(f"{name} contains a NUL character.")
        except UnicodeEncodeError as error:
            raise InvalidRequestError(f"{name} is not valid Unicode: {error.reason}.") from None


def check_environment(env: Mapping[str, str]) -> None:
    for name, value in env.items():
        check_text(f"Variable {name!r}", name, value)
        if not name or "=" in name:
            raise InvalidRequestError(f"{name!r} cannot name an environment variable.")


def room_path(path: str, start: str = WORKSPACE) -> str:
    check_text("The path", path)
    if not path:
        raise InvalidRequestError("The path is empty.", f'Use "." for {start}.')
    return posixpath.join(start, path)


def tree_order(path: str) -> str:
    """A key that sorts paths name by name, so that a folder's contents come right after it."""
    return path.replace("/", "\0")


def path_text(path: object) -> Any:
    if isinstance(path, PurePath):
        return path.as_posix()  # a room takes no backslashes, and Windows takes either
    return os.fspath(path) if isinstance(path, os.PathLike) else path


def _is_dotted_name(name: str) -> bool:
    return all(part.isidentifier() and not keyword.iskeyword(part) for part in name.split("."))


class Mount(Struct, frozen=True, forbid_unknown_fields=True):
    """A folder or file of the host that a room can see. It is read-only by default.

    The room sees everything under `source`, including sockets.

    Attributes:
        source: The path on the host, as text or a `Path`.
        target: The path in the room. A relative one starts at `/workspace`.
        writable: Whether the room's writes reach the host at once. They do not count against
            `limits.disk`.
        copy_on_write: Whether the room can write to a private copy instead. Its writes reach the
            host only if you apply them with `Room.changes`.
    """

    source: Any
    target: str
    writable: bool = False
    copy_on_write: bool = False

    def __post_init__(self) -> None:
        source = checked("mount source", path_text(self.source), str)
        target = room_path(checked("mount target", path_text(self.target), str))
        target = "/" + posixpath.normpath(target).lstrip("/")
        checked("mount mode", (self.writable, self.copy_on_write), tuple[bool, bool])
        check_text("The mount source", source)
        if not source:
            raise InvalidRequestError("The mount source is empty.", 'Use "." for this folder.')
        if self.writable and self.copy_on_write:
            raise InvalidRequestError("A mount is either writable or copy_on_write, not both.")
        if "/" + target.split("/")[1] in ("/", "/proc", "/dev", "/sys", PRIVATE_FOLDER):
            raise InvalidRequestError(f"Nothing can be mounted at {target}.", "Try /data.")
        paths = posixpath if source.startswith("/") else os.path  # Windows would add its drive
        force_setattr(self, "source", paths.abspath(os.path.expanduser(source)))
        force_setattr(self, "target", target)

    @property
    def mode(self) -> str:
        if self.writable:
            return "rw"
        return "cow" if self.copy_on_write else "ro"


def private_mount(source: object, name: str, *, copy_on_write: bool = False) -> Mount:
    """Mounts one of Sandroom's own tools, out of the way of images and snapshots."""
    mount = Mount(source, "/unused", copy_on_write=copy_on_write)
    force_setattr(mount, "target", f"{PRIVATE_FOLDER}/tools/{name}")
    return mount


class Network(Struct, frozen=True, forbid_unknown_fields=True):
    """Where a room may connect. All else is refused.

    An allowed host can receive anything that the room knows.

    Attributes:
        allow: The rules. `"example.com"` allows that host on ports 80 and 443,
            `"*.example.com:8443"` its subdomains on that port, and `"GET example.com/v1/*"` only
            that method under that path. `"*"` allows any public host on ports 80 and 443.
        registries: Whether the room may download from the package registries that the host's tools
            use, with the host's logins. `"anonymous"` allows that without the logins.
        max_requests: The most requests and uninspected connections, together. By default there is
            no limit.
        max_bytes: The most traffic in both directions together, in bytes or as text such as
            `"1GiB"`. By default there is no limit.
    """

    allow: Sequence[str] = ()
    registries: bool | Literal["anonymous"] = False
    max_requests: int | None = None
    max_bytes: int | str | None = None

    def __post_init__(self) -> None:
        force_setattr(self, "allow", checked("network.allow", self.allow, tuple[str, ...]))
        if self.registries != "anonymous":
            checked("network.registries", self.registries, bool)
        if len(self.allow) > MAX_RULES:
            raise InvalidRequestError(f"A network has at most {MAX_RULES} rules.", "Use wildcards.")
        # Each of these raises if its field is malformed.
        self.rules()
        self.ssh_rules()
        self.request_budget()
        self.byte_budget()

    def rules(self) -> list[Rule]:
        return [parse_rule(text) for text in self.allow if not is_ssh_rule(text)]

    def ssh_rules(self) -> list[SshRule]:
        return [parse_ssh_rule(text) for text in self.allow if is_ssh_rule(text)]

    def extended(self, more: "Network") -> "Network":
        """Gives the rules of both. A budget that `more` states takes the place of this one's."""
        return Network(
            allow=list(dict.fromkeys([*self.allow, *more.allow])),
            registries=more.registries or self.registries,
            max_requests=self.max_requests if more.max_requests is None else more.max_requests,
            max_bytes=self.max_bytes if more.max_bytes is None else more.max_bytes,
        )

    def request_budget(self) -> int | None:
        stated = self.max_requests
        return None if stated is None else parse_count("network.max_requests", stated)

    def byte_budget(self) -> int | None:
        return None if self.max_bytes is None else parse_size("network.max_bytes", self.max_bytes)


class Secret(Struct, frozen=True, forbid_unknown_fields=True):
    """A credential that a room can use but not read.

    The room gets a placeholder. A proxy outside the room replaces that with the value in the
    headers of requests to `hosts`. A secret opens no route, so the `Network` must allow those hosts
    too.

    Attributes:
        value: The real value, as one line of text.
        hosts: The hosts that may receive it, written as network rules. One with no port covers any
            allowed port.
    """

    value: str
    hosts: Sequence[str]

    def __post_init__(self) -> None:
        force_setattr(self, "hosts", checked("secret hosts", self.hosts, tuple[str, ...]))
        value = checked("secret value", self.value, str)
        if not (0 < len(value) <= 16384 and value.isprintable() and value == value.strip()):
            raise InvalidRequestError(
                "A secret must be one line of up to 16,384 characters, with no space at its ends.",
                "If it came from a file, strip() the line ending.",
            )
        if not self.hosts or any(rule.host == "*" for rule in self.rules()):
            raise InvalidRequestError("A secret needs named hosts.", 'Pass hosts=["example.com"].')

    def __repr__(self) -> str:
        return f"Secret(<hidden>, hosts={list(self.hosts)})"

    def __rich_repr__(self) -> list[tuple[str, object]]:  # msgspec's would show the value
        return [("hosts", self.hosts)]

    def rules(self) -> list[Rule]:
        return [parse_rule(text, any_port_by_default=True) for text in self.hosts]


class MissingSecret(Secret, frozen=True):
    """Stands for a kept room's secret in a later process, until it is given again."""

    def __post_init__(self) -> None:
        """Its value is empty."""


class Function(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """A function of yours that code in a room may call, with options for its calls.

    It runs in your own process, outside the sandbox. A sync function runs on another thread.

    Attributes:
        function: The function, which can be sync or async.
        max_calls: How many times it may run. By default there is no limit.
        timeout: The seconds that each call may take.
        inline: Whether an `Isolate` calls it on the thread that called `run`, as a `sqlite3`
            connection needs. No timeout can then end the wait for it.
        approval: Whether each call waits until it is approved.
        idempotent: Whether it is safe to run twice. If so, a call whose outcome is unknown runs
            again when the code retries it.
        description: What `Room.describe` says that it does. The default is its docstring.
        input_schema, output_schema: JSON Schemas of its keyword arguments, as one object, and of
            its result. By default they come from its annotations. A schema that you state only
            describes, and checks nothing.
    """

    function: Callable[..., Any]
    max_calls: int | None = None
    timeout: float = 60
    inline: bool = False
    approval: bool = False
    idempotent: bool = False
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    output_schema: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise InvalidRequestError(f"A host function must be callable, not {self.function!r}.")
        checked("approval or idempotent", (self.approval, self.idempotent), tuple[bool, bool])
        if self.max_calls is not None:
            parse_count("max_calls", checked("max_calls", self.max_calls, int))
        if not checked("function timeout", self.timeout, float) > 0:
            raise InvalidRequestError("A function's timeout must be positive.")
        if self.description is not None:
            checked("function description", self.description, str)
        for schema in (self.input_schema, self.output_schema):
            if schema is not None:
                checked("function schema", schema, dict[str, Any])


class MissingFunction(Function, frozen=True):
    """Stands for a kept room's host function in a later process, until it is given again."""


def check_function_name(name: str) -> None:
    if not _is_dotted_name(name) or "._" in f".{name}":
        raise InvalidRequestError(
            f"{name!r} cannot name a host function.", 'Use a name such as "posts.read".'
        )


def check_secret_name(name: str) -> None:
    if not _VARIABLE.fullmatch(name):
        raise InvalidRequestError(f"{name!r} cannot name a secret.", "Use a name like API_TOKEN.")


Sudo = bool | Literal["sudoers"]  # who may become a room's root: all, or whom its image names


class RoomSpec(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    wall: str | None = None  # the snapshot's, or else the default one
    image: str | None = None  # a stored one's name or id
    snapshot: str | None = None
    files_only: bool = False  # of the snapshot, without its memory
    limits: Limits = Limits()
    storage: Storage | None = None  # where its files are; by default, limits.disk decides
    keep: bool = False  # it outlives the process that holds it
    lease: float | str | None = None  # on a server, it closes so long after its last renewal
    sudo: Sudo = False
    entrypoint: bool = False  # it runs its image's ENTRYPOINT and CMD, and waits for HEALTHCHECK
    packages: tuple[str, ...] = ()
    preload: tuple[str, ...] = ()
    env: dict[str, str] = {}
    mounts: tuple[Mount, ...] = ()
    network: Network | None = None
    secrets: dict[str, Secret] = {}
    functions: dict[str, Function] = {}
    databases: dict[str, str] = {}  # variable: the database's id
    modules: dict[str, str] = {}
    seed: int | str | None = None
    clock: float | str | None = None
    labels: dict[str, str] = {}

    def __post_init__(self) -> None:
        check_environment(self.env)
        if len(self.labels) + sum(map(len, (*self.labels, *self.labels.values()))) > 65536:
            raise InvalidRequestError("A room's labels take at most 64 KiB.")
        if self.image is not None and self.snapshot is not None:
            raise InvalidRequestError("A snapshot has its image already.", "Leave image= out.")
        if self.keep and self.storage == "memory":
            raise InvalidRequestError("A kept room's files are on disk.", "Leave storage= out.")
        if self.lease_seconds and self.keep:
            raise InvalidRequestError("A kept room outlives its client.", "Leave lease= out.")
        if self.lease_seconds and self.lease_seconds < 1:
            raise InvalidRequestError("A lease is at least 1 s.", 'Try "2m".')
        for name in self.databases:
            if not _VARIABLE.fullmatch(name) or name in self.env or name in self.secrets:
                raise InvalidRequestError(
                    f"{name!r} cannot name a database.", "Use a free variable, like DATABASE_URL."
                )
        for package in self.packages:
            if not package.strip() or package.lstrip()[0] == "-" or not package.isprintable():
                raise InvalidRequestError(
                    f"{package!r} is not a package.", 'Use names such as "pandas" or "rich>=13".'
                )
        for module in self.preload:
            if not _is_dotted_name(module):
                raise InvalidRequestError(
                    f"{module!r} is not a module name.", 'preload= takes names such as "pandas".'
                )
        for name in self.secrets:
            check_secret_name(name)
            if name in self.env:
                raise InvalidRequestError(f"{name} is both a secret and in env.", "Keep one.")
        for name, function in self.functions.items():
            check_function_name(name)
            if function.inline:
                raise InvalidRequestError(f"A Room cannot call {name} inline.", "Use Isolate.")
        if len(self.mounts) > MAX_MOUNTS:
            raise InvalidRequestError(f"A room has at most {MAX_MOUNTS} mounts.")
        targets = [mount.target for mount in self.mounts]
        if twice := [target for target in targets if targets.count(target) > 1]:
            raise InvalidRequestError(f"Two mounts have the target {twice[0]}.")

    @property
    def lease_seconds(self) -> float | None:
        return None if self.lease is None else parse_seconds("lease", self.lease)

    def doors(self) -> dict[str, Any]:
        from sandroom.api.audit import without_logins  # which imports asyncio

        doors = {
            "image": self.image,
            "snapshot": self.snapshot,
            "sudo": self.sudo,
            "entrypoint": self.entrypoint,
            "packages": [without_logins(package) for package in self.packages],
            "preload": self.preload,
            "mounts": [f"{m.source}:{m.target}:{m.mode}" for m in self.mounts],
            "allow": self.network and self.network.allow,
            "registries": self.network and self.network.registries,
            "secrets": list(self.secrets),
            "functions": list(self.functions),
            "databases": list(self.databases.values()),
            "modules": list(dict.fromkeys(map(_module_or_its_package, self.modules))),
        }
        return {name: value for name, value in doors.items() if value}


def _module_or_its_package(name: str) -> str:
    """Dependencies have thousands of files, which would crowd the other grants out of an event."""
    above, store, rest = name.rpartition("node_modules/")
    package = rest.split("/", 2)[: 2 if rest.startswith("@") else 1]
    return above + store + "/".join(package) if store else name
