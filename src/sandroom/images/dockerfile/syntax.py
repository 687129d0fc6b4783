"""Parses a Dockerfile into instructions, and refuses up front what Sandroom cannot build."""

import json
import re
from collections import deque
from typing import NamedTuple

from sandroom.api.errors import InvalidRequestError, suggestion
from sandroom.images.dockerfile import words
from sandroom.images.dockerfile.mounts import parse_mount
from sandroom.images.dockerfile.words import Malformed

MAX_SIZE = 1 << 20
_MAX_INSTRUCTIONS = 2000
# These instructions describe a container that Docker would run, and change no file.
IGNORED = {"label", "maintainer", "expose", "volume"}
_FLAGS = {
    "from": {"platform"},
    "run": {"network", "mount"},
    "copy": {"from", "chown", "chmod", "link", "exclude", "parents"},
    "add": {"chown", "chmod", "link", "exclude", "unpack", "checksum"},
    "healthcheck": {"interval", "timeout", "start-period", "start-interval", "retries"},
}
_SWITCHES = {"link", "parents", "unpack"}
_REPEATABLE = {"mount", "exclude"}
_PLAIN = {"arg", "env", "user", "workdir", "shell", "cmd", "entrypoint", "stopsignal"}
_KNOWN = {*IGNORED, *_FLAGS, *_PLAIN}
_DIRECTIVE = re.compile(r"#[ \t]*(syntax|escape|check)[ \t]*=[ \t]*(.*)", re.IGNORECASE)
_HEREDOC = re.compile(r"[0-9]*<<(-?)([\"']?)\\?([A-Za-z_./][^<\"'\s]*)\2")
_HEREDOC_OPERATOR = re.compile(r"[0-9]*<<-?")
_ARITHMETIC = re.compile(r"\(\((?>(?:[^()]|\([^()]*\))*)\)\)")  # where << is a shift
_FLAG = re.compile(r"--([A-Za-z-]+)(?:=((?:\"[^\"]*\"|'[^']*'|[^\s\"'])*))?(?:\s+|$)")


class Heredoc(NamedTuple):
    name: str
    text: str
    expands: bool


class Instruction(NamedTuple):
    line: int
    name: str  # in lower case
    flags: dict[str, str]  # one that is repeated has a line for each value
    text: str
    heredocs: tuple[Heredoc, ...] = ()

    def __str__(self) -> str:
        flags = (f"--{name}={value}" for name, value in self.flags.items() if name == "from")
        return " ".join([self.name.upper(), *flags, *self.text[:400].split()])

    @property
    def as_list(self) -> list[str] | None:
        """The arguments if they are in exec form (a JSON list), or else None."""
        try:
            found = json.loads(self.text) if self.text.startswith("[") else None
        except (ValueError, RecursionError):
            return None
        return found if isinstance(found, list) and all(isinstance(w, str) for w in found) else None


class Dockerfile(NamedTuple):
    name: str
    escape: str
    arguments: list[Instruction]  # those before the first FROM
    stages: list[list[Instruction]]  # each begins with its FROM


def line_error(name: str, line: int, error: Malformed) -> InvalidRequestError:
    """Turns a parser's error into one that names the file and the line."""
    cause, hint = (*error.args, "Correct that line.")[:2]
    return InvalidRequestError(f"{name}, line {line}: {cause}.", hint)


def heredoc_name(word: str) -> str | None:
    found = _HEREDOC.fullmatch(word)
    return found[3] if found else None


def split_arguments(text: str, escape: str) -> list[str]:
    """Splits into words, of which `<< NAME` is one."""
    found: list[str] = []
    for word in words.split(text, escape):
        if found and _HEREDOC_OPERATOR.fullmatch(found[-1]):
            found[-1] += word
        else:
            found.append(word)
    return found


def _is_blank(line: str) -> bool:
    return line.lstrip()[:1] in ("", "#")


def _take_continued_line(lines: deque[str], escape: str) -> str:
    parts = [lines.popleft()]
    while (last := parts[-1].rstrip()).endswith(escape) and not last.endswith(escape * 2):
        parts[-1] = last[:-1]
        while lines and _is_blank(lines[0]):
            lines.popleft()
        parts.append(lines.popleft() if lines else "")
    return "".join(parts).strip()


