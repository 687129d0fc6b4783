"""The manual agrees with the code, and its files load. scripts/docs checks its links."""

import re
import shlex

import click
import pytest
import reference
from reference.docstrings import Undocumented
from support import PROJECT
from support.manual import DOCS, PAGES, blocks, name_of

from sandroom import AsyncRoom, Limits, Policy, Room
from sandroom.api.metering import RateCard
from sandroom.api.settings import Settings
from sandroom.cli import sandroom
from sandroom.verify.fixtures import PROBES


def test_shell_examples_use_commands_and_flags_that_exist():
    """This includes the few that tests/integration/test_shell_examples.py cannot run."""
    text = "".join(block for page in PAGES for block in blocks(page, "sh"))
    guides = "".join(page.read_text() for page in DOCS.glob("guides/*.md"))
    text += "\n".join(re.findall("`(sandroom [^`]* -[^`]*)`", guides))  # in tables and sentences
    calls = re.findall(r"(?m)(?:^|[(;]|-- |:8700 ) ?sandroom ((?:'.*?'|\".*?\"|[^\n;>&)#])+)", text)
    assert len(calls) > 30
    for call in calls:
        command, words = sandroom, shlex.split(call)
        while isinstance(command, click.Group):
            command = command.get_command(None, words.pop(0))
            assert command, call
        context = click.Context(command, **command.context_settings)
        command.make_parser(context).parse_args(words)


def test_the_common_errors_are_in_the_source():
    """A part such as `<name>` in a quoted message stands for any text."""
    source = "".join(path.read_text() for path in PROJECT.glob("src/sandroom/**/*.py"))
    source += "".join(path.read_text() for path in PROJECT.glob("guest/*/*.c"))
    source = re.sub(r'"\n\s*f?"', "", source)  # joins a string that spans lines
    messages = "".join(blocks(DOCS / "guides/errors.md", "text")).splitlines()
    assert len(messages) > 20
    for message in messages:
        parts = filter(None, re.split("[:; ]*<.*?>[:; ]*", message))
        is_found = re.search(".*".join(map(re.escape, parts)), source) is not None
        assert is_found, message


def test_the_policy_example(tmp_path, monkeypatch):
    monkeypatch.setenv("HOST_TOKEN", "made-up")
    (example,) = blocks(PROJECT / "docs/reference/policy-files.md", "toml")
    (tmp_path / "policy.toml").write_text(example)
    assert Policy.load(tmp_path / "policy.toml").expose == [8000]


def test_the_rate_card_example():
    assert RateCard.load(PROJECT / "examples/rates.toml").cpu_hour == 0.04


def test_each_setting_is_listed():
    settings = re.findall(r"`SANDROOM_(\w+)", "".join(page.read_text() for page in PAGES))
    assert {name.upper() for name in Settings.__struct_fields__} <= set(settings)


@pytest.mark.parametrize(
    "page",
    [PROJECT / "CONTRIBUTING.md", DOCS / "architecture.md", *sorted(DOCS.glob("internals/*.md"))],
    ids=name_of,
)
def test_the_source_that_a_page_cites_exists(page):
    def exists(path):
        return (PROJECT / path).exists() or (PROJECT / "src/sandroom" / path).exists()

    def is_source(word):
        if word.endswith((".py", ".c", ".h", ".js", ".cjs", ".toml", ".txt")):
            return True
        # A path in SANDROOM_HOME starts with no folder of the source, or has a dot or a capital.
        return re.fullmatch(r"[a-z]+(/[a-z_0-9-]+)+/?", word) and exists(word.partition("/")[0])

    words = set(re.findall(r"`(\w[\w./-]*)`", page.read_text()))
    made_by_a_build = {"docs/_build", "guest/vendor"}
    cited = sorted(filter(is_source, words - made_by_a_build))
    assert cited
    assert [path for path in cited if not exists(path)] == []


def test_the_generated_pages_are_current():
    """Generating them also fails for any public name, argument or option with no description."""
    pages = reference.pages()
    stale = [path for path in pages if (PROJECT / path).read_text() != pages[path]]
    assert not stale, "Run scripts/docs."


@pytest.mark.parametrize(
    ("thing", "attribute", "text", "complaint"),
    [
        (Room.exec, "__doc__", None, "Room.exec has no docstring"),
        (Room.stat, "__doc__", "Stats.\n\nArgs:\n    path: A path.", "not describe .'user'"),
        (Room.close, "__doc__", "Closes.\n\nArgs:\n    old: Gone.", "describes .'old'"),
        (AsyncRoom.start, "__doc__", None, "AsyncRoom.start has no docstring"),
        (Limits, "__doc__", "Limits.", "Limits does not describe .'cpus'"),
        (sandroom.params[-1], "help", None, "sandroom --verbose has no help"),
    ],
)
def test_what_is_public_needs_a_description(monkeypatch, thing, attribute, text, complaint):
    monkeypatch.setattr(thing, attribute, text and text.replace("\n", "\n    "))
    with pytest.raises(Undocumented, match=complaint):
        reference.pages()


def test_the_docs_name_every_check_and_each_promise_names_one():
    known = {probe.id for probe in PROBES}

    def named(text):
        return set(re.findall(r"`((?:\w+)\.(?!py`)\w+)`", text))

    assert known <= named((PROJECT / "docs/reference/verify.md").read_text())
    model = (PROJECT / "docs/threat-model.md").read_text()
    promises = re.findall(r"(?m)^\| (?!Promise).*\|(.*)\|$", model)
    assert len(promises) > 10 and all(
        named(checks) and named(checks) <= known for checks in promises
    )
