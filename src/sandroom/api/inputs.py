"""A cell's `inputs`: data that becomes its variables, without being quoted into its code."""

import json
import keyword
import re
import unicodedata
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from sandroom.api import tagged
from sandroom.api.errors import InvalidRequestError
from sandroom.api.specs import check_text

# Reserved words, and globals that cannot be assigned or that later inputs need.
JAVASCRIPT_WORDS = re.compile(
    "arguments|await|break|case|catch|class|const|continue|debugger|default|delete|do|else|enum"
    "|eval|export|extends|false|finally|for|function|if|implements|import|in|instanceof|interface"
    "|let|new|null|package|private|protected|public|return|static|super|switch|this|throw|true|try"
    "|typeof|var|void|while|with|yield|undefined|NaN|Infinity|globalThis|JSON"
)
# Variables that bash sets itself, or whose values it runs or expands.
_BASH_WORDS = re.compile(
    r"_|__sandroom\w*|BASH\w*|COMP_\w+|EPOCH\w+|HIST\w+|PS\d|PROMPT_COMMAND|MAIL(CHECK|PATH)?"
    "|DIRSTACK|ENV|E?UID|FUNCNAME|GROUPS|IFS|LINENO|OPTIND|PIPESTATUS|POSIXLY_CORRECT|PPID"
    "|S?RANDOM|SECONDS|SHELLOPTS|TMOUT"
)
_R_WORDS = re.compile(
    r"if|else|repeat|while|function|for|in|next|break|TRUE|FALSE|NULL|Inf|NaN|NA|NA_\w+_"
)


def _is_python_name(name: str) -> bool:
    is_special = keyword.iskeyword(name) or re.fullmatch("host|__.*__", name)
    # Python normalises the names in code, so no code could read any other.
    return name.isidentifier() and not is_special and unicodedata.is_normalized("NFKC", name)


def _is_javascript_name(name: str) -> bool:
    is_special = name == "host" or JAVASCRIPT_WORDS.fullmatch(name)
    return name.replace("$", "_").isidentifier() and not is_special


_IS_NAME: dict[str, Callable[[str], object]] = {
    "python": _is_python_name,
    "javascript": _is_javascript_name,
    "bash": lambda name: name.isascii() and name.isidentifier() and not _BASH_WORDS.fullmatch(name),
    "r": lambda name: (
        re.fullmatch(r"[A-Za-z][A-Za-z0-9_.]*", name) and not _R_WORDS.fullmatch(name)
    ),
}


class _HasInputs(Protocol):
    @property
    def inputs(self) -> dict[str, Any] | None: ...

    @property
    def is_tagged(self) -> bool: ...


def cannot_cross(name: str, error: Exception) -> InvalidRequestError:
    return InvalidRequestError(
        f"The input {name!r:.80} cannot be passed: {error}.",
        "Pass plain data, dates, decimals, UUIDs, enums, dataclasses or Pydantic models.",
    )


def _checked_dict(inputs: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(inputs, Mapping) or not all(isinstance(name, str) for name in inputs):
        raise InvalidRequestError("inputs takes a dict of variables' names to their values.")
    return dict(inputs)


def checked_names(inputs: Mapping[str, Any], language: str) -> dict[str, Any]:
    """Returns the inputs, or raises if one cannot be a variable of that language."""
    values = _checked_dict(inputs)
    for name in values:
        if not _IS_NAME[language](name):
            raise InvalidRequestError(
                f"{name!r:.80} cannot name an input of a {language} cell.",
                "Use a plain variable's name that is not reserved, such as user_id.",
            )
    return values


def fields(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Gives the fields in which an operation carries these inputs."""
    values = _checked_dict(inputs)
    try:
        return tagged.encode({"inputs": values}, takes_records=True)
    except (TypeError, ValueError):
        for name, value in values.items():  # only to learn which one it was
            try:
                tagged.encode({"inputs": {name: value}}, takes_records=True)
            except (TypeError, ValueError) as error:
                raise cannot_cross(name, error) from None
        raise


def read(op: _HasInputs, language: str) -> dict[str, Any]:
    """Gives an operation's inputs as Python values, for a cell of that language."""
    try:
        values = tagged.decode({"inputs": op.inputs or {}, "is_tagged": op.is_tagged})["inputs"]
    except ValueError as error:
        raise InvalidRequestError(f"The inputs cannot be read: {error}.") from None
    return checked_names(values, language)


def as_json(value: Any) -> Any:
    """Gives plain JSON data, with text for what JSON lacks. Raises TypeError if there is none."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list | tuple | set | frozenset):
        return [as_json(item) for item in value]
    if not isinstance(value, dict):
        return tagged.as_text(value)
    record = {tagged.key_text(key): as_json(item) for key, item in value.items()}
    if len(record) < len(value):
        raise TypeError("two of its keys are the same as text")
    return record


def shell_variables(values: Mapping[str, Any]) -> dict[str, str]:
    """Gives each input as a shell holds it: text as it is, and anything else as JSON."""
    variables = {}
    for name, value in values.items():
        try:
            data = as_json(value)
            variables[name] = (
                data if isinstance(data, str) else json.dumps(data, ensure_ascii=False)
            )
        except (TypeError, ValueError) as error:
            raise cannot_cross(name, error) from None
        check_text(f"The input {name!r:.80}", variables[name])
    return variables
