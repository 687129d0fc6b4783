"""Keeps the Python and JavaScript handles on a room level with each other and the operation table.

test_js_client.py checks that client.d.ts names exactly what the running package has.
"""

import inspect
import json
import re

import pytest
from support import PROJECT
from support.js import check_types

from sandroom.api.operations import table
from sandroom.sdk.handles.async_room import AsyncRoom
from sandroom.sdk.handles.changes import AsyncChanges
from sandroom.sdk.handles.process import AsyncProcess
from sandroom.sdk.handles.session import AsyncSession
from sandroom.sdk.handles.watch import AsyncWatch

HANDLES = {"Room": AsyncRoom, "Process": AsyncProcess, "Watch": AsyncWatch, "Changes": AsyncChanges}
HANDLES["Session"] = AsyncSession
# In JavaScript, these are client.room() and client.createRoom().
ON_THE_CLIENT = {"connect", "start"}
# Python sets these in __init__, where they cannot be found without a room.
ATTRIBUTES = {
    "Process": ["id", "pid"],
    "Changes": ["files", "diff", "skipped"],
    "Session": ["name"],
}
# The operations on a room that neither language's handle offers. They serve the E2B routes.
WITHOUT_A_CALL = {"set_labels", "list_contexts", "restart_context"}
WITHOUT_A_CALL |= {"describe_files", "list_samples"}
WITHOUT_A_CALL |= {"make_link"}  # for REST clients. An upload sends its symlinks in a batch.
# For each language: the sources of its handles, and how they name an operation.
SOURCES = {
    "python": (
        ["src/sandroom/sdk/**/*.py", "src/sandroom/api/transfers.py"],
        lambda kind: rf"\b{kind.__name__}\(",
    ),
    "javascript": (
        ["js/src/client/*.js"],
        lambda kind: rf'(call|list|streamed|answering)\("{table.name_of(kind)}"',
    ),
}
TYPES = """
import type { Changes, Process, Room, Session, Watch } from "sandroom/client";
type Names<T> = Record<Exclude<keyof T, symbol>, 1>;
type Options<F extends (...values: any[]) => unknown> =
  Required<Parameters<F>> extends [...unknown[], infer Last] ? keyof Last : never;
"""


def camel_case(name):
    return re.sub(r"_(.)", lambda match: match[1].upper(), name)


def keywords_of(method):
    parameters = inspect.signature(method).parameters.values()
    return [camel_case(each.name) for each in parameters if each.kind is each.KEYWORD_ONLY]


@pytest.mark.parametrize("language", SOURCES)
def test_the_handles_reach_every_operation_on_a_room(language):
    globs, pattern_for = SOURCES[language]
    source = "".join(path.read_text() for glob in globs for path in PROJECT.glob(glob))
    kinds = [kind for kind in table.operations() if "room" in kind.__struct_fields__]
    unused = {table.name_of(kind) for kind in kinds if not re.search(pattern_for(kind), source)}
    assert unused == WITHOUT_A_CALL


def test_both_languages_have_the_same_calls_and_javascript_has_every_option():
    lines = [TYPES]
    for name, handle in HANDLES.items():
        members = {each for each in dir(handle) if not each.startswith("_")} - ON_THE_CLIENT
        names = dict.fromkeys(map(camel_case, [*members, *ATTRIBUTES.get(name, ())]), 1)
        lines.append(f"const of{name}: Names<{name}> = {json.dumps(names)};")
        for member in members:
            method = getattr(handle, member)
            if callable(method) and (keywords := keywords_of(method)):
                options = f'Options<{name}["{camel_case(member)}"]>'
                lines.append(f"const {name}_{member}: {options}[] = {json.dumps(keywords)};")
    check_types("\n".join(lines))
