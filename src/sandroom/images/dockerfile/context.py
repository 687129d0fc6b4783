"""The folder that a Dockerfile copies from, less what its .dockerignore leaves out."""

import fnmatch
import os
import posixpath
import re
from collections.abc import Sequence
from pathlib import Path

from sandroom.api.errors import InvalidRequestError
from sandroom.api.images import absolute
from sandroom.images.dockerfile.words import Malformed

_WILDCARD = re.compile(r"[*?[]")


def _matches(name: str, pattern: str) -> bool:
    pattern = re.sub(r"\\(.)", r"[\1]", pattern.replace("[^", "[!")).replace("[!]", "!")
    return fnmatch.fnmatchcase(name, pattern)


def covers(pattern: Sequence[str], path: Sequence[str]) -> bool:
    """Whether the pattern matches the path, or one of the folders that lead to it."""
    depths = [0]
    for part in pattern:
        if part == "**" and depths:
            depths = list(range(depths[0], len(path) + 1))
        else:
            depths = [d + 1 for d in depths if d < len(path) and _matches(path[d], part)]
    return any(depths)


def leads_to(pattern: Sequence[str], path: Sequence[str]) -> bool:
    """Whether the pattern covers the path, or could cover something in it."""
    for part, name in zip(pattern, path, strict=False):
        if part == "**":
            break
        if not _matches(name, part):
            return False
    return True


def has_wildcard(source: str) -> bool:
    return bool(_WILDCARD.search(source))


class IgnoreRules:
    """The rules of a .dockerignore. Calling it says whether a relative path is ignored."""

    def __init__(self, text: str) -> None:
        self._rules: list[tuple[bool, list[str]]] = []
        for line in text.splitlines():
            if line.startswith("#") or not line.strip():
                continue
            line = line.strip()
            pattern = absolute(line.removeprefix("!").strip())
            pattern = re.sub(r"/\*\*$", "/*", pattern)
            pattern = re.sub(r"/\*\*(?=[^/*])", "/**/*", pattern)
            self._rules.append((line.startswith("!"), pattern[1:].split("/")))
        self.is_empty = not self._rules
        self.has_exceptions = any(is_exception for is_exception, _ in self._rules)

    def __call__(self, name: str) -> bool:
        path = name.split("/")
        for is_exception, rule in reversed(self._rules):  # the last rule that matches decides
            if covers(rule, path):
                return not is_exception
        return False


class Context:
    """A build context."""

    def __init__(self, folder: Path, dockerfile: Path) -> None:
        self.root = Path(os.path.realpath(folder))
        os.scandir(folder).close()  # raises OSError unless it is a readable folder
        files = (Path(f"{dockerfile}.dockerignore"), folder / ".dockerignore")
        found = next(filter(Path.is_file, files), None)
        try:
            self._ignored = IgnoreRules(found.read_text(encoding="utf-8-sig") if found else "")
        except UnicodeError:
            raise InvalidRequestError(f"{found} is not UTF-8 text.", "Save it as UTF-8.") from None

    def _name(self, path: str | Path) -> str:
        return str(path).removeprefix(str(self.root)).lstrip("/")

    def is_ignored(self, path: str | Path) -> bool:
        """Whether the path is left out. An ignored folder is kept if anything in it is."""
        name = self._name(path)
        if not name or not self._ignored(name):
            return False
        if not self._ignored.has_exceptions or os.path.islink(path) or not os.path.isdir(path):
            return True
        return all(self.is_ignored(os.path.join(path, child)) for child in os.listdir(path))

    def _is_inside(self, path: Path) -> bool:
        real = Path(os.path.realpath(path))
        if not real.is_relative_to(self.root):
            raise Malformed(
                f"{self._name(path)} is a symlink that leads out of the context",
                "Copy the file into the context.",
            )
        # realpath gives up at a name that is too long for it, where the kernel goes on. So the two
        # must be seen to agree, and `real` to have no symlink left.
        try:
            is_resolved = path.samefile(real) and real == real.resolve(strict=True)
        except (OSError, RuntimeError):
            return False
        return is_resolved and not self.is_ignored(path) and not self.is_ignored(real)

    def find(self, source: str) -> list[Path]:
        """Returns the paths that a source of COPY or ADD matches."""
        if posixpath.normpath(source).split("/")[0] == "..":
            raise Malformed(f"{source} is outside the context", "Use a wider context.")
        paths = [self.root]
        for part in filter(None, absolute(source).split("/")):
            if has_wildcard(part):
                children = (child for p in paths if p.is_dir() for child in sorted(p.iterdir()))
                paths = [c for c in children if _matches(c.name, part) and not self.is_ignored(c)]
            else:
                paths = [path / part for path in paths]
            paths = list(filter(self._is_inside, paths))
        if not paths and not has_wildcard(source):
            raise self.not_found(source)
        return paths

    def not_found(self, source: str) -> Malformed:
        return Malformed(f"{source} is not in {self.root}", "Check the name, and .dockerignore.")
