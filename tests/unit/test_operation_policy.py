"""Each operation's declared policy agrees with its fields, so that a new one cannot forget it."""

import re

import pytest

from sandroom.api.operations import table


@pytest.mark.parametrize("kind", table.operations(), ids=table.name_of)
def test_the_policy_fits_the_operation(kind):
    assert kind.has_large_reply == (table.result_type(kind) is bytes)
    op = kind(**{field: field for field in kind.__struct_fields__ if field != "newest_first"})
    if subject := re.search(r"{(room|database|agent|stack)}", kind.route):
        assert op.room_id == subject[1]
    elif table.describes_room(kind):
        assert kind.placement == "best_node"
