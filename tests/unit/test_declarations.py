"""The text that `describe()` gives. No room starts here."""

import ast
import functools
import re

import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.shop import BREAKS_OUT, FUNCTIONS

from sandroom import Function, InvalidRequestError
from sandroom.api.calls import described
from sandroom.api.declarations import describe
from sandroom.sdk.functions import adapt


def declared(functions, language):
    return describe({name: adapt(each, None) for name, each in functions.items()}, language)


def test_typescript_has_docstrings_defaults_names_and_promises():
    text = declared(FUNCTIONS, "typescript")
    for part in (
        "/** One purchase. */\n  interface Order {",
        'type Status = "open" | "paid";',
        "echo(order: host.OrderInput): host.Order;",
        "* Nothing is changed.",
        "/** The order's number. (exclusiveMinimum: 0) */",
        '/** default: "late" */',
        "): Promise<host.Receipt>;",
        "Calls allowed in all: 99.",
    ):
        assert part in text
    assert text.count("interface Line ") == 1  # it is the same both ways


def test_python_runs_and_leaves_the_real_host_alone():
    text, names = declared(FUNCTIONS, "python"), {"host": "real"}
    exec(text, names)
    assert names["host"] == "real"
    assert "def list(self, since: datetime, limit: int = 10) -> list_[Event]:" in text
    assert names["HostOrders"].list.__doc__.split() == BREAKS_OUT.replace("\0", " ").split()


def test_what_partial_has_bound_and_a_secret_default_are_not_shown():
    def read(path: str, token: str, api_key: str = "canary"):
        """Reads a file."""

    text = declared({"read": functools.partial(read, token="canary")}, "typescript")
    assert "Reads a file." in text and "canary" not in text and "token" not in text


class Service(pydantic.BaseModel):
    password: str = "canary"
    address: str = "db://user:canary@host"
    unit: str = "metres"


def test_a_default_that_could_be_private_leaves_the_process_in_no_schema():
    service = Service()

    def read(first: Service, second=service, url="db://canary", pairs=(("a", "canary1"),), n=7):
        pass

    schema = repr(described(adapt(read, None)).input_schema)
    assert "canary" not in schema and "'default': 'metres'" in schema and "'default': 7" in schema


def test_no_functions_and_no_such_language():
    assert declared({}, "python") == ""
    with pytest.raises(InvalidRequestError, match="no declarations in 'bash'"):
        declared({}, "bash")


KEYWORDS = """type properties required items prefixItems anyOf allOf enum const $ref $defs title
default description format additionalProperties minItems x-positional x-type x-keys x-rest a"""
WORDS = ["object", "array", "string", "null", "#", "#/$defs/a", "#/properties/a", "a", "class"]
PIECES = st.lists(st.sampled_from([*'"\\*/\n\r\0\u2028\ud800#', '"""', "*/", "type:"]), max_size=5)
TEXT = PIECES.map(lambda pieces: "".join(pieces) + "CANARY()" + "".join(pieces))
KEYS = st.sampled_from(KEYWORDS.split())
JSON = st.recursive(
    st.sampled_from([*WORDS, None, True, 1, 1.5]) | TEXT,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS | TEXT, inner, max_size=4),
    max_leaves=10,
)
SCHEMAS = st.dictionaries(KEYS, JSON, max_size=4)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(TEXT, SCHEMAS, SCHEMAS)
def test_text_stays_text_whatever_the_schema(text, first, second):
    arguments = {"properties": {"a": first | {"description": text}, text: second}}
    functions = {
        "f": Function(print, description=text, input_schema=arguments, output_schema=first),
        "g": Function(print, input_schema=second, output_schema=arguments),
    }
    tree = ast.parse(describe(functions, "python"))
    assert not any(getattr(node, "id", "") == "CANARY" for node in ast.walk(tree))
    comments_and_strings = r'/\*.*?\*/|"(?:[^"\\\n]|\\.)*"'
    code = re.sub(comments_and_strings, "", describe(functions, "typescript"), flags=re.DOTALL)
    assert "CANARY()" not in code
