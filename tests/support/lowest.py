"""An environment that has the lowest version of each dependency that pyproject.toml allows.

cd tests && ../.venv/bin/python -m support.lowest     # prints its Python, for use by hand
"""

import shutil
import site
import sys
from importlib.metadata import distributions
from pathlib import Path

from packaging.utils import canonicalize_name

from support import PROJECT
from support.extras import uv


def lowest_pins():
    """Resolves Sandroom's own dependencies to their lowest versions, and theirs to the newest."""
    options = ["--resolution=lowest-direct", "--only-binary=:all:", "--no-annotate", "--no-header"]
    wanted = ["pyproject.toml", "--extra=cluster", "--python", sys.executable]
    return uv("pip", "compile", *wanted, *options, cwd=PROJECT).split()


def lowest_environment(venv):
    """Returns its Python.

    Only what differs is installed. All else comes from this process's environment, with its
    bytecode: Sandroom itself, the tools of the tests, and most indirect dependencies.
    """
    here = {f"{canonicalize_name(each.name)}=={each.version}" for each in distributions()}
    shutil.rmtree(venv, ignore_errors=True)
    uv("venv", "--python", sys.executable, venv)
    uv("pip", "install", "--python", venv, "--no-deps", *set(lowest_pins()) - here)
    (packages,) = venv.glob("lib/python*/site-packages")
    (packages / "rest.pth").write_text(
        f"import site; site.addsitedir({site.getsitepackages()[0]!r})"
    )
    (tools := Path(sys.prefix, "sandroom-tools")).mkdir(exist_ok=True)
    (venv / tools.name).symlink_to(tools)  # so that the tests download nothing again
    return venv / "bin/python"


if __name__ == "__main__":
    print(lowest_environment(Path(sys.prefix, "lowest")))