def _take_heredoc(opening: re.Match[str], lines: deque[str]) -> Heredoc:
    strips, quote, name = opening.groups()
    body: list[str] = []
    while lines:
        line = lines.popleft()
        if strips:
            line = line.lstrip("\t")
        if line == name:
            return Heredoc(name, "".join(body), not quote)
        body.append(f"{line}\n")
    raise Malformed(f"the here-document {name:.40} never ends", f"Put {name:.40} alone on a line.")


def _take_flags(name: str, text: str) -> tuple[dict[str, str], str]:
    flags: dict[str, list[str]] = {}
    at = 0
    while name in _FLAGS and (found := _FLAG.match(text, at)):
        flag, value = found[1].lower(), found[2] or ""
        at = found.end()
        if flag not in _FLAGS[name]:
            raise Malformed(
                f"{name.upper()} --{flag:.40} is not supported", suggestion(flag, _FLAGS[name])
            )
        if flag not in _REPEATABLE and flag in flags:
            raise Malformed(f"--{flag} is given twice", "Keep one.")
        if flag == "network" and value.lower() not in ("default", "none"):
            raise Malformed("RUN --network is default or none", "Name hosts with --allow.")
        if flag in _SWITCHES:
            if (value := value.lower() or "true") not in ("true", "false"):
                raise Malformed(f"--{flag} is true or false")
        elif not value:
            raise Malformed(f"--{flag} needs a value", f"Write --{flag}=VALUE.")
        if flag == "mount" and "$" not in value:  # with a variable, its stage checks it
            parse_mount(value, str)
        flags.setdefault(flag, []).append(value)
    return {flag: "\n".join(values) for flag, values in flags.items()}, text[at:]


def _take_instruction(line: int, lines: deque[str], escape: str) -> Instruction:
    written, text, *_ = (*_take_continued_line(lines, escape).split(None, 1), "", "")
    if (name := written.lower()) == "onbuild":
        raise Malformed("ONBUILD is not supported", "Put the instruction where it is needed.")
    if name not in _KNOWN:
        raise Malformed(f"{written!r:.40} is not an instruction", suggestion(name, _KNOWN))
    flags, text = _take_flags(name, text)
    if not text:
        raise Malformed(f"{name.upper()} needs arguments")
    found = Instruction(line, name, flags, text)
    if name in ("run", "copy", "add") and found.as_list is None:
        arguments = split_arguments(_ARITHMETIC.sub("0", text), escape)
        openings = filter(None, map(_HEREDOC.fullmatch, arguments))
        found = found._replace(
            heredocs=tuple(_take_heredoc(opening, lines) for opening in openings)
        )
    if name == "shell" and not found.as_list:
        raise Malformed("SHELL takes a list", 'Write SHELL ["/bin/bash", "-c"].')
    return found


def parse(data: bytes, name: str) -> Dockerfile:
    try:
        if len(data) > MAX_SIZE or "\0" in (text := data.decode("utf-8-sig")):
            raise UnicodeError
    except UnicodeError:
        raise InvalidRequestError(
            f"{name} is not UTF-8 text of at most 1 MiB.", "Save it as UTF-8."
        ) from None
    lines = deque(re.split(r"\r\n|\n|\r", text))
    total = len(lines)
    line, count = 1, 0
    file = Dockerfile(name, escape="\\", arguments=[], stages=[])
    try:
        while lines and (directive := _DIRECTIVE.fullmatch(lines[0].strip())):
            lines.popleft()
            if directive[1].lower() == "escape":
                if directive[2] not in ("\\", "`"):
                    raise Malformed("the escape character is \\ or `")
                file = file._replace(escape=directive[2])
            line += 1
        while lines:
            if _is_blank(lines[0]):
                lines.popleft()
                continue
            line = total - len(lines) + 1
            count += 1
            if count > _MAX_INSTRUCTIONS:
                raise Malformed(f"there are over {_MAX_INSTRUCTIONS} instructions", "Merge some.")
            instruction = _take_instruction(line, lines, file.escape)
            if instruction.name == "from":
                file.stages.append([])
            elif not file.stages and instruction.name != "arg":
                raise Malformed("only ARG can come before the first FROM", "Begin with FROM host.")
            (file.stages[-1] if file.stages else file.arguments).append(instruction)
    except Malformed as error:
        raise line_error(name, line, error) from None
    if not file.stages:
        raise InvalidRequestError(f"{name} has no FROM.", "Begin with FROM host.")
    return file
