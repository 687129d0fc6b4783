"""Reads the settings of all the host's package managers, each apart from the others."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from sandroom.api.diagnostics import logger
from sandroom.api.errors import PackageError
from sandroom.network.apt_client import add_apt_client
from sandroom.network.cargo_settings import add_cargo
from sandroom.network.client_settings import ClientSettings
from sandroom.network.conda_settings import add_conda, conda_client
from sandroom.network.go_settings import add_go
from sandroom.network.maven_settings import add_maven
from sandroom.network.npm_settings import add_npm
from sandroom.network.proxy_settings import borrowed
from sandroom.network.registries import Registries, add_apt, add_pip, add_uv


def _add_apt(found: Registries) -> None:
    add_apt(found)
    add_apt_client(found)


_TOOLS = {
    "pip": add_pip,
    "npm": add_npm,
    "apt": _add_apt,
    "cargo": add_cargo,
    "Go": add_go,
    "Maven": add_maven,
    "conda": add_conda,
}


def _read(add: Callable[[Registries], None], found: Registries) -> Registries:
    """Returns what the tool is set up for. If its settings are bad, nothing is opened for it."""
    try:
        add(found)
        return found
    except PackageError as error:
        cause = error.message
    except OSError as error:
        cause = str(error)
    except Exception:  # whatever a broken tool has printed; the message could quote a password
        cause = "They hold a malformed URL, login or file."
    message = f"The settings of the host's {found.tool} cannot be read. {cause}"
    return Registries(failures={found.tool: message})


def find_pip_registries() -> Registries:
    found = _read(add_pip, Registries("pip"))
    found.require("pip")
    return found


def conda_forge_client() -> ClientSettings:
    """Gives the proxy and authorities for Sandroom's own downloads: conda's, or else pip's.

    It never turns verification off, since the host runs what is downloaded. Blocks.
    """

    def add(found: Registries) -> None:
        found.client = conda_client()

    conda = _read(add, Registries("conda")).client or ClientSettings()
    proxies = conda.proxies or borrowed(_read(add_pip, Registries("pip")).pip_proxies)
    return ClientSettings(proxies, conda.authorities)


def find_registries(*, anonymous: bool = False) -> Registries:
    """Reads all tools at once, so that it takes no longer than the slowest. Blocks.

    `anonymous` leaves out each tool that is set up with a login. Without the login its registry
    would refuse the room, so the room's tool is better off with its own defaults.
    """

    def read(add: Callable[[Registries], None], empty: Registries) -> Registries:
        empty.lends_logins = not anonymous
        found = _read(add, empty)
        if not (anonymous and found.has_login):
            return found
        logger.warning(
            "The host's %s is set up with a login, so untrusted tasks and builds get none of its "
            "registries. To lend them, set `registries = true` in the network.",
            found.tool,
        )
        return Registries(found.tool, pip_proxies=found.pip_proxies)

    with ThreadPoolExecutor(len(_TOOLS)) as threads:
        found, *others = threads.map(read, _TOOLS.values(), map(Registries, _TOOLS))
    for_uv = Registries("uv", pip_indexes=found.pip_indexes, is_pip_default=found.is_pip_default)
    for other in (read(add_uv, for_uv), *others):
        found.update(other)
    for message in found.failures.values():
        logger.warning("%s Rooms get no registry for it.", message)
    return found
