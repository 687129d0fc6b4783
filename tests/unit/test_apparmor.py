"""When AppArmor gets the blame. tests/system/debian loads the profile into a real kernel."""

from pathlib import Path

import pytest

from sandroom.linux.host import apparmor
from sandroom.linux.programs import guest_file

NONE, ALL, SOME = "0000000000000000", "000001ffffffffff", "00000000a80425fb"


@pytest.mark.parametrize(
    ("restriction", "label", "capabilities", "blamed"),
    [
        (None, None, NONE, None),
        (None, "unconfined", NONE, None),
        ("0", "unconfined", NONE, None),
        ("1", "unconfined", NONE, "restricts user namespaces"),
        ("1", "unconfined", SOME, "restricts user namespaces"),
        ("1", "unconfined", ALL, None),
        (None, "agent (enforce)", ALL, "the AppArmor profile agent."),
    ],
)
def test_the_profile_is_offered_only_where_it_could_help(
    tmp_path, restriction, label, capabilities, blamed
):
    files = {
        "sys/kernel/apparmor_restrict_unprivileged_userns": restriction,
        "self/attr/apparmor/current": label,
        "self/status": f"CapPrm:\t{ALL}\nCapEff:\t{capabilities}",
    }
    for name, text in files.items():
        if text:
            (path := tmp_path / "proc" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{text}\n")
    remedy = apparmor.remedy(tmp_path)
    if blamed:
        assert blamed in remedy and apparmor.attachment(guest_file("launcher").resolve()) in remedy
    else:
        assert remedy == ""


def test_an_installation_keeps_its_profile_across_pythons_and_shares_it_with_no_other():
    def file(venv, python):
        return apparmor.commands(Path(venv, "lib", python, "site-packages/launcher"))[1]

    assert file("/a", "python3.12") == file("/a", "python3.14t") != file("/b", "python3.12")


def test_nothing_in_a_path_is_read_as_a_pattern_or_by_the_shell():
    assert apparmor.attachment(Path("/a *'\n/é")) == r"/a\040\052\047\012/\303\251"
