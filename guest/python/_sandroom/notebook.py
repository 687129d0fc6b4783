"""What code written for a notebook expects: ! and % lines, and its tables and charts as data."""

import ast
import builtins
import io
import json
import os
import re
import sys
from collections.abc import Callable
from typing import Any

from _sandroom import display

Parse = Callable[[str, str], ast.Module]
TABLE, CHART = "application/vnd.sandroom.table+json", "application/vnd.sandroom.chart+json"
_SPECIAL = re.compile(r"(\s*)([!%])(.*)")
_SHELL_CELL = re.compile(r"\s*%%(?:bash|sh)[ \t]*\r?\n(.*)", re.DOTALL)
_FIELD = re.compile(r"(?<![${])\{([A-Za-z_]\w*)\}")
_MAX_CELLS = 1_000_000  # of a table


def _shell(command: str) -> int:
    import subprocess

    sys.stdout.flush()
    return subprocess.call(["bash", "-c", command])


def _magic(kind: str, line: str) -> None:
    name, _, rest = line.strip().partition(" ")
    if kind == "%%":
        if code := _shell(line):
            raise ChildProcessError(f"The cell's shell exited with {code}.")
    elif kind == "!" or name == "pip":
        known = sys._getframe(1).f_globals | dict(sys._getframe(1).f_locals)
        _shell(_FIELD.sub(lambda field: str(known.get(field[1], field[0])), line))
    elif name == "cd":
        os.chdir(os.path.expanduser(rest.strip().strip("'\"") or "~"))
    elif name == "env" and (setting := re.fullmatch(r"\s*(\w+)[= ](.*)", rest)):
        os.environ[setting[1]] = setting[2]
    elif name != "matplotlib":  # figures are always inline
        raise NotImplementedError(f"%{name} is not one of %pip, %cd, %env, %matplotlib and %%bash.")


def _parse(parse: Parse, source: str, name: str) -> ast.Module:
    """Only a line that Python refuses is rewritten, so never one in a string or an expression."""
    if whole := _SHELL_CELL.fullmatch(source):
        return parse(f"__magic__('%%', {whole[1]!r})", name)
    lines = source.split("\n")
    while True:
        try:
            tree = parse("\n".join(lines), name)
            break
        except SyntaxError as error:
            # An unclosed quote or bracket in a command can be blamed on a later line.
            for number in reversed(range(min(error.lineno or 0, len(lines)))):
                if special := _SPECIAL.fullmatch(lines[number].rstrip("\r")):
                    lines[number] = f"{special[1]}__magic__({special[2]!r}, {special[3]!r})"
                    break
            else:
                raise
    if source.rstrip().endswith(";"):  # which hides the last value
        tree.body += parse("pass", name).body
    return tree


def _table(value: Any) -> dict[str, str]:
    pandas = sys.modules.get("pandas")
    if not (pandas and isinstance(value, pandas.DataFrame)) or value.size > _MAX_CELLS:
        return {}
    columns = {
        str(name): json.loads(column.to_json(orient="values", date_format="iso"))
        for name, column in value.items()
    }
    return {TABLE: json.dumps(columns)}


def _chart(value: Any) -> dict[str, str]:
    figures = sys.modules.get("matplotlib.figure")
    if not (figures and isinstance(value, figures.Figure)):
        return {}
    from _sandroom.charts import describe

    return {CHART: json.dumps(describe(value), allow_nan=False)}


def _as_data(value: Any) -> dict[str, str]:
    try:
        return _table(value) | _chart(value)
    except (ValueError, TypeError, OverflowError):  # it still has its picture or its HTML
        return {}


def install(parse: Parse) -> Parse:
    """Turns the notebook's features on, and returns the parser that cells should then use."""
    vars(builtins)["__magic__"] = _magic
    display.formatters.append(_as_data)
    for stream in (sys.stdout, sys.stderr):
        assert isinstance(stream, io.TextIOWrapper)
        stream.reconfigure(line_buffering=True, write_through=False)  # a line arrives whole
    return lambda source, name: _parse(parse, source, name)
