"""The parser of the data that comes out of an isolate."""

import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandroom.walls.isolate import values

TEXT = st.text(st.characters(exclude_categories=["Cs"]), max_size=8)
JSON = st.recursive(st.none() | st.integers() | TEXT, st.lists, max_leaves=6)


@given(st.sampled_from(["bigint", "number", "bytes", "entries", "other"]), JSON, st.binary())
def test_malformed_data_raises_only_what_the_host_expects(tag, content, noise):
    for data in (json.dumps({"$sandroom": [tag, content]}).encode(), noise):
        with suppress(ValueError, TypeError):
            values.loads(data)


def test_data_that_would_swell_in_the_host_is_refused():
    with pytest.raises(ValueError, match="too many"):
        values.loads(b"[" + b"[]," * 3_000_000 + b"0]")
    assert len(values.loads(b'"' + b"[]," * 3_000_000 + b'"')) == 9_000_000
