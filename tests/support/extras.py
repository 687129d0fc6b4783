"""Runs a framework in a virtual environment of its own, with no network and no variables."""

import os
import re
import site
import sys
from xml.etree import ElementTree

import pytest
from uv import find_uv_bin

import sandroom
from support import PROGRAMS, PROJECT, must


class WithExtra:
    """Sandroom itself is this process's, so that nothing is built again."""

    def __init__(self, folder, extra, *more):
        if os.getuid():
            pytest.skip("only root can take the network away and keep the rooms' ids")
        self.folder, self.python = folder, folder / "venv/bin/python"
        uv = [find_uv_bin(), "--quiet", "--no-python-downloads"]
        must(*uv, "venv", "--python", sys.executable, folder / "venv")
        wanted = ["-r", "pyproject.toml", "--extra", extra, "-c", "constraints.txt", *more]
        must(*uv, "pip", "install", "--python", self.python, *wanted, cwd=PROJECT)
        (packages,) = folder.glob("venv/lib/*/site-packages")
        (packages / "ours.pth").write_text(
            f"import site; site.addsitedir({site.getsitepackages()[0]!r})"
        )
        sandroom.Room().close()  # fetches what the machine lacks, while there is a network

    def run(self, *arguments):
        env = {name: os.environ[name] for name in ("PATH", "SANDROOM_HOME")}
        env |= {"HOME": str(self.folder), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        return must("unshare", "--net", self.python, *arguments, cwd=self.folder, env=env)

    def run_example(self, word):
        """The one in the manual that has the word."""
        blocks = re.findall(r"```py\n(.*?)```", (PROJECT / "docs/frameworks.md").read_text(), re.S)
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
