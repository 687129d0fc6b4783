"""The reference of the command line: every command and option, from its help."""

import re

import click

from reference.docstrings import Undocumented, parse
from sandroom.cli import sandroom
from sandroom.cli.running.options import room_flags

_INTRODUCTION = """\
This page has every command and option. `sandroom COMMAND --help` prints the same text.

A `SIZE` is a number of bytes, or has a unit, as in `512MiB` or `10MB`. A `TIME` is a number of \
seconds, or has a unit, as in `5m`, `2h` or `7d`."""
_CODE = re.compile(
    r"""
    `[^`]*` | "[^"]*"
    | (?<![\w-]) --? (?: [a-zA-Z][\w-]* | (?=[ ,]) )  # an option, or a bare - or --
    | \b [A-Z]+ _ [A-Z_]+                             # a variable
    | \S* [*$\\\#] \S* (?<![.,])                      # a word that Markdown might misread
    """,
    re.VERBOSE,
)


def _markdown(text):
    """Marks options, variables, patterns and quoted values as code."""
    return _CODE.sub(lambda match: "`" + match[0].strip('`"') + "`", text)


def _contexts(command, name, parent=None):
    """Yields the context of a command, and then those of all the commands under it."""
    context = click.Context(command, parent, name, **command.context_settings)
    yield context
    if isinstance(command, click.Group):
        for child in command.list_commands(context):
            yield from _contexts(command.get_command(context, child), child, context)


def _option_items(context):
    items = []
    for option in context.command.params:
        if not isinstance(option, click.Option) or option.hidden:
            continue
        if not option.help:
            raise Undocumented(f"{context.command_path} {option.opts[-1]} has no help.")
        notes = ""
        if option.show_default:
            notes += f" The default is `{option.default}`."
        if option.envvar:
            notes += f" It can also be set with `{option.envvar}`."
        if option.multiple:
            notes += " It can be repeated."
        if option.required:
            notes += " It is required."
        names, _ = option.get_help_record(context)
        items.append(f"- **`{names}`**: {_markdown(option.help)}{notes}")
    return items


def _help(context):
    return [*map(_markdown, parse(context.command_path, context.command.help).paragraphs)]


def _link(context):
    return f"[`{context.command_path}`](#{context.command_path.replace(' ', '-')})"


def _command(context, room_options):
    path = context.command_path
    yield f"{'#' * max(len(path.split()), 2)} `{path}`"
    yield f"```text\n{' '.join([path, *context.command.collect_usage_pieces(context)])}\n```"
    yield from _help(context)
    options = _option_items(context)
    if set(room_options) <= set(options):
        options = [item for item in options if item not in room_options]
        options.append("- All of the [room options](#room-options).")
    if options:
        yield "Options:"
        yield "\n".join(options)


def paragraphs():
    top, *others = _contexts(sandroom, "sandroom")
    only_room_flags = click.command()(room_flags(lambda: None))
    room_options = _option_items(click.Context(only_room_flags))
    yield "# Commands"
    yield _INTRODUCTION
    yield "| Command | Does |\n|---|---|\n" + "\n".join(
        f"| {_link(context)} | {_help(context)[0]} |" for context in others if context.parent is top
    )
    yield from _command(top, room_options)
    yield "## Room options"
    yield "The commands that start a room share these options."
    yield "\n".join(room_options)
    for context in others:
        yield from _command(context, room_options)
