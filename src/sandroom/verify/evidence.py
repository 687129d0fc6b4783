"""Reads the input of `sandroom fit`: a TOML evidence file, or a report as JSON or HTML."""

import codecs
import json
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct

from sandroom.api.errors import InvalidRequestError, SandroomError, host_file_error, suggestion
from sandroom.api.specs import check_text, checked
from sandroom.api.toml_files import known_keys, read_table, reading_toml
from sandroom.verify.fit import Requirements, waive
from sandroom.verify.report import REQUIREMENTS, Report, Requirement

EMBEDDED = '<script type="application/json" id="report">'
_MAX_SIZE = 16 << 20
_MAX_DEPTH = 16
_MAX_WALLS = 16
_MAX_SECONDS = 1e11  # as a Unix time, this is still a year that datetime can hold
_KINDS = ("container", "application kernel", "microVM", "managed service")


class Candidate(Struct, frozen=True):
    """A sandbox that the user describes in an evidence file, and that Sandroom has not tested."""

    name: str
    kind: str | None
    requirements: Requirements


class _TopLevelKeys(Struct):
    version: Literal[1] = 1
    name: str = ""
    kind: str | None = None


class _RequirementTable(Struct):
    evidence: str = "unverified"
    required: bool = True
    justification: str = ""
    note: str = ""


def _one_of(key: str, word: str, choices: tuple[str, ...]) -> Any:
    for choice in choices:
        if word.strip().lower().replace("_", " ").replace("-", " ") == choice.lower():
            return choice
    raise InvalidRequestError(f"{key} cannot be {word[:100]!r}.", suggestion(word[:100], choices))


def _requirement(name: str, value: object) -> Requirement:
    if not isinstance(value, dict):
        hint = f'Write [{name}], and evidence = "verified" on the next line.'
        raise InvalidRequestError(f"{name} must be a table.", hint)
    table = read_table(value, _RequirementTable, f"[{name}]")
    return Requirement(
        evidence=_one_of(f"{name}.evidence", table.evidence, ("verified", "failed", "unverified")),
        required=table.required,
        justification=table.justification,
        reason=table.note,
    )


def _read_candidate(path: Path) -> Candidate:
    with reading_toml(path) as file:
        keys = known_keys(file, (*REQUIREMENTS, *_TopLevelKeys.__struct_fields__), "the file")
        top = {key: value for key, value in keys.items() if key not in REQUIREMENTS}
        top_level = read_table(top, _TopLevelKeys, "the file")
        kind = None if top_level.kind is None else _one_of("kind", top_level.kind, _KINDS)
        requirements = {name: _requirement(name, keys.get(name, {})) for name in REQUIREMENTS}
        return Candidate(top_level.name.strip() or path.stem, kind, waive(requirements, {}))


def _without_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = {}
    for key, value in pairs:
        if key in result:
            raise InvalidRequestError(f"It has the key {key[:100]!r} twice.")
        result[key] = value
    return result


def _check_depth(value: object, left: int = _MAX_DEPTH) -> None:
    if isinstance(value, dict | list):
        if not left:
            raise RecursionError
        for part in value.values() if isinstance(value, dict) else value:
            _check_depth(part, left - 1)


def _parse_report(text: str) -> Report:
    if text.lstrip().startswith("<"):
        text = text.partition(EMBEDDED)[2].partition("</script>")[0]
        if not text:
            raise InvalidRequestError("This page holds no report.")
    data = json.loads(text, object_pairs_hook=_without_duplicate_keys)
    _check_depth(data)
    if isinstance(data, dict) and data.get("format", 1) != 1:
        message = f"Its format is {data['format']!r:.100}, and this Sandroom reads only 1."
        raise InvalidRequestError(message, "Upgrade Sandroom.")
    report = checked("report", data, Report)
    check_text("`policy`", report.policy or "")
    if not 0 < len(report.walls) <= _MAX_WALLS:
        raise InvalidRequestError(f"`walls` must have from 1 to {_MAX_WALLS} walls.")
    if not 0 <= report.created < _MAX_SECONDS:
        raise InvalidRequestError("`created` is not a time.")
    for name, wall in report.walls.items():
        waive(wall.requirements, {})
        if not all(0 <= each < _MAX_SECONDS for row in wall.latency.values() for each in row):
            raise InvalidRequestError(f"`latency` of {name!r:.100} has a sample that is no time.")
    return report


def read(path: Path) -> Report | Candidate:
    """Reads and validates a file that may come from anyone."""
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_SIZE + 1)
    except OSError as error:
        raise host_file_error(error) from None
    start = data.removeprefix(codecs.BOM_UTF8).lstrip()[:1]
    is_report = path.suffix.lower() in (".json", ".html") or start in (b"{", b"<")
    if not is_report and path.is_file():  # a pipe, read again, would seem empty
        return _read_candidate(path)
    hint = "Make one with `sandroom verify --json`, or save your own evidence as a TOML file."
    try:
        if len(data) > _MAX_SIZE:
            raise InvalidRequestError("It is larger than 16 MiB.")
        return _parse_report(data.decode("utf-8-sig"))
    except SandroomError as error:
        cause = error.message[:1000]
        hint = hint if error.hint == error.default_hint else error.hint
    except RecursionError:
        cause = f"It nests deeper than {_MAX_DEPTH} levels."
    except UnicodeError:
        cause, hint = "It is not UTF-8.", "Save it as UTF-8."
    except ValueError as error:
        cause = f"It is not valid JSON: {error}."
    raise InvalidRequestError(f"{path} cannot be read as a report. {cause}", hint)
