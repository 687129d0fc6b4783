"""Declares host functions in TypeScript or Python, for a model's prompt."""

from collections.abc import Mapping

from sandroom.api.calls import described, is_async
from sandroom.api.declarations.python import Python
from sandroom.api.declarations.schemas import Parameters
from sandroom.api.declarations.typescript import TypeScript
from sandroom.api.declarations.writer import Declared, Writer
from sandroom.api.errors import InvalidRequestError
from sandroom.api.specs import Function, MissingFunction

_WRITERS: dict[str, type[Writer]] = {
    **dict.fromkeys(("typescript", "ts", "javascript", "js"), TypeScript),
    **dict.fromkeys(("python", "python3", "py"), Python),
}


def _declared(name: str, granted: Function) -> Declared:
    granted = described(granted)
    notes = [granted.description or ""]
    needs_approval = granted.approval
    if needs_approval:
        notes.append("Needs approval: a call waits for it, and fails if it is denied.")
    if granted.max_calls is not None:
        notes.append(f"Calls allowed in all: {granted.max_calls}.")
    if isinstance(granted, MissingFunction):
        notes.append("Not available now: the host has yet to give it again.")
    return Declared(
        name,
        "\n".join(filter(None, notes)),
        Parameters(granted.input_schema),
        granted.output_schema or {},
        gives_promise=granted.approval or is_async(granted.function),
    )


def describe(functions: Mapping[str, Function], language: str) -> str:
    """Gives the declarations as one module, or "" if there are no functions."""
    if str(language).lower() not in _WRITERS:
        raise InvalidRequestError(
            f"There are no declarations in {language!r:.80}.", 'Use "typescript" or "python".'
        )
    declared = [_declared(name, granted) for name, granted in functions.items()]
    return _WRITERS[language.lower()](declared).module() if declared else ""
