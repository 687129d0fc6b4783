"""Mistakes in the TOML files that users write, and in requests. No room starts here."""

import pytest
from msgspec import inspect

from sandroom import InvalidRequestError
from sandroom.api.metering import RateCard
from sandroom.api.operations import table
from sandroom.cli.commands.tenants import _read_policy
from sandroom.verify import evidence, workloads


def workload(path):
    return workloads.load(str(path))


@pytest.mark.parametrize(
    ("read", "text", "words"),
    [
        (_read_policy, 'max_rooms = "3"', "'max_rooms' .* an integer .*, not the string '3'"),
        (_read_policy, 'walls = "gvisor"', "'walls' .* must be an array"),
        (_read_policy, "limits = 3", "'limits' .* must be a table"),
        (
            _read_policy,
            "[limits]\nmemory = true",
            "'memory' .* an integer or a string, not the bool",
        ),
        (_read_policy, "max_room = 3", "Unknown key 'max_room'"),
        (RateCard.load, 'room = "1"', "'room' .* must be a number .*, not the string '1'"),
        (RateCard.load, "room = -1", "'room' .* must be a number from 0 to"),
        (RateCard.load, f'currency = "{"x" * 17}"', "a string of at most 16 characters"),
        (workload, 'files = "a"', "'files' .* must be an array"),
        (workload, "[accept]\nstdout = 1", "'stdout' in .accept. must be a string"),
        (workload, 'setup = " "', "'setup' .* a string that is not blank"),
        (evidence.read, 'version = "1"', "'version' .* must be the integer 1"),
    ],
)
def test_a_wrong_value_is_named_with_its_key_and_type(tmp_path, read, text, words):
    (path := tmp_path / "file.toml").write_text(text)
    with pytest.raises(InvalidRequestError, match=words):
        read(path)


def structs_in(kind):
    if isinstance(kind, inspect.StructType):
        yield kind
    parts = [field.type for field in getattr(kind, "fields", ())]
    parts += [*getattr(kind, "types", ()), *getattr(kind, "item_types", ())]
    parts += [getattr(kind, name, None) for name in ("type", "item_type", "value_type")]
    for part in filter(None, parts):
        yield from structs_in(part)


def test_no_part_of_a_request_takes_an_unknown_field():
    requests = map(inspect.type_info, table.operations())
    structs = [struct for request in requests for struct in structs_in(request)]
    assert len(structs) > len(table.operations())
    assert {struct.cls for struct in structs if not struct.forbid_unknown_fields} == set()
