"""The `agent` command, which runs a coding agent on a repository and prints its diff."""

import os
import sys
from typing import Any

import click

from sandroom.api.agents import MAX_PROMPT, AgentEvent, AgentResult
from sandroom.api.errors import InvalidRequestError
from sandroom.api.limits import Limits
from sandroom.api.settings import Settings, printable
from sandroom.api.specs import Network
from sandroom.cli.console import TIMED_OUT, plural, tell
from sandroom.cli.flags import F, limit_flags, name_and_value, with_flags
from sandroom.cli.running.attach import report_denials
from sandroom.cli.tables import json_flag, print_json
from sandroom.sdk.handles.agent import Agent

_LIMITS = {
    "memory": ("SIZE", "By default, 2GiB."),
    "cpus": ("N", "Cores' worth of CPU time."),
    "disk": ("SIZE", "For the repository and all that is written."),
    "output": ("SIZE", "For the diff."),
    "timeout": ("TIME", "For the task; by default, 30m."),
}
_MAX_WIDTH = 200


def _limit_flags(command: F) -> F:
    return with_flags(command, *limit_flags(_LIMITS))


def _show(event: AgentEvent) -> None:
    line = " ".join(event.text.split())
    line = line if len(line) <= _MAX_WIDTH else f"{line[:_MAX_WIDTH]}…"
    if event.type == "text":
        click.echo(printable(event.text), err=True)
    elif event.type == "tool":
        click.secho(printable(f"> {event.tool} {line}"), dim=True, err=True)
    elif event.type != "output":
        click.secho(printable(f"! {event.type}: {line}"), fg="yellow", err=True)


def _summary(result: AgentResult) -> str:
    files = f"\n{result.diff}".count("\ndiff --git ")
    usage = result.usage
    parts = [f"{plural(files, 'file')} changed in {result.seconds:.1f} s"]
    parts.append(f"{usage.input_tokens:,} tokens in, {usage.output_tokens:,} out")
    if usage.cost:
        parts.append(f"${usage.cost:.4f}")
    return "; ".join(parts)


def _task(text: str) -> str:
    try:
        return sys.stdin.buffer.read(MAX_PROMPT + 4).decode("utf-8-sig") if text == "-" else text
    except UnicodeError:
        raise InvalidRequestError("The task on stdin is not UTF-8, or is too long.") from None


def _token(variable: str | None) -> str | None:
    # The error does not repeat the flag's value, which may be the token itself.
    if variable is not None and not os.environ.get(variable):
        raise InvalidRequestError(
            "--git-token-from names no variable that is set.", "Give the name, not the token."
        )
    return variable and os.environ[variable]


@click.command()
@click.argument("name")
@click.argument("repo")
@click.argument("task")
@click.option("--model", metavar="NAME", help="By default, the agent's own choice.")
@click.option("--base-url", metavar="URL", help="Another server for the model.")
@click.option("--permission-mode", metavar="MODE", help="acceptEdits, default or plan.")
@click.option("--ref", metavar="NAME", help="A branch, tag or commit.")
@click.option("--git-token-from", metavar="VARIABLE", help="For a private repository.")
@click.option("--image", metavar="NAME", help="Install the agent on a stored image.")
@click.option("--wall", metavar="NAME", help="By default, SANDROOM_WALL.")
@_limit_flags
@click.option("-e", "--env", metavar="NAME[=VALUE]", multiple=True, help="Set or pass a variable.")
@click.option("--allow", metavar="RULE", multiple=True, help="Open the network to another host.")
@click.option("--registries", is_flag=True, help="Open the host's package registries.")
@json_flag
def agent(name: str, repo: str, task: str, as_json: bool, **flags: Any) -> int:
    """Have claude-code, codex or opencode do TASK (or stdin, for -) on a copy of REPO.

    REPO is a URL or a folder. The key comes from ANTHROPIC_API_KEY or OPENAI_API_KEY. Progress goes
    to stderr, and the diff to stdout. The exit code is 1 if the agent failed, and 124 on a timeout.
    """
    options = {n: flags[n] for n in ("model", "base_url", "permission_mode", "image", "wall")}
    options["limits"] = Limits(lifetime="unlimited", **{limit: flags[limit] for limit in _LIMITS})
    options["env"] = dict(map(name_and_value, flags["env"]))
    if flags["allow"] or flags["registries"]:
        options["network"] = Network(allow=flags["allow"], registries=flags["registries"])
    settings, token = Settings.from_environment(), _token(flags["git_token_from"])
    with Agent(name, **options) as worker:
        show = None if settings.quiet else _show
        result = worker.run_on_repo(
            repo, _task(task), ref=flags["ref"], git_token=token, on_event=show
        )
    if as_json:
        print_json(result)
    else:
        shown = printable(result.diff) if sys.stdout.isatty() else result.diff
        click.echo(shown.encode(), nl=False)
    report_denials(result.network_denials)
    settings.say(_summary(result))
    if result.ok:
        return 0
    tell(f"{worker.name} failed. {result.error}")
    return TIMED_OUT if result.stopped_by == "timeout" else 1
