"""Loads IPython, and has it translate a cell that is not plain Python. shell.py sets it up."""

import re
from typing import Any

from _sandroom import display, imports

_COMMAND = re.compile(r"^\s*(?:[\w, ]+=\s*)?[!%?]|\?\s*$", re.MULTILINE)
_PASTED = re.compile(r"\A(?:[ \t\r]*\n)*[ \t]+\S|^\s*(?:>>>|In \[\d*\]:)", re.MULTILINE)
_BARE_MAGIC = re.compile(r"\s*(?:pip|conda|uv|ls|cd|cat|mkdir|env|time|timeit|run) .*\s*")

shell: Any = None
_is_starting = False


class IPythonUnavailable(ImportError):
    pass


def start() -> Any:
    """Returns IPython's shell, which is made on first use."""
    global shell, _is_starting
    if shell:
        return shell
    _is_starting = True
    try:
        shell = imports.without_workspace(_make_shell)
    except Exception as error:
        raise IPythonUnavailable(
            f"This cell needs IPython, which did not load: {error}. Sandroom's own copy needs "
            "Python 3.11 or later. Run `pip install --upgrade ipython` in the room or its image."
        ) from None
    finally:
        _is_starting = False
    return shell


def _make_shell() -> Any:
    import warnings

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # such as that the home folder is read-only
        from _sandroom.shell import make_shell

        return make_shell(display.runner)


def start_if_imported() -> None:
    """Code that has imported IPython expects get_ipython() and display() to work."""
    if display.runner and not _is_starting:
        try:  # noqa: SIM105
            start()
        except IPythonUnavailable:  # the import itself succeeded, and a magic will name the cause
            pass


def may_be_special(source: str) -> bool:
    """Whether IPython could make sense of a cell that Python refuses. A typo must not load it."""
    patterns = (_COMMAND.search, _PASTED.search, _BARE_MAGIC.fullmatch)
    return bool(shell) or any(matches(source) for matches in patterns)


def translate(source: str) -> str:
    """Returns the cell as Python. IPython drops blank lines at the top, which we keep."""
    blank = source[: len(source) - len(source.lstrip())].count("\n")
    return "\n" * blank + str(start().transform_cell(source))
