"""A room's apt chooses the versions that the host's would."""

import os
import re

import pytest
from support import must, need

from sandroom.linux.host.apt_pins import pins_for_room

PIN = (
    "# CANARY\nExplanation: CANARY\n CANARY\nPackage: a\n b*\nPin: release a={}\nPin-Priority: 9\n"
)


def write(root, files):
    for name, text in files.items():
        (root / name.lstrip("/")).parent.mkdir(parents=True, exist_ok=True)
        (root / name.lstrip("/")).write_text(text)


def candidate(root):
    """Asks apt itself, in a root of its own, about a package that two releases have."""
    lists = "var/lib/apt/lists/apt.test_dists"
    files = {
        "config": f'Dir "{root}/";\nAPT::Architecture "amd64";\nDir::State::status "status";\n'
    }
    files["etc/apt/sources.list"] = files["var/lib/apt/status"] = ""
    for version, suite in enumerate(("stable", "unstable"), 1):
        files["etc/apt/sources.list"] += f"deb [trusted=yes] http://apt.test {suite} main\n"
        files[f"{lists}_{suite}_Release"] = f"Suite: {suite}\n"
        package = f"Package: bee\nVersion: {version}\nArchitecture: all\n"
        files[f"{lists}_{suite}_main_binary-amd64_Packages"] = package
    write(root, files)
    env = os.environ | {"APT_CONFIG": str(root / "config"), "LC_ALL": "C"}
    return re.search(r"Candidate: (\d)", must("apt-cache", "policy", "bee", env=env))[1]


@pytest.mark.parametrize(
    ("files", "version"),
    [
        ({"preferences": PIN.format("unstable")}, "1"),
        ({"preferences.d/a.pref": f"{PIN.format('other')}\n{PIN.format('unstable')}"}, "1"),
        ({"apt.conf.d/99": 'APT { Default-Release "stable"; };\nSecret "CANARY";\n'}, "1"),
        ({"preferences.d/a.bak": "CANARY", "apt.conf": '// APT::Default-Release "stable";'}, "2"),
    ],
)
def test_pins_hold_in_a_room(tmp_path, files, version):
    need("apt-cache")
    write(tmp_path / "host/etc/apt", files)
    given = pins_for_room(tmp_path / "host/etc/apt")
    write(tmp_path / "room", given)
    assert "CANARY" not in str(given)
    assert candidate(tmp_path / "room") == candidate(tmp_path / "host") == version
