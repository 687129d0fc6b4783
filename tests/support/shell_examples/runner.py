"""Runs the shell examples of one page in order, as one script, in a new folder."""

import os
import re
import shutil
import sys
from contextlib import ExitStack
from pathlib import Path

from support import PROJECT, must
from support.agents import make_repository
from support.manual import blocks
from support.server import NO_QEMU

# `start TEXT COMMAND...` leaves a command running, and waits until it has printed the text.
PRELUDE = """
set -ex
trap 'kill $(jobs -p) 2>/dev/null || true; wait' EXIT
start() {
    local log=$(mktemp -p "$LOGS")
    "${@:2}" >"$log" 2>&1 &
    { set +x; } 2>/dev/null
    until grep -q "$1" "$log"; do
        kill -0 $! || { cat "$log"; exit 1; }
        sleep 0.1
    done
    set -x
}
"""


def lines_of(page):
    text = "".join(blocks(page, "sh")).replace("\\\n", " ")
    return [re.sub(r"\s+# .*", "", line) for line in text.splitlines() if line]


class SetUps(dict):
    """The function that prepares each page's `Script`, by the page's path below docs/."""

    def __init__(self):
        super().__init__()
        self.families = {}

    def page(self, name, family=None):
        """Registers a set-up. A `family` sends the page to the worker that has what it installs."""

        def register(set_up):
            assert name not in self, f"{name} has two set-ups."
            self[name] = set_up
            if family:
                self.families[name] = family
            return set_up

        return register


class Script(ExitStack):
    """A page's examples, and the folder and variables with which they run."""

    def __init__(self, lines, request):
        super().__init__()
        self.fixture = request.getfixturevalue
        self.folder = make_repository(self.fixture("tmp_path") / "project")
        self.text = "\n".join(lines)
        self.env = {"LOGS": str(self.folder.parent), "SANDROOM_QEMU": NO_QEMU}
        self.env["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        self.prints = []  # what the output must hold
        shutil.copytree(PROJECT / "examples", self.folder / "examples")

    def write(self, name, text):
        (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(0o755 if text.startswith("#!") else 0o644)

    def replace(self, pattern, replacement):
        self.text, count = re.subn(pattern, replacement, self.text, flags=re.MULTILINE)
        assert count, f"The page no longer has {pattern!r}."

    def before(self, line):
        self.text = f"{line}\n{self.text}"

    def after(self, line):
        self.text = f"{self.text}\n{line}"

    def run(self):
        # Even under `set -e`, bash goes on if the first half of `a && b` fails.
        checked = "".join(f"{line}\ntest $? = 0\n" for line in self.text.splitlines())
        printed = must("bash", "-c", PRELUDE + checked, cwd=self.folder, env=os.environ | self.env)
        for text in self.prints:
            assert text in printed
