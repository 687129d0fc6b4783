"""Build hook: builds guest/ for every supported processor and for WebAssembly, with Zig.

It also gathers the scripts that the dashboard takes from elsewhere.
"""

import json
import platform
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

MACHINES = ("x86_64", "aarch64")
PROGRAMS = ("roomd", "launcher", "boot", "sudo", "ssh")
LIBRARIES = {"reseed.node": "reseed/reseed.c", "fork.so": "fork/fork.c"}
FLAGS = ("-std=c11", "-D_GNU_SOURCE", "-Os", "-s", "-Wall", "-Wextra", "-Werror")
ADDON_FLAGS = ("-shared", "-fPIC", "-nostdlib", "-fno-stack-protector")


def zig_cc(machine: str, *arguments: str | Path, source: str = "") -> str:
    command = [sys.executable, "-m", "ziglang", "cc", "-target", f"{machine}-linux-musl"]
    return subprocess.run(
        [*command, *arguments], input=source, stdout=subprocess.PIPE, text=True, check=True
    ).stdout


def syscall_numbers(machine: str) -> dict[str, int]:
    """Reads the numbers from the kernel's headers, so that the seccomp allow-list can use names."""
    text = zig_cc(machine, "-E", "-dM", "-x", "c", "-", source="#include <asm/unistd.h>\n")
    macros = dict(re.findall(r"#define (__NR\w+) (\w+)$", text, re.MULTILINE))
    return {
        name.removeprefix("__NR_"): int(macros.get(value, value))
        for name, value in sorted(macros.items())
        if name.startswith("__NR_") and macros.get(value, value).isdigit()
    }


def build_for(machine: str, guest: Path, built: Path) -> None:
    (built / machine).mkdir()
    (built / machine / "syscalls.json").write_text(json.dumps(syscall_numbers(machine)))
    for program in PROGRAMS:
        sources = sorted((guest / program).glob("*.c"))
        zig_cc(machine, *FLAGS, "-static", *sources, "-o", built / machine / program)
    for library, source in LIBRARIES.items():
        zig_cc(machine, *FLAGS, *ADDON_FLAGS, guest / source, "-o", built / machine / library)


def copy_client(source: Path, target: Path) -> None:
    """Copies the npm package's RPC client, for the dashboard to use."""
    shutil.copytree(source / "client", target / "client")
    for name in ("bytes.js", "call_key.js", "checks.js", "errors.js", "tagged.js"):
        shutil.copy(source / name, target)


def files_in(*folders: Path) -> list[Path]:
    paths = [path for folder in folders for path in folder.rglob("*")]
    return [path for path in paths if path.is_file() and path.suffix != ".pyc"]


class GuestHook(BuildHookInterface):
    def dependencies(self) -> list[str]:
        """A checkout bundles JavaScript with npm, which rattler installs where there is none."""
        is_checkout = not Path(self.root, "PKG-INFO").exists()
        has_npm = shutil.which("node") and shutil.which("npm")
        return ["py-rattler>=0.26"] if is_checkout and not has_npm else []

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        guest = root / "guest"
        sys.path.insert(0, str(guest))
        sys.dont_write_bytecode = True
        import ipython_bundle
        import xterm
        from build_cache import build_once
        from isolate.build import guest as isolate
        from isolate.build import packages, quickjs

        terminal = xterm.fetch(guest / "vendor")
        wheels = ipython_bundle.fetch(guest / "vendor")
        if self.target_name == "sdist":
            fetched = [quickjs.fetch(guest / "vendor"), packages.fetch(guest / "vendor"), *terminal]
            fetched += wheels
            build_data["artifacts"] += [f"guest/vendor/{path.name}" for path in fetched]
            return
        built = Path(self.root, "src/sandroom/_guest")
        shutil.rmtree(built, ignore_errors=True)
        shutil.copytree(
            guest / "python", built / "python", ignore=shutil.ignore_patterns("__pycache__")
        )
        for runner in ("node", "r"):
            shutil.copytree(guest / runner, built / runner)
        shutil.copy(guest / "isolate/released.txt", built)
        ipython_bundle.build(wheels, built / "python")
        xterm.build(terminal, built / "dashboard/xterm")
        copy_client(Path(self.root, "js/src"), built / "dashboard/sandroom")

        def compile_isolate(target: Path) -> None:
            isolate.build(quickjs.fetch(guest / "vendor"), target)

        # Zig takes a minute for its first build of a target, and a checkout runs only here.
        machines = [m for m in MACHINES if version != "editable" or m == platform.machine()]
        c_folders = [guest / name for name in (*PROGRAMS, "reseed")]
        c_sources = [root / "hatch_build.py", *files_in(*c_folders)]
        parts = [("isolate", files_in(guest / "isolate"), compile_isolate)]
        parts += [(name, c_sources, partial(build_for, name, guest)) for name in machines]
        with ThreadPoolExecutor() as workers:
            jobs = [
                workers.submit(build_once, name, root, sources, build)
                for name, sources, build in parts
            ]
        for job in jobs:
            shutil.copytree(job.result(), built, dirs_exist_ok=True)
        build_data["artifacts"].append("src/sandroom/_guest")
