"""`sandroom run` for a script in an isolate."""

import json
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from sandroom.api.errors import InvalidRequestError
from sandroom.cli.console import tell
from sandroom.cli.running.attach import report, write_all
from sandroom.cli.running.imports import JAVASCRIPT, TYPESCRIPT
from sandroom.sdk.handles.room import Room
from sandroom.sdk.policy import Policy
from sandroom.walls.catalog import WALLS, wall_for_language

_AS_MAIN = "globalThis.module = require.main = { exports: globalThis.exports = {} };"


def _modules(text: str, script: Path) -> dict[str, Path]:
    """Parses a `--module`. With no NAME, the script imports it by its name or relative path."""
    name, equals, path = text.partition("=")
    if equals:
        return {name: Path(path)}
    source = Path(os.path.abspath(text))
    steps = Path(os.path.relpath(source, script.parent)).parts
    nearby = "/".join(step for step in steps if step != "..")  # as the guest resolves it
    return dict.fromkeys([source.name, nearby.rpartition("node_modules/")[2] or "."], source)


def apply_flags(
    policy: Policy, script: Path, imported: Iterable[str], flags: dict[str, Any]
) -> None:
    """Chooses an isolate for JavaScript, unless a wall is named, and adds the isolate's flags."""
    options, is_javascript = policy.options, script.suffix.lower() in (*JAVASCRIPT, *TYPESCRIPT)
    if is_javascript:
        options.setdefault("wall", wall_for_language("javascript").name)
    for text in flags["module"]:
        options["modules"] = {**(options.get("modules") or {}), **_modules(text, script)}
    if flags["seed"] is not None:
        options["seed"] = flags["seed"]
    if flags["clock"] is not None:
        options["clock"] = flags["clock"]
        with suppress(ValueError):
            options["clock"] = float(flags["clock"])
    wall = WALLS.get(options.get("wall") or "")
    if wall is None or wall.runs_programs:
        return
    if not is_javascript:
        raise InvalidRequestError(
            f"An isolate cannot run {script.name}.", "It runs .js and .ts files."
        )
    if flags["user"]:
        raise InvalidRequestError("An isolate has one user.", "Add --wall container.")
    if options.get("clock") is None:
        options["clock"] = "real"
    if beside := {name: script.parent / name for name in imported}:
        options["modules"] = {**beside, **(options.get("modules") or {})}


def run_script(room: Room, script: Path, content: bytes, arguments: Sequence[str]) -> int:
    """Runs a script as a cell, with its output passed through. Gives the exit code."""
    try:
        code = content.decode()
    except UnicodeError:
        raise InvalidRequestError(f"{script.name} is not UTF-8.", "Save it as UTF-8.") from None
    argv = json.dumps([f"/workspace/{script.name}", *arguments])
    prelude = f"process.argv.push(...{argv});"
    if "module" in code:  # so that `require.main === module` holds, as under Node
        prelude += _AS_MAIN
    cell = room.run(prelude)
    if cell.ok:
        cell = room.run(
            f"{code}\n//# sourceURL={' '.join(script.name.splitlines())}",
            language="typescript" if script.suffix.lower() in TYPESCRIPT else None,
            on_stdout=lambda text: write_all(1, text.encode()),
            on_stderr=lambda text: write_all(2, text.encode()),
        )
    if cell.error:
        write_all(2, f"{cell.error.traceback}\n".encode(errors="replace"))
        if cell.error.message.startswith("Cannot find module"):
            tell("grant a file or a package's folder with --module, or use --wall container")
    longest = max(len(cell.stdout_bytes), len(cell.stderr_bytes))
    return report(cell, room.enforced, cut=cell.truncated and longest == room.enforced.output)
