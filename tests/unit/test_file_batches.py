"""What a batch of files takes from a caller and from a room."""

import struct
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandroom.api.errors import FileError, InvalidRequestError
from sandroom.api.operations.transfers import BatchEntry, WriteFiles
from sandroom.rooms.features.file_batches import parse_contents
from sandroom.sdk.transport import batching


@given(st.lists(st.tuples(st.binary(max_size=4), st.booleans()), min_size=1, max_size=4))
def test_only_whole_files_are_taken_from_a_reply(files):
    sizes = [len(data) if is_whole else ~len(data) for data, is_whole in files]
    reply = b"".join(data for data, _ in files) + struct.pack(f"<{len(files)}i", *sizes)
    found = parse_contents(reply, ["/a"] * len(files))
    assert list(found.split()) == [data if is_whole else None for data, is_whole in files]


@given(st.binary(max_size=4), st.lists(st.integers(-4, 4), max_size=3))
def test_a_reply_is_refused_or_has_a_size_for_each_path(data, sizes):
    with suppress(FileError):
        found = parse_contents(data + struct.pack(f"<{len(sizes)}i", *sizes), ["/a", "/b"])
        assert len(found.sizes) == 2 and sum(filter(None, found.sizes)) == len(found.data)


@pytest.mark.parametrize(
    "fields",
    [{"size": 1}, {"target": "x"}, {"type": "symlink"}, {"type": "directory", "mode": 0o700}],
)
def test_an_entry_that_contradicts_itself_is_refused(fields):
    with pytest.raises(InvalidRequestError):
        WriteFiles(room="r", entries=[BatchEntry(path="a", **fields)]).check_entries()


def test_a_file_that_became_a_symlink_after_it_was_listed_is_not_read(tmp_path):
    (tmp_path / "canary").write_text("canary")
    (tmp_path / "link").symlink_to("canary")
    with pytest.raises(OSError, match="symbolic link"):
        batching._read_small(str(tmp_path / "link"), "link", (tmp_path / "canary").stat())
