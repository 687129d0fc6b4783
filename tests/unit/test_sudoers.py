"""Whom an image's sudoers lets become root."""

import random

import pytest

from sandroom.rooms import sudoers

PASSWD = "root:x:0:0::/:\napp:x:500:600::/:\nadmin:x:501:601::/:\nwww:x:33:33::/:\n"
GROUP = "app:x:600:\nsudo:x:27:www,app\n"
SHADOW = "root:*:1\napp:!:1\nadmin:$y$made-up:1\n"  # only admin has a password
STOCK = "Defaults env_reset\nroot ALL=(ALL:ALL) ALL\n%sudo\tALL=(ALL:ALL) ALL\n"
FREE = "ALL=(ALL) NOPASSWD:ALL"


def rights(text):
    lines = [line for line in sudoers.lines_of(text) if isinstance(line, str)]
    return sudoers.rights(lines, sudoers.accounts(PASSWD, GROUP, SHADOW))


@pytest.mark.parametrize(
    ("text", "uids", "partial"),
    [
        (STOCK, [], []),
        (f"{STOCK}app {FREE}", [500], []),
        (f"app {FREE}\n{STOCK}", [], []),  # the later rule asks for a password that app lacks
        (f"# app {FREE}\napp2 {FREE}\nap {FREE}", [], []),
        ("app  ALL = (root : ALL) SETENV: NOPASSWD: \\\n ALL # why", [500], []),
        ("#500 ALL=NOPASSWD:ALL", [500], []),
        (f"%sudo {FREE}", [500, 33], []),
        (f"%app {FREE}\n%#27 {FREE}", [500, 33], []),
        (f"ALL, !www {FREE}", [500, 501], []),
        (f"User_Alias A = www : B = A, admin\nB {FREE}", [501, 33], []),
        (f"User_Alias A = ALL, !app\nA {FREE}", [501, 33], []),
        (f"app {FREE}\napp ALL=NOPASSWD: /bin/ls", [500], []),
        ("app ALL=(ALL) NOPASSWD: /usr/bin/apt-get", [], ["app"]),
        ("app ALL=(www) NOPASSWD: ALL", [], ["app"]),
        ("app ALL=(ALL, !root) NOPASSWD: ALL", [], ["app"]),
        ("app elsewhere=(ALL) NOPASSWD: ALL", [], ["app"]),
        (f"app {FREE}, !/bin/cat", [], ["app"]),
        (f"app {FREE}\napp ALL=NOPASSWD: !/bin/cat", [], ["app"]),
        ("admin ALL=(ALL) ALL", [], ["admin"]),
        (f"{STOCK}Defaults:app !authenticate", [], ["app", "www"]),
        ("Defaults targetpw\napp ALL=(ALL) ALL", [], []),
    ],
)
def test_rights(text, uids, partial):
    found = rights(text)
    assert (found.uids, list(found.partial)) == (uids, partial)


def test_includes():
    assert list(sudoers.lines_of('#includedir /etc/d\n@include "a b"\n# include this')) == [
        sudoers.Include("/etc/d", True),
        sudoers.Include("a b", False),
    ]
    assert list(filter(sudoers.is_included, ["app", "app.bak", "app~"])) == ["app"]


def test_nothing_but_a_rule_for_everything_without_a_password_gives_root():
    chance, granted = random.Random(1), 0
    noise = ["", "", "", "", " ", "\n", "\\\n", "#", "!", ",", ":", "(", "/bin/ls", "PASSWD:", "\0"]
    for _ in range(2000):
        words = ("app", " ", "ALL", "=", "(ALL)", "NOPASSWD:", "ALL")
        text = "".join(word + chance.choice(noise) * chance.randrange(2) for word in words)
        if uids := rights(text).uids:
            granted += 1
            rule = "".join(text.replace("\\\n", "").partition("#")[0].split())
            assert uids == [500] and "ALL=(ALL)NOPASSWD:ALL" in rule, text
    assert granted > 20
