"""The manual's table of what each wall can do agrees with the walls' `Capabilities`."""

from pathlib import Path

import pytest
from msgspec.structs import replace

from sandroom.walls.capabilities import Capabilities
from sandroom.walls.catalog import WALLS

PAGE = Path(__file__).parents[2] / "docs/reference/walls.md"


def documented() -> dict[str, dict[str, str]]:
    """Returns the table's cells, by wall and then by row."""
    table = PAGE.read_text().split("## What each wall can do\n\n")[1].split("\n\n")[0]
    header, _, *rows = (line.split("|")[1:-1] for line in table.splitlines())
    return {
        wall.strip(" `"): {row[0].strip(): row[column].strip() for row in rows}
        for column, wall in enumerate(header[1:], start=1)
    }


def wrong_rows(wall: Capabilities) -> list[str]:
    expected = {
        "A snapshot or fork has": ", ".join(wall.captures),
        "`sleep(to_disk=True)`": "files and memory" if wall.sleeps_on_disk else "files only",
        "Writable mounts": "yes" if wall.writable_mounts else "refused: use `copy_on_write`",
        "[Volumes, binds and tmpfs](volumes.md)": "yes" if wall.has_volumes else "no",
        "[Networks between services](compose.md#networks)": (
            "yes" if wall.private_networks else "no"
        ),
        "Sockets and FIFOs in a mount reach the host": "yes" if wall.shares_kernel else "no",
    }
    cells = documented()[wall.name]
    return [row for row, text in expected.items() if cells[row] != text]


def test_the_table_has_each_linux_wall_and_says_what_it_declares():
    linux_walls = [wall for wall in WALLS.values() if wall.runs_programs]
    found = {name: wrong_rows(WALLS[name]) for name in documented()}
    assert found == {wall.name: [] for wall in linux_walls}


@pytest.mark.parametrize(
    "change",
    [
        {"captures": ("files", "variables")},
        {"sleeps_on_disk": True},
        {"writable_mounts": False},
        {"own_kernel": True},
        {"private_networks": False},
        {"has_volumes": False},
    ],
)
def test_a_changed_capability_is_noticed(change):
    assert len(wrong_rows(replace(WALLS["container"], **change))) == 1
