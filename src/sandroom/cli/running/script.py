"""The script of `sandroom run`, with the files and packages that it needs."""

import codecs
import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sandroom.api.errors import InvalidRequestError
from sandroom.api.specs import WORKSPACE
from sandroom.cli.console import some_of, tell
from sandroom.cli.guards.path_rules import rules_for
from sandroom.cli.running.imports import JAVASCRIPT, TYPESCRIPT, Imports
from sandroom.images.bare_root import NODE_RUNNER
from sandroom.sdk.handles.room import Room
from sandroom.sdk.host_paths import host_errors
from sandroom.sdk.policy import Policy

if TYPE_CHECKING:
    from sandroom.cli.running.requirements import Metadata

_INTERPRETERS = {".py": "python", ".sh": "bash", ".bash": "bash"}
_INTERPRETERS |= dict.fromkeys((*JAVASCRIPT, *TYPESCRIPT), "node")
_COMMENT_WITH_CR = re.compile(rb"^[ \t]*#[ -~]*\r+[^\r\n]", re.MULTILINE)
_PYTHON_SHEBANG = re.compile(rb"#!.*\b(python[0-9.]*|(uv) run)\b")
_PRINT_VERSION = "import sys; print(*sys.version_info[:3], sep='.')"


def _is_shell(path: Path, text: bytes) -> bool:
    interpreter = _INTERPRETERS.get(path.suffix.lower())
    return interpreter == "bash" or (not interpreter and text.startswith(b"#!"))


def _script_command(path: Path, content: bytes) -> tuple[list[str], bytes]:
    """Gives the command that runs a script, and the script with LF line ends and no BOM."""
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise InvalidRequestError(f"{path.name} is not UTF-8.", "Save it as UTF-8.")
    text = content.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")
    # Among LF line ends, a CR is data. With CR line ends, an editor may have added one last LF.
    if b"\n" not in text.rstrip(b"\n"):
        text = text.replace(b"\r", b"\n")
    elif _is_shell(path, text) and (comment := _COMMENT_WITH_CR.search(text)):
        line = text.count(b"\n", 0, comment.start()) + 1
        raise InvalidRequestError(
            f"{path.name} mixes CR and LF line ends, so the comment on line {line} hides code.",
            "Save it with LF line ends.",
        )
    if path.suffix.lower() in _INTERPRETERS:
        return [_INTERPRETERS[path.suffix.lower()], f"./{path.name}"], text
    if text.startswith(b"#!") or content.startswith(b"\x7fELF"):
        return [f"./{path.name}"], text if text.startswith(b"#!") else content
    raise InvalidRequestError(
        f"{path.name} is not a .py, .sh, .js or .ts file, and has no #! line.",
        f"Name its program: sandroom exec --file {shlex.quote(str(path))} -- PROGRAM ...",
    )


class Script:
    def __init__(self, path: Path, policy: Policy, flags: dict[str, Any]) -> None:
        self.path, self._policy, self._flags = path, policy, flags
        self.modules: dict[str, bytes] = {}  # by their paths from the script's folder
        self._metadata: Metadata | None = None
        self._needs_packages = False
        with host_errors():
            self._argv, self.content = _script_command(path, path.read_bytes())
        self._is_python = self._argv[0] == "python" or bool(_PYTHON_SHEBANG.match(self.content))
        if self._is_python or self._argv[0] == "node":
            self._find_imports()

    def _find_imports(self) -> None:
        folder = self.path.parent
        hidden = rules_for(self._policy, folder.resolve()).hidden
        with host_errors():
            found = Imports(self.path, self.content, hidden.part)
        self.modules, self._needs_packages = found.files, found.needs_packages
        passed = [text.rpartition("=")[2] for text in self._flags["module"]]
        passed = [*map(os.path.abspath, (*passed, *self._flags["file"]))]
        withheld = [
            name
            for name in sorted(found.withheld)
            if not any(map(Path(os.path.abspath(folder / name)).is_relative_to, passed))
        ]
        if withheld:
            tell(
                f"imported, but not copied in: {some_of(withheld)}; "
                "if the script may read it: --file PATH, or --module PATH for an isolate"
            )

    def _requirements_files(self) -> list[Path]:
        """The one beside the script counts only where the script could not run without it."""
        if self._flags["requirements"]:
            return [*map(Path, self._flags["requirements"])]
        beside = self.path.with_name("requirements.txt")
        has_source = any(map(self._policy.options.get, ("packages", "image", "snapshot", "mounts")))
        if has_source or self._flags["room"] or self._metadata or not self._needs_packages:
            return []
        return [beside] if beside.is_file() and not beside.is_symlink() else []

    def add_packages(self) -> None:
        """Adds what the script's metadata and the requirements files name to the policy."""
        has_block = self._is_python and b"# /// script" in self.content
        if not (has_block or self._requirements_files()):
            return
        from sandroom.cli.running import requirements

        if has_block:
            self._metadata = requirements.read_metadata(self.path.name, self.content)
        packages = list(self._metadata.dependencies) if self._metadata else []
        for file in self._requirements_files():
            packages += requirements.read_requirements(file)
        if packages and self._flags["room"]:
            tell(f"not installed, since the room is open already: {some_of(packages)}")
        options = self._policy.options
        if packages and isinstance(image := options.get("image"), str):  # with its own Python
            from sandroom.sdk.image.recipe import Image

            options["image"] = Image(image).pip(*packages)
        else:
            options["packages"] = [*(options.get("packages") or ()), *packages]

    def _check_python(self, room: Room) -> None:
        if not (self._metadata and self._metadata.requires_python):
            return
        from sandroom.cli.running.requirements import check_python

        version = room.exec(["python3", "-ISc", _PRINT_VERSION]).stdout.strip()
        if not re.fullmatch(r"\d{1,3}(\.\d{1,3}){2}", version):
            raise InvalidRequestError(f"{self.path.name} requires Python, and the room has none.")
        check_python(self.path.name, self._metadata, version)

    def install(self, room: Room, arguments: Sequence[str]) -> list[str]:
        """Copies the script and its modules into a Linux room, and gives the command to run."""
        self._check_python(room)
        mounted = tuple(f"{mount.target}/" for mount in self._policy.options.get("mounts") or ())
        for name, content in self.modules.items():
            if not f"{WORKSPACE}/{name}".startswith(mounted):  # a mount's own files stay
                room.write_file(name, content)
        room.write_file(self.path.name, self.content, mode=0o755)
        program, *rest = self._argv
        if program == "node" and (self.modules or self.path.suffix.lower() in TYPESCRIPT):
            rest = ["--import", f"{NODE_RUNNER}/register.mjs", *rest]
        elif not rest and (shebang := _PYTHON_SHEBANG.match(self.content)) and shebang[2]:
            program, rest = "python", [program]  # uv's work has been done
        return [program, *rest, *arguments]
