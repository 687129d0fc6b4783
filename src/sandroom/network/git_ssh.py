"""Lets a room's git use the host's SSH logins, for the repositories that `ssh://` rules name.

The room's git runs guest/ssh in place of ssh, which sends its arguments to the proxy. The host's
own ssh then runs that one git command, with the user's configuration, keys and known hosts. A
forwarded agent would give the room more: a shell, and every repository that a key opens.
"""

import asyncio
import os
import re
import signal
import socket
import subprocess
import tempfile
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, closing, suppress
from typing import NamedTuple

from sandroom.api.rules import SSH_PORT, SSH_USER, SshRule, normalise_host
from sandroom.linux.sockets import AsyncSocket, relay
from sandroom.network.egress import Egress, Meter
from sandroom.network.http1 import Request
from sandroom.network.inside import ESTABLISHED
from sandroom.network.names import is_own_name
from sandroom.network.policy import Destination, Refusal

_USE_OWN_SSH = 421  # the status at which guest/ssh runs the room's own ssh

# What git and git-lfs pass to OpenSSH. The host's command line is written afresh from these parts.
_ARGUMENTS = re.compile(
    r"(?:-o\nSendEnv=GIT_PROTOCOL\n|-oControl\w+=.*\n|-[46]\n|-p\n(?P<port>\d{1,5})\n|--\n)*"
    rf"(?:(?P<user>{SSH_USER})@)?(?P<host>\w[\w.:-]*)\n"
    r"(?P<service>git-[a-z-]+) (?P<quote>'?)(?P<path>[\w~/][\w~/.@+=, -]*?)(?P=quote)"
    r"(?: (?P<operation>download|upload))?",
    re.ASCII,
)
# As over HTTP, GET reads and POST writes. git-lfs-authenticate is left out, since its answer is a
# token, which on some hosts opens all of the user's repositories.
_METHODS = {
    ("git-upload-pack", None): "GET",
    ("git-upload-archive", None): "GET",
    ("git-receive-pack", None): "POST",
    ("git-lfs-transfer", "download"): "GET",
    ("git-lfs-transfer", "upload"): "POST",
}
# Nothing is asked, forwarded or left running, whatever the user's configuration says.
_OPTIONS = (
    *("BatchMode=yes", "ConnectTimeout=30", "RequestTTY=no", "RemoteCommand=none"),
    *("ForwardAgent=no", "ForwardX11=no", "ClearAllForwardings=yes", "Tunnel=no"),
    *("PermitLocalCommand=no", "ControlMaster=no", "SendEnv=GIT_PROTOCOL"),
)
_MAX_ERROR = 600


class GitCommand(NamedTuple):
    """What the room's git would have run over SSH."""

    user: str | None
    host: str
    port: int | None  # if the URL names none, the user's configuration may
    service: str
    path: str
    operation: str | None
    protocol: str

    @property
    def method(self) -> str:
        return _METHODS[self.service, self.operation]

    @property
    def to(self) -> Destination:
        return Destination(self.host, self.port or SSH_PORT)

    @property
    def rule_path(self) -> str:
        return "/" + self.path.removeprefix("/").replace(" ", "%20")

    @property
    def url(self) -> str:
        return f"ssh://{str(self.to).removesuffix(f':{SSH_PORT}')}{self.rule_path}"

    @property
    def rule(self) -> str:
        """The rule to suggest. Someone who follows it for a fetch must not allow pushes too."""
        return f"GET {self.url}" if self.method == "GET" else self.url

    def is_allowed_by(self, rules: Sequence[SshRule]) -> bool:
        return any(
            user in (None, self.user)
            and rule.covers(*self.to)
            and rule.permits(self.method, self.rule_path)
            for user, rule in rules
        )

    def argv(self) -> list[str]:
        options = [f"-o{option}" for option in _OPTIONS]
        options += ["-p", str(self.port)] if self.port else []
        options += ["-l", self.user] if self.user else []
        command = f"{self.service} '{self.path}' {self.operation or ''}".rstrip()
        return ["ssh", *options, "--", self.host, command]


