"""Tells a registry's own paths from the rest of its host. No I/O.

A host such as a company's GitLab also serves code, settings and other people's pages. A login that
is good for all of that is lent only for the registry, and only the registry's redirects count.
"""

import re
from urllib.parse import unquote

from sandroom.api.rules import Rule, is_plain_path
from sandroom.api.specs import Secret
from sandroom.network.policy import Destination

# Publishing a package would be a way to send data out.
READ_METHODS = frozenset({"GET", "HEAD"})
# The last part of a tool's URL, where that is an index whose files lie beside it.
_PYTHON_INDEX = r"/(?:\+?simple|[^/]*\.html?)$"
_INDEXES = {"pip": _PYTHON_INDEX, "uv": _PYTHON_INDEX, "cargo": "/index$"}
# No npm package's name begins with one of these. The account's tokens and profile are under `/-/`.
_NPM_PACKAGE = "(?![-_./%;])"
# For servers that keep files elsewhere: what their registry's path has, and where the files are.
_FILES_ELSEWHERE = {
    r"/api/v4/.*packages/npm$": r"(?:/[^/]+)?/api/v4/projects/\d+/packages/npm/",  # GitLab
    r"/_packaging/": r"(?:/[^/]+){0,3}/_packaging/[^/]+/(?i:pypi|npm|cargo)/",  # Azure Artifacts
    r"/\+simple$": r"(?:/[^/]+){2,3}/\+[ef]/",  # devpi
    r"^/pypi/.+/simple$": "/pulp/content/",  # Pulp
}
_NPM_FILES_ELSEWHERE = {r"^/[^/]+$": "/download/@"}  # GitHub Packages


def _decoded(path: str) -> str:
    """Leaves an encoded slash as it is, since a server does not take it for a separator."""
    return unquote(re.sub("%2[fF]", "%252F", path))


class RegistryPaths(Rule, frozen=True):
    """Permits reading those paths whose start matches `pattern`."""

    pattern: str = ""

    def permits(self, method: str, path: str) -> bool:
        is_read = method in READ_METHODS and is_plain_path(path)
        return is_read and bool(re.match(self.pattern, _decoded(path)))


def registry_paths(tool: str, to: Destination, path: str) -> RegistryPaths:
    """Gives the paths of the registry that a tool's settings name with that path."""
    path, is_npm = _decoded(path).rstrip("/"), tool == "npm"
    root = re.sub(_INDEXES.get(tool, "$"), "", path)
    patterns = [f"{re.escape(root)}(?:$|/{_NPM_PACKAGE if is_npm else ''})"]
    layouts = _FILES_ELSEWHERE | (_NPM_FILES_ELSEWHERE if is_npm else {})
    patterns += [files for index, files in layouts.items() if re.search(index, path)]
    return RegistryPaths(to.host, frozenset([to.port]), pattern="|".join(patterns))


class RegistryLogin(Secret, frozen=True):
    """A login of one of the host's tools."""

    paths: tuple[RegistryPaths, ...] = ()

    def rules(self) -> list[Rule]:
        return [*self.paths]
