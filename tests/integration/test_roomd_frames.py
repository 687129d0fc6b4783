"""roomd's frame parser, compiled with sanitizers and fed random bytes."""

import subprocess

from support import PROGRAMS, PROJECT, must, need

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
