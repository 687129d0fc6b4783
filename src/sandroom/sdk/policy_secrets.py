"""A policy's secrets, and its endpoints: the servers whose URLs the host's variables can choose."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec import Struct
from msgspec.structs import replace

from sandroom.api.errors import InvalidRequestError
from sandroom.api.specs import Secret, check_secret_name
from sandroom.api.toml_files import read_table, read_text, reading_toml

if TYPE_CHECKING:
    from sandroom.api.agents import Site

_VARIABLE_FOLDER = re.compile(r"^\$\{(\w+):-([^}]*)\}")


@contextmanager
def error_location(where: str) -> Iterator[None]:
    """Adds the place in the file to an InvalidRequestError that is raised in the block."""
    try:
        yield
    except InvalidRequestError as error:
        raise InvalidRequestError(f"In {where}: {error.message}", error.hint) from None


def _not_set(variable: str) -> InvalidRequestError:
    return InvalidRequestError(
        f"The secret's variable {variable} is not set.", "Export it before starting the room."
    )


def secret_from_environment(variable: str, hosts: list[str]) -> Secret:
    """Returns a Secret whose value is that of an environment variable, which must be set."""
    if not os.environ.get(variable):
        raise _not_set(variable)
    return Secret(os.environ[variable], hosts)


class _Fallback(Struct):
    """A string in another program's JSON or TOML file, for when a variable is not set."""

    file: str
    key: str  # with dots between the levels

    @classmethod
    def of(cls, table: dict[str, Any] | None, folder: Path) -> "_Fallback | None":
        if table is None:
            return None
        stated = read_table(table, cls, "fallback")
        file = _VARIABLE_FOLDER.sub(lambda found: os.environ.get(found[1]) or found[2], stated.file)
        return cls(str(folder / os.path.expanduser(file)), stated.key)

    def read(self) -> str:
        """The string, or an empty one if the file or the key is missing."""
        value = self._parse(Path(self.file)) if os.path.exists(self.file) else None
        for name in self.key.split("."):
            value = value.get(name) if isinstance(value, dict) else None
        return value.strip() if isinstance(value, str) else ""

    @staticmethod
    def _parse(path: Path) -> object:
        if path.suffix == ".toml":
            with reading_toml(path) as table:
                return table
        import json

        try:
            return json.loads(read_text(path).strip() or "{}")
        except (ValueError, RecursionError) as error:
            raise InvalidRequestError(f"{path} is not valid JSON: {error}.") from None


class _SecretEntry(Struct):
    hosts: list[str] = []
    endpoint: str | None = None
    env: str | None = None
    file: str | None = None
    fallback: dict[str, Any] | None = None
    optional: bool = False


class _EndpointEntry(Struct):
    default: str
    fallback: dict[str, Any] | None = None


def _rule_for(site: "Site") -> str:
    return f"{site.rule}{site.path}/*" if site.path else site.rule


class Credentials(Struct):
    """What the secrets and endpoints of a policy come to on this host."""

    secrets: dict[str, Secret] = {}
    allow: list[str] = []
    env: dict[str, str] = {}
    files: list[Path] = []  # that hold a secret, or say where one goes


class CredentialReader:
    """Collects the entries of a policy and of those that it extends, and then reads their values.

    With `inert`, no secret is read, and stand-ins take their place.
    """

    def __init__(self, *, inert: bool) -> None:
        self._inert = inert
        self._secrets: dict[str, tuple[_SecretEntry, _Fallback | None]] = {}
        self._endpoints: dict[str, tuple[str, _Fallback | None]] = {}
        self._found = Credentials()

    def add_secret(self, name: str, table: dict[str, Any], folder: Path) -> None:
        entry = read_table(table, _SecretEntry, f"[secrets.{name}]")
        with error_location(f"[secrets.{name}]"):
            check_secret_name(name)
            if bool(entry.hosts) == (entry.endpoint is not None):
                raise InvalidRequestError(
                    "It needs either 'hosts' or 'endpoint'.", 'Write hosts = ["example.com"].'
                )
            if entry.file is not None:
                for key in (key for key in ("env", "fallback") if getattr(entry, key) is not None):
                    raise InvalidRequestError(f"It has both {key} and file.", "Keep one.")
                entry = replace(entry, file=str(folder / os.path.expanduser(entry.file)))
            self._secrets[name] = entry, _Fallback.of(entry.fallback, folder)

    def add_endpoint(self, name: str, table: dict[str, Any], folder: Path) -> None:
        entry = read_table(table, _EndpointEntry, f"[endpoints.{name}]")
        with error_location(f"[endpoints.{name}]"):
            self._endpoints[name] = entry.default, _Fallback.of(entry.fallback, folder)

    def drop_secret(self, name: str) -> None:
        self._secrets.pop(name, None)

    def read(self) -> Credentials:
        """An endpoint opens if the host names its URL, if it has a secret, or if it needs none."""
        sites, found = dict[str, "Site"](), self._found
        for name, (default, fallback) in self._endpoints.items():
            with error_location(f"[endpoints.{name}]"):
                chosen = self._value(name, fallback)
                sites[name] = _site(name, chosen or default)
            if chosen or all(entry.endpoint != name for entry, _ in self._secrets.values()):
                found.env[name] = sites[name].url()
        for name, (entry, fallback) in self._secrets.items():
            with error_location(f"[secrets.{name}]"):
                self._read_secret(name, entry, fallback, sites)
        found.allow = [_rule_for(sites[name]) for name in found.env]
        return found

    def _value(self, variable: str, fallback: _Fallback | None) -> str:
        value = os.environ.get(variable, "")
        if value or not fallback or self._inert:
            return value
        self._found.files.append(Path(fallback.file))
        return fallback.read()

    def _secret_value(self, name: str, entry: _SecretEntry, fallback: _Fallback | None) -> str:
        if self._inert:
            return f"throw-away-{os.urandom(12).hex()}"
        if entry.file is None:
            return self._value(entry.env or name, fallback)
        self._found.files.append(path := Path(entry.file))
        return "" if entry.optional and not path.exists() else read_text(path).strip()

    def _read_secret(
        self, name: str, entry: _SecretEntry, fallback: _Fallback | None, sites: dict[str, "Site"]
    ) -> None:
        if entry.endpoint is not None and entry.endpoint not in sites:
            raise InvalidRequestError(f"The policy has no [endpoints.{entry.endpoint}].")
        if not (value := self._secret_value(name, entry, fallback)):
            if entry.optional:
                return
            if entry.file is None:
                raise _not_set(entry.env or name)
        if entry.endpoint is None:
            self._found.secrets[name] = Secret(value, entry.hosts)
        else:
            site = sites[entry.endpoint]
            self._found.secrets[name] = site.secret("secret", value, [_rule_for(site)])
            self._found.env[entry.endpoint] = site.url()


def _site(variable: str, url: str) -> "Site":
    from sandroom.api.agents import read_url

    site, login = read_url(f"URL of {variable}", url)
    if login:
        raise InvalidRequestError(f"{variable} holds a login.", "Pass the key as a secret.")
    return site
