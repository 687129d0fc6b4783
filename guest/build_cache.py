"""Keeps what Zig compiled, so that installing the same sources again compiles nothing.

Zig's own cache does not help there. Its keys hold the path of Zig itself, and an installer puts
Zig in a new temporary folder for each build.
"""

import ast
import hashlib
import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from importlib.metadata import version
from pathlib import Path

_COMPILERS = ("ziglang", "wasmtime")


def _cache_folder() -> Path:
    """It is inside Zig's cache, so ZIG_GLOBAL_CACHE_DIR moves both."""
    settings = subprocess.check_output([sys.executable, "-m", "ziglang", "env"], text=True)
    (quoted,) = re.findall(r'\.global_cache_dir = (".*"),$', settings, re.MULTILINE)
    return Path(ast.literal_eval(f"b{quoted}").decode(), "sandroom")


def _key(root: Path, sources: Iterable[Path]) -> str:
    digests = {
        str(path.relative_to(root)): hashlib.sha256(path.read_bytes()).hexdigest()
        for path in sources
    }
    inputs = [[version(name) for name in _COMPILERS], digests]
    return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()


def build_once(
    name: str, root: Path, sources: Iterable[Path], build: Callable[[Path], None]
) -> Path:
    """Gives the folder that `build` filled, now or in an earlier call with the same inputs.

    `sources` are all the files under `root` that the result depends on, build scripts included.
    """
    result = _cache_folder() / f"{name}-{_key(root, sources)}"
    if result.exists():
        return result
    result.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=result.parent) as scratch:
        partial = Path(scratch, name)
        partial.mkdir()
        build(partial)
        try:
            partial.rename(result)
        except OSError:
            if not result.exists():  # otherwise another build of the same sources was quicker
                raise
    return result
