"""The types that a user's type checker sees."""

import sys

from support import PROJECT, run


def test_sync_methods_keep_their_types(tmp_path):
    (tmp_path / "use.py").write_text(
        "from sandroom import Room\nroom = Room()\n"
        "reveal_type(room.exec('a').stdout)\nreveal_type(room.spawn('a').wait().ok)\n"
        "room.exec('a', timeot=1)\n"
    )
    # In the project's folder, mypy has the cache that checking the project left.
    printed = run(sys.executable, "-m", "mypy", tmp_path / "use.py", cwd=PROJECT).stdout
    assert 'str"' in printed and 'bool"' in printed and "timeot" in printed, printed