def parse_command(request: Request) -> GitCommand:
    """Raises Refusal unless the request is plainly one git command for one repository."""
    with suppress(ValueError):
        words = [bytes.fromhex(word).decode() for word in request.target.split("/")[1:]]
        match = _ARGUMENTS.fullmatch("\n".join(words))
        is_git = match and (match["service"], match["operation"]) in _METHODS
        if match and is_git and ".." not in match["path"].split("/"):
            host, port = match["host"], match["port"]
            version = request.fields.get(b"git-protocol", b"")
            return GitCommand(
                match["user"],
                normalise_host(f"[{host}]" if ":" in host else host),
                int(port) if port else None,
                match["service"],
                match["path"],
                match["operation"],
                version.decode() if re.fullmatch(rb"version=\d", version) else "",
            )
    reason = "The host's SSH login is lent only to fetch and push, by a plain repository path."
    raise Refusal(reason, status=_USE_OWN_SSH)


def check(egress: Egress, command: GitCommand) -> None:
    if not command.is_allowed_by(egress.ssh_rules):
        verb = "fetch from" if command.method == "GET" else "push to"
        raise Refusal(f"This room may not {verb} {command.url}.", command.rule)


def defer_to_own_ssh(egress: Egress, command: GitCommand) -> None:
    """Raises Refusal if no login is lent, and the room can connect to the server itself."""
    host = command.host
    is_inside = is_own_name(host) or host in ("127.0.0.1", "::1") or egress.find_peer(host)
    is_reachable = is_inside or egress.policy.covers(command.to)
    if is_reachable and not command.is_allowed_by(egress.ssh_rules):
        reason = "The room's own ssh was used, which has none of the host's keys."
        raise Refusal(reason, command.rule, _USE_OWN_SSH)


def _explain(command: GitCommand, errors: bytes) -> Refusal:
    said = " ".join(re.findall("[!-~]+", errors.decode("ascii", "replace")))
    remedy = ""
    if "Host key verification failed" in said:
        remedy = " Connect to it once outside the room, to accept its key."
    elif "Permission denied" in said:
        remedy = " A key with a passphrase must be in the agent: run ssh-add outside the room."
    return Refusal(f"The host's ssh did not reach {command.url}: {said}{remedy}", status=502)


@asynccontextmanager
async def _run_ssh(command: GitCommand) -> AsyncIterator[AsyncSocket]:
    """Yields the command's stdin and stdout, once the server has spoken. Raises Refusal."""
    ours, theirs = socket.socketpair()
    with closing(AsyncSocket(ours)) as server, theirs, tempfile.TemporaryFile() as errors:
        try:
            ssh = subprocess.Popen(
                command.argv(),
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=errors,
                cwd="/",
                env=os.environ | {"GIT_PROTOCOL": command.protocol},
                start_new_session=True,  # so that it has no terminal, and its helpers end with it
            )
        except OSError as error:
            raise Refusal(f"The host's ssh cannot run: {error.strerror}.", status=502) from None
        try:
            theirs.close()
            if not await server.receive(1, socket.MSG_PEEK):
                await asyncio.to_thread(os.waitid, os.P_PID, ssh.pid, os.WEXITED | os.WNOWAIT)
                raise _explain(command, os.pread(errors.fileno(), _MAX_ERROR, 0))
            yield server
        finally:
            os.killpg(ssh.pid, signal.SIGKILL)
            ssh.wait()


async def serve(egress: Egress, command: GitCommand, room: AsyncSocket) -> None:
    """Runs an allowed command, with an entry in the ledger. Raises Refusal if it cannot start."""
    meter, outcome, reason = Meter(egress), "refused", None
    record_outcome = egress.audit.begin_action(
        "network.tunnel", "tunnel", command.url, service=command.service, user=command.user
    )
    try:
        async with _run_ssh(command) as server:
            outcome = "unknown"
            await room.send(ESTABLISHED)
            await relay(room, server, meter.sent, meter.received)
            outcome = "completed"
    except Refusal as refusal:
        reason = refusal.reason
        if outcome == "refused":
            raise
        egress.audit.note_denial(command.url, reason)  # a budget ran out
    finally:
        if outcome == "unknown":  # or git would take what it has got for the whole
            room.reset_on_close()
        record_outcome(outcome, service=command.service, reason=reason, **meter.totals)
