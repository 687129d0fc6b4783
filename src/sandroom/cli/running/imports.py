"""Finds the source files beside a script that it imports, without running any of it.

The script is untrusted, and chooses the names. So only source code is taken, only from the script's
folder and below, through no symlink, and from no file that is hidden or named as a secret.
"""

import ast
import os
import posixpath
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from sandroom.api.errors import InvalidRequestError

JAVASCRIPT = (".js", ".mjs", ".cjs")
TYPESCRIPT = (".ts", ".mts", ".cts")
_SOURCES = (".py", *JAVASCRIPT, *TYPESCRIPT)
_ENDINGS = (".ts", ".js", ".json", "/index.ts", "/index.js")
_MAX_SIZE = 64 << 20
_SECRET_NAME = re.compile(r"(^|[/_.-])(secrets?|credentials?|passwords?|api_?keys?)([/_.-]|$)")
_COMMENT_LINE = re.compile(r"^[ \t]*(//|\*[ \t]).*", re.MULTILINE)
_RELATIVE_IMPORT = re.compile(
    r"""\b(?:from|import|require)\s*(?:\(\s*)?["'`](\.\.?(?:/[^"'`\n]{0,255})?)["'`]"""
)


def _parse(source: bytes) -> ast.Module:
    """A file that does not parse imports nothing. The room's Python will report its error."""
    with warnings.catch_warnings(), suppress(SyntaxError, ValueError, RecursionError, MemoryError):
        warnings.simplefilter("ignore")
        return ast.parse(source)
    return ast.Module([], [])


def _imported_by(node: ast.AST) -> list[str]:
    """The dotted names that a node may import. A relative one starts with its dots."""
    match node:
        case ast.Import(names=names):
            return [alias.name for alias in names]
        case ast.ImportFrom(module=module, names=names, level=level):
            base = "." * level + (f"{module}." if module else "")
            return [base + alias.name for alias in names]
        case ast.Call(
            func=ast.Attribute(attr="import_module") | ast.Name(id="import_module" | "__import__"),
            args=[ast.Constant(value=str(name)), *_],
        ):
            return [name]
    return []


class Imports:
    """Walks a script's imports. Paths are relative to its folder."""

    def __init__(self, script: Path, content: bytes, is_hidden: Callable[[str], object]) -> None:
        self.files: dict[str, bytes] = {}
        self.withheld: set[str] = set()  # imported, and not safe to hand over unasked
        self.needs_packages = False  # Python code imports what is neither here nor built in
        self._folder = Path(os.path.realpath(script.parent))
        self._is_hidden = is_hidden
        self._seen = {script.name}
        self._size = 0
        is_javascript = script.suffix.lower() in (*JAVASCRIPT, *TYPESCRIPT)
        find = self._javascript_imports if is_javascript else self._python_imports
        queue = [(script.name, content)]
        while queue:
            queue += [(name, self.files[name]) for name in find(*queue.pop()) if self._take(name)]

    def _is_file(self, name: str) -> bool:
        return os.path.isfile(self._folder / name)

    def _is_safe(self, name: str) -> bool:
        path = self._folder / name
        return (
            name.endswith(_SOURCES)
            and not any(part.startswith(".") for part in name.split("/"))
            and not _SECRET_NAME.search(name.lower())
            and not self._is_hidden(name)
            and path.resolve() == path
        )

    def _take(self, name: str) -> bool:
        if name in self._seen:
            return False
        self._seen.add(name)
        if not self._is_safe(name):
            self.withheld.add(name)
            return False
        self._size += (self._folder / name).stat().st_size
        if self._size > _MAX_SIZE:
            raise InvalidRequestError("The script imports over 64 MiB.", "Use --mount.")
        self.files[name] = (self._folder / name).read_bytes()
        return True

    def _javascript_imports(self, importer: str, source: bytes) -> Iterator[str]:
        text = _COMMENT_LINE.sub("", source.decode(errors="replace").replace("\r", "\n"))
        for specifier in _RELATIVE_IMPORT.findall(text):
            path = posixpath.join(posixpath.dirname(importer), specifier.rstrip("/"))
            as_typescript = re.sub(r"\.([cm]?)js$", r".\1ts", path)
            choices = (path, as_typescript, *(path + ending for ending in _ENDINGS))
            if found := next(filter(self._is_file, map(posixpath.normpath, choices)), None):
                yield found

    def _python_imports(self, importer: str, source: bytes) -> Iterator[str]:
        tree = _parse(source)
        for node in ast.walk(tree):
            for name in _imported_by(node):
                yield from self._module_files(importer, name)
        for name in (name for statement in tree.body for name in _imported_by(statement)):
            top = name.partition(".")[0]
            is_here = self._is_file(f"{top}.py") or os.path.isdir(self._folder / top)
            self.needs_packages |= not (is_here or top in sys.stdlib_module_names or top == "pip")

    def _module_files(self, importer: str, name: str) -> Iterator[str]:
        """Yields the file of each package on the way to a module, and the module's own."""
        level, parts = len(name) - len(name.lstrip(".")), name.lstrip(".").split(".")
        package = importer.split("/")[:-1]
        if level > len(package) or not all(part.isidentifier() or part == "*" for part in parts):
            return
        folder = "".join(f"{part}/" for part in package[: len(package) - level + 1] if level)
        for part in parts:
            if part == "*":  # `__all__` can name any module of the package
                modules = (self._folder / folder).glob("*.py")
                yield from filter(self._is_file, (folder + path.name for path in modules))
            elif self._is_file(f"{folder}{part}/__init__.py"):
                yield f"{folder}{part}/__init__.py"
            elif self._is_file(f"{folder}{part}.py"):
                yield f"{folder}{part}.py"
                return
            folder += f"{part}/"
