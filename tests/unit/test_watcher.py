"""How the watcher reads /proc, and which processes it chooses to kill."""

from hypothesis import given
from hypothesis import strategies as st

from sandroom.linux.watcher import memory, processes, shared_memory


@given(st.dictionaries(st.integers(1), st.integers(1, 1000)), st.integers(1, 3000))
def test_no_more_processes_are_killed_than_the_excess_needs(sizes, excess):
    victims = memory.choose_victims(sizes, excess)
    freed = [sizes[pid] for pid in victims]
    assert freed == sorted(sizes.values(), reverse=True)[: len(victims)]
    assert sum(freed[:-1]) < excess
    assert sum(freed) >= excess or len(victims) == len(sizes)


@given(st.binary(max_size=15))
def test_a_process_cannot_forge_its_figures_with_its_name(tmp_path_factory, name):
    folder = tmp_path_factory.getbasetemp()
    fields = " ".join(map(str, range(4, 53))).encode()  # each holds its number in proc(5)
    (folder / "stat").write_bytes(b"7 (" + name + b") R " + fields)
    stat = processes.Stat(str(folder))
    assert (stat.state, stat.parent, stat.started) == (b"R", 4, 22)
    assert (stat.page_faults, stat.cpu_ticks) == (10 + 11 + 12 + 13, 14 + 15 + 16 + 17)


@given(st.binary(max_size=20), st.integers(1, 1 << 30), st.integers(0, 1 << 30), st.booleans())
def test_a_mapping_is_shared_memory_by_its_device_and_not_by_its_name(
    name, size, offset, is_shared
):
    column = shared_memory._DEVICE_COLUMN
    line = b"%x-%x rw-s %08x" % (4096, 4096 + size, offset) + (column if is_shared else b" fe:01 ")
    parsed = shared_memory._parse_mapping(line + b"42   /memfd:" + name + column)
    assert parsed == ((42, offset + size) if is_shared else None)
