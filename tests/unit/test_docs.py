"""The manual lists every command and setting, its files load, and its links lead somewhere."""

import re
import shlex

import click
from support import PROJECT
from support.manual import PAGES, blocks

from sandroom import Policy
from sandroom.api.metering import RateCard
from sandroom.api.settings import Settings
from sandroom.cli import sandroom
from sandroom.verify.fixtures import PROBES


def test_shell_examples_use_commands_and_flags_that_exist():
    """This includes the few that tests/integration/test_shell_examples.py cannot run."""
    text = "".join(block for page in PAGES for block in blocks(page, "sh"))
    calls = re.findall(r"(?m)(?:^|[(;]|-- |:8700 ) ?sandroom ((?:'.*?'|\".*?\"|[^\n;>&)#])+)", text)
    assert len(calls) > 30
    for call in calls:
        command, words = sandroom, shlex.split(call)
        while isinstance(command, click.Group):
            command = command.get_command(None, words.pop(0))
            assert command, call
        context = click.Context(command, **command.context_settings)
        command.make_parser(context).parse_args(words)


def test_the_policy_example(tmp_path, monkeypatch):
    monkeypatch.setenv("HOST_TOKEN", "made-up")
    (example,) = blocks(PROJECT / "docs/reference/command-line.md", "toml")
    (tmp_path / "policy.toml").write_text(example)
    assert Policy.load(tmp_path / "policy.toml").expose == [8000]


def test_the_rate_card_example():
    assert RateCard.load(PROJECT / "examples/rates.toml").cpu_hour == 0.04


def test_each_command_and_setting_is_listed():
    def text(*names):
        return "".join((PROJECT / f"docs/{name}.md").read_text() for name in names)

    commands = re.findall(r"`(?:sandroom )?(\w+)", text("reference/command-line").split("\n\n")[1])
    assert set(sandroom.list_commands(None)) <= set(commands)
    settings = re.findall(r"`SANDROOM_(\w+)", text("guides/getting-started", "reference/walls"))
    assert {name.upper() for name in Settings.__struct_fields__} <= set(settings)


def test_links():
    for page in PAGES:
        for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
            target = (page.parent / file if file else page).read_text(errors="replace").lower()
            heading = f"#-{anchor}\n"
            assert not anchor or heading in target.replace(" ", "-"), (page.name, anchor)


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
