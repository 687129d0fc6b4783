"""roomd as a program: its frame parser under sanitizers, and the size of its variables."""

import subprocess

from support import PROGRAMS, PROJECT, must, need

from sandroom.linux.programs import guest_file
from sandroom.protocol import frames


def test_roomds_frame_parser_under_sanitizers(tmp_path):
    need("cc")
    roomd = PROJECT / "guest/roomd"
    flags = ["-Wall", "-Wextra", "-Werror", "-fsanitize=address,undefined", "-fno-sanitize-recover"]
    sources = [PROGRAMS / "wire_fuzz.c", roomd / "wire.c"]
    must("cc", *flags, "-I", roomd, *sources, "-o", tmp_path / "fuzz")
    payload = frames.spawn_payload(["echo", "", "hi"], {"A": "b"}, "/tmp", (1, 2))
    done = subprocess.run(
        [tmp_path / "fuzz"], input=frames.encode(1, frames.SPAWN, payload), stdout=-1
    )
    accepted, refused = map(int, done.stdout.split())
    assert done.returncode == 0 and accepted > 1000 and refused > 1000


def test_roomds_variables_stay_small_since_gvisor_copies_them_for_each_command():
    need("size")
    _, initialized, zeroed, *_ = must("size", guest_file("roomd")).splitlines()[1].split()
    assert int(initialized) + int(zeroed) < 1 << 20
