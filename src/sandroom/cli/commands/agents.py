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
    "memory": ("SIZE", "Limit the room's memory. The default is 2GiB."),
    "cpus": ("N", "Limit the room to the CPU time of N cores. The default is 2."),
    "disk": ("SIZE", "Limit the repository and all that is written. The default is 4GiB."),
    "output": ("SIZE", "Limit the size of the diff. The default is 32MiB."),
    "timeout": ("TIME", "Stop the task after this time. The default is 30m."),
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
@click.option("--model", metavar="NAME", help="Use this model. By default the agent chooses.")
@click.option("--base-url", metavar="URL", help="Send the agent's model requests to this server.")
@click.option(
    "--permission-mode",
    metavar="MODE",
    help="Restrict the agent's tools to acceptEdits, default or plan. Without this "
    "option, it may use them all.",
)
@click.option("--ref", metavar="NAME", help="Start from this branch, tag or commit.")
@click.option(
    "--git-token-from",
    metavar="VARIABLE",
    help="Read the token for a private repository from this environment variable.",
)
@click.option("--image", metavar="NAME", help="Install the agent on this stored image.")
@click.option("--wall", metavar="NAME", help="Use this wall. The default is SANDROOM_WALL.")
@_limit_flags
@click.option(
    "-e",
    "--env",
    metavar="NAME[=VALUE]",
    multiple=True,
    help="Set an environment variable. With no VALUE, pass on the host's.",
)
@click.option(
    "--allow",
    metavar="RULE",
    multiple=True,
    help="Also let the room connect to what this rule names.",
)
@click.option(
    "--registries",
    is_flag=True,
    help="Let the room download from the package registries that the host uses.",
)
@json_flag
def agent(name: str, repo: str, task: str, as_json: bool, **flags: Any) -> int:
    """Run a coding agent on a copy of a repository.

    NAME is claude-code, codex or opencode. REPO is a URL or a folder. TASK is the prompt, or - to
    read it from stdin. The API key comes from ANTHROPIC_API_KEY or OPENAI_API_KEY, and never enters
    the room.

    Progress goes to stderr, and the diff to stdout. The exit code is 1 if the agent failed, and 124
    if it timed out.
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
