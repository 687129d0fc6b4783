"""The `approvals` command, which lists and answers the calls that wait for approval."""

import json
from collections.abc import Sequence

import click

from sandroom.api.approvals import check_waiting, read_answers
from sandroom.api.operations.approvals import ApproveCall, DenyCall
from sandroom.api.settings import printable
from sandroom.cli.console import tell
from sandroom.cli.tables import json_flag, print_json
from sandroom.sdk.approvals import pending_calls
from sandroom.sdk.transport.holders import locate
from sandroom.sdk.transport.link import finish
from sandroom.sdk.transport.routing import link_for


@click.command()
@click.option("--approve", metavar="ID", multiple=True, help="Let the call with this id run.")
@click.option(
    "--deny",
    metavar="ID",
    multiple=True,
    help="Refuse the call with this id. The code gets an error.",
)
@click.option("--reason", default="", help="Give the code this reason for a --deny.")
@json_flag
def approvals(approve: Sequence[str], deny: Sequence[str], reason: str, as_json: bool) -> None:
    """List or answer calls that wait for approval.

    These are calls to host functions, made in a server's rooms or in rooms that another process
    shares.
    """
    if reason and not deny:
        raise click.UsageError("--reason goes with --deny.")
    calls = {call.id: call for call in pending_calls()}
    answers = read_answers(approve, dict.fromkeys(deny, reason))
    check_waiting(answers, calls)
    for name, answer in answers.items():
        # A Room's handle would need the scope `rooms`, which an approver's token may lack.
        room, link = calls.pop(name).room, link_for(None, blocks=True)
        if answer.is_approved:
            finish(locate(link, ApproveCall(room=room, call=name)))
        else:
            finish(locate(link, DenyCall(room=room, call=name, reason=answer.reason)))
    if as_json:
        return print_json(list(calls.values()))
    if not (calls or answers):
        tell("no call is waiting")
    for call in calls.values():
        arguments = json.dumps(call.arguments, ensure_ascii=False)
        click.echo(printable(f"{call.id}  {call.room}  {call.name}  {arguments}"))
