"""macOS and Windows, as far as a process on Linux can stand in for them."""

import os
import sys

import pytest
from support import PROGRAMS, run

from sandroom.linux.tree import Tree
from sandroom.sdk.transport.transfer import _Twins


@pytest.mark.parametrize("platform", ["darwin", "win32"])
def test_isolates_and_the_client_work_and_the_rest_says_what_to_do(platform, served, tmp_path):
    (home := tmp_path / "home").mkdir()
    os.makedirs(compiled := f"{served.home}/guests", exist_ok=True)  # compiling takes seconds
    (home / "guests").symlink_to(compiled)
    done = run(
        *(sys.executable, PROGRAMS / "pretend.py", platform, PROGRAMS / "other_system_checks.py"),
        *(served.url, served.token()),
        input="typed\n",
        cwd=tmp_path,
        env=os.environ | {"SANDROOM_HOME": str(home)},
    )
    assert done.stdout == "passed\n" and not done.stderr, done.stderr


def test_names_that_the_hosts_disk_takes_for_one_are_found(tmp_path):
    """A hard link stands in for a disk that ignores case and the form of accents."""
    for name in ("Caf\xe9", "README", "readme"):
        (tmp_path / name).touch()
    (tmp_path / "cafe\u0301").hardlink_to(tmp_path / "Caf\xe9")
    twins = _Twins(Tree(tmp_path))
    found = map(twins.saved_as, ["Caf\xe9", "README", "readme", "cafe\u0301"])
    assert list(found) == [None, None, None, "Caf\xe9"]
