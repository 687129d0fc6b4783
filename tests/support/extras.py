"""Runs the frameworks in a virtual environment of their own, with no network and no variables."""

import fcntl
import functools
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path
from xml.etree import ElementTree

import pytest
from uv import find_uv_bin

import sandroom
from support import PROGRAMS, PROJECT, must
from support.services import from_conda_forge

PYPROJECT = tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]
FRAMEWORKS = ("inspect", "deepagents", "harbor", "openai-agents", "mini-swe-agent")
# The pins of these hold only without the frameworks, which need older versions.
_HELD_BACK = ("boto3==", "websockets==")
# With a newer httpx, the resolver would take an alpha release of Harbor's supabase.
_FOR_TESTS = ("pytest", "langchain-tests", "httpx<0.29")


def uv(*arguments, **options):
    return must(find_uv_bin(), "--quiet", "--no-python-downloads", *arguments, **options)


def link_sandroom(venv):
    """Installs this source tree as an editable install would, without building it again."""
    (packages,) = venv.glob("lib/python*/site-packages")
    name, version = PYPROJECT["name"], PYPROJECT["version"]
    info = packages / f"{name}-{version}.dist-info"
    entry_points = "".join(
        f"[{group}]\n" + "".join(f"{key} = {value}\n" for key, value in entries.items())
        for group, entries in PYPROJECT["entry-points"].items()
    )
    files = {
        packages / "sandroom.pth": str(PROJECT / "src"),
        info / "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        info / "entry_points.txt": entry_points,
        venv / "bin/sandroom": '#!/bin/sh\nexec "${0%/*}/python" -P -m sandroom "$@"\n',
    }
    info.mkdir(exist_ok=True)
    for path, text in files.items():  # each is replaced whole, since another worker may read it
        (new := path.with_name(f"{path.name}.new")).write_text(text)
        new.chmod(0o755)
        new.replace(path)


@functools.cache
def frameworks():
    """The one environment that has every framework, which all workers and all runs share.

    Its Python is 3.12, as Harbor needs. Nothing is compiled ahead: the tests import a small part
    of it, and the first import of a module leaves its bytecode for the others.
    """
    venv = Path(sys.prefix, "frameworks")
    with open(f"{venv}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (venv / "bin/python").exists():
            python = from_conda_forge("python-3.12", "python=3.12") / "bin/python"
            uv("venv", "--relocatable", "--python", python, venv)
        pins = (PROJECT / "constraints.txt").read_text().splitlines()
        pins = "\n".join(pin for pin in pins if not pin.startswith(_HELD_BACK))
        wanted = ["-r", "pyproject.toml", *(f"--extra={name}" for name in FRAMEWORKS), *_FOR_TESTS]
        uv("pip", "install", "--python", venv, *wanted, "-c", "-", input=pins, cwd=PROJECT)
        link_sandroom(venv)
    return venv


class WithExtras:
    """Runs programs of that environment in `folder`, which is also their HOME.

    Each gets a network namespace of its own, with only a loopback.
    """

    def __init__(self, folder):
        if os.getuid():
            pytest.skip("only root can take the network away and keep the rooms' ids")
        self.folder, self.bin = folder, frameworks() / "bin"
        sandroom.Room().close()  # fetches what the machine lacks, while there is a network

    def _launch(self, arguments, program, env):
        variables = {
            "PATH": f"{self.bin}:{os.environ['PATH']}",
            "HOME": str(self.folder),
            "SANDROOM_HOME": os.environ["SANDROOM_HOME"],
            "SANDROOM_REGISTRY": os.environ["SANDROOM_REGISTRY"],  # never Docker Hub
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "LITELLM_LOCAL_MODEL_COST_MAP": "True",  # or its import tries to download one
        }
        offline = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
        command = [*offline, str(self.bin / program), *map(str, arguments)]
        return command, {"cwd": self.folder, "env": variables | (env or {})}

    def run(self, *arguments, program="python", env=None):
        """Returns the program's output. It must succeed."""
        command, options = self._launch(arguments, program, env)
        return must(*command, **options)

    def start(self, *arguments, program="python", env=None, **more):
        """Returns a Popen, whose pid is the program's own."""
        command, options = self._launch(arguments, program, env)
        return subprocess.Popen(command, **options, **more)

    def run_example(self, word):
        """The one in the manual that has the word."""
        blocks = re.findall(
            r"```py\n(.*?)```", (PROJECT / "docs/reference/frameworks.md").read_text(), re.S
        )
        (example,) = (block for block in blocks if word in block)
        return self.run("-c", example)

    def passed(self, file, *options):
        """The names of the checks in the file. One that fails or is skipped is an error."""
        report = self.folder / "report.xml"
        alone = ["--noconftest", "-c", os.devnull, "--rootdir", ".", "--tb=short", "-q"]
        self.run("-m", "pytest", PROGRAMS / file, *alone, "--junitxml", report, *options)
        cases = list(ElementTree.parse(report).iter("testcase"))
        assert not [case.get("name") for case in cases if case.find("skipped") is not None]
        return {case.get("name").partition("[")[0] for case in cases}
