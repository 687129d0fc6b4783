"""Finds a registry's login where Docker keeps it: in its login file, or with a credential helper.

Only the caller's side does this. The engine never looks, so a server cannot use its operator's
logins for a tenant. No error here quotes the file or a helper's output, which hold secrets.
"""

import base64
import os
import re
import shlex
import subprocess
from concurrent.futures import Future
from pathlib import Path

import msgspec
from msgspec import Struct

from sandroom.api.errors import InvalidRequestError
from sandroom.api.operations.images import Login
from sandroom.api.settings import Settings
from sandroom.images.references import DOCKER_HUB, HUB_ALIASES, full_reference, parse_reference

HELPER_TIMEOUT = 60  # a helper may ask for a passphrase
_HELPER_HAS_NONE = b"credentials not found in native keychain"
_TOKEN_USER = "<token>"  # with this user name, a helper's secret is an identity token
_HUB_KEY = "https://index.docker.io/v1/"  # what `docker login` keeps Docker Hub's login under
# The helpers that are running, by process, program and key.
_running: dict[tuple[int, str, str], Future[Login | None]] = {}


class LoginError(Exception):
    """The login file or a helper is broken. It only ever explains a registry's refusal."""

    def __init__(self, message: str, hint: str) -> None:
        super().__init__(message)
        self.message, self.hint = message, hint


class _Entry(Struct):
    auth: str | None = None  # USER:PASSWORD, in base64
    username: str | None = None
    password: str | None = None
    identitytoken: str | None = None


class _LoginFile(Struct, rename="camel"):
    auths: dict[str, _Entry | None] | None = None
    creds_store: str | None = None
    cred_helpers: dict[str, str] | None = None


class _HelperAnswer(Struct, rename="pascal"):
    secret: str
    username: str = ""


def _read(path: Path) -> _LoginFile:
    try:
        text = path.read_text(encoding="utf-8-sig")
        return msgspec.json.decode(text.strip() or "{}", type=_LoginFile)
    except (FileNotFoundError, NotADirectoryError):
        return _LoginFile()
    except OSError as error:
        cause = error.strerror
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        cause = "it is not JSON in Docker's format"
    raise LoginError(f"{path} cannot be read: {cause}.", "Repair it, or pass a login.")


def _host_of(key: str) -> str:
    """A key is HOST[:PORT], or a URL that begins with it."""
    return re.sub(r"^https?://", "", key.lower()).partition("/")[0]


def _key_for(hosts: list[str], keys: list[str]) -> str | None:
    """Picks the key of the first host that has one. The host itself wins over a URL of it."""
    if DOCKER_HUB in hosts and _HUB_KEY in keys:  # Docker keeps other tokens at URLs under it
        return _HUB_KEY
    for host in hosts:
        matching = [key for key in keys if _host_of(key) == host]
        if matching:
            return host if host in matching else matching[0]
    return None


def _from_entry(entry: _Entry, key: str, path: Path) -> Login | None:
    username, password = entry.username or "", entry.password or ""
    if entry.auth:
        try:
            username, password = base64.b64decode(entry.auth).decode().split(":", 1)
        except ValueError:
            raise LoginError(
                f"The login for {key} in {path} is not USER:PASSWORD in base64.", "Log in again."
            ) from None
    if not (password or entry.identitytoken):
        return None
    return Login(username, password.strip("\0"), entry.identitytoken or "")


def _run_helper(program: str, key: str) -> Login | None:
    hint = f"Run `echo {shlex.quote(key)} | {program} get` to see why, or pass a login."
    try:
        done = subprocess.run(
            [program, "get"], input=key.encode(), capture_output=True, timeout=HELPER_TIMEOUT
        )
        if not done.returncode:
            answer = msgspec.json.decode(done.stdout, type=_HelperAnswer)
            if answer.username == _TOKEN_USER:
                return Login("", "", answer.secret)
            return Login(answer.username, answer.secret) if answer.secret else None
        if done.stdout.strip() == _HELPER_HAS_NONE:
            return None
        cause = f"failed with exit code {done.returncode}"
    except FileNotFoundError:
        cause, hint = "is not on PATH", "Install it, or take it out of Docker's login file."
    except OSError as error:
        cause = f"cannot be run: {error.strerror}"
    except subprocess.TimeoutExpired:
        cause = f"gave no answer in {HELPER_TIMEOUT} s"
    except (msgspec.DecodeError, UnicodeError):
        cause = "answered with something that is not a login"
    raise LoginError(f"The credential helper {program} {cause}.", hint)


def _ask_helper(name: str, key: str) -> Login | None:
    """Threads that ask at the same time share one run, so that 64 pulls prompt the user once."""
    if not re.fullmatch(r"[\w.+-]+", name):
        raise LoginError(
            f"{name!r:.80} is not the name of a credential helper.", "Correct Docker's login file."
        )
    program, mine = f"docker-credential-{name}", Future[Login | None]()
    question = os.getpid(), program, key
    answer = _running.setdefault(question, mine)
    if answer is mine:
        try:
            mine.set_result(_run_helper(program, key))
        except LoginError as error:
            mine.set_exception(error)
        finally:
            del _running[question]
            if not mine.done():
                stopped = f"The credential helper {program} was interrupted."
                mine.set_exception(LoginError(stopped, "Try again."))
    return answer.result()


def _hosts_for(asked: str, refused: str) -> list[str]:
    """Lists the hosts whose login may be sent for a pull, best first.

    For a name with no registry, it is the engine that says where it went. A server could name any
    registry to get its login, so it is believed only for the caller's own default, or Docker Hub.
    """
    registry, wanted = parse_reference(refused).registry, parse_reference(asked)
    if registry == DOCKER_HUB:
        may_be_hub = wanted.uses_default_registry or wanted.registry == DOCKER_HUB
        return [DOCKER_HUB, *HUB_ALIASES] if may_be_hub else []
    try:
        callers_choice = full_reference(asked, Settings.from_environment().registry).registry
    except InvalidRequestError:  # the caller's own default is not a host
        return []
    return [registry] if registry == callers_choice else []


def find_login(asked: str, refused: str) -> Login | None:
    """Returns the login for a pull of `asked`, which the engine tried as the reference `refused`.

    It blocks. As in Docker, a registry's own helper comes before the default one.
    """
    if not (hosts := _hosts_for(asked, refused)):
        return None
    path = Path(os.environ.get("DOCKER_CONFIG") or os.path.expanduser("~/.docker"), "config.json")
    file = _read(path)
    auths, helpers = file.auths or {}, file.cred_helpers or {}
    auth_key, helper_key = _key_for(hosts, list(auths)), _key_for(hosts, list(helpers))
    if helper := (helpers[helper_key] if helper_key else file.creds_store):
        usual_key = _HUB_KEY if DOCKER_HUB in hosts else hosts[0]
        if login := _ask_helper(helper, helper_key or auth_key or usual_key):
            return login
    if auth_key and (entry := auths[auth_key]):
        return _from_entry(entry, auth_key, path)
    return None
