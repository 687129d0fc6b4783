"""Turns a cell's values into plain data and MIME bundles."""

import binascii
import io
import json
import sys
from collections.abc import Callable
from typing import Any

from _sandroom import tagged

_METHODS = {
    "text/html": "_repr_html_",
    "text/markdown": "_repr_markdown_",
    "text/latex": "_repr_latex_",
    "image/svg+xml": "_repr_svg_",
    "image/png": "_repr_png_",
    "image/jpeg": "_repr_jpeg_",
}
_outputs: list[dict[str, str]] = []
formatters: list[Callable[[Any], dict[str, str]]] = []  # each adds further MIME types to a bundle


def _repr(value: object) -> str:
    """Lifts Python's limit on the digits of an integer, or a long one would fail the cell."""
    if not hasattr(sys, "set_int_max_str_digits"):
        return repr(value)
    digits = sys.get_int_max_str_digits()
    try:
        sys.set_int_max_str_digits(0)
        return repr(value)
    finally:
        sys.set_int_max_str_digits(digits)


def _as_text(data: str | bytes) -> str:
    return data if isinstance(data, str) else binascii.b2a_base64(data, newline=False).decode()


def _bundle(value: object) -> dict[str, str]:
    bundle = {mime: text for formatter in formatters for mime, text in formatter(value).items()}
    figures = sys.modules.get("matplotlib.figure")
    if figures and isinstance(value, figures.Figure):
        image = io.BytesIO()
        value.savefig(image, format="png", bbox_inches="tight")
        if pyplot := sys.modules.get("matplotlib.pyplot"):
            pyplot.close(value)
        return {"image/png": _as_text(image.getvalue()), **bundle}
    for mime, name in _METHODS.items():
        data = getattr(value, name)() if hasattr(type(value), name) else None
        data = data[0] if isinstance(data, tuple) else data  # (data, metadata)
        if isinstance(data, str | bytes):
            bundle[mime] = _as_text(data)
    return bundle


def display(*values: object) -> None:
    """Adds values to the cell's outputs."""
    _outputs.extend({"text/plain": repr(value), **_bundle(value)} for value in values)


def collect_figures() -> None:
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        display(*map(pyplot.figure, pyplot.get_fignums()))


def describe(value: object, limit: int) -> dict[str, Any]:
    """Returns the reply's fields for a cell's value, and adds its rich forms to the outputs."""
    text = _repr(value)
    if bundle := _bundle(value):
        _outputs.append({"text/plain": text, **bundle})
    try:
        return {"text": text, **tagged.encode({"value": value}, limit)}
    except Exception as error:  # the value's own methods run while it is written
        is_large = isinstance(error, tagged.TooLarge)
        return {"text": text, "value_omitted": str(error)[:200], "truncated": is_large}


def encode(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False).encode(errors="replace")


def truncate(reply: dict[str, Any], limit: int) -> dict[str, Any]:
    """Adds the outputs to a reply, and cuts the value, the outputs and each text to `limit`.

    The host refuses a reply that is much larger.
    """
    for holder, keys in ((reply, ["text"]), (reply.get("error", {}), ["message", "traceback"])):
        for key in keys:
            while len(encode(text := holder.get(key, ""))) > limit:
                holder[key] = text[: min(len(text), limit) * 7 // 8]
                reply["truncated"] = True
    if "value" in reply and len(encode(reply["value"])) > limit:
        reply.update(value=None, value_omitted="it is too large", truncated=True)
    reply["outputs"] = []
    for output in _outputs:
        if (size := len(encode(output))) <= limit:
            reply["outputs"].append(output)
            limit -= size
        else:
            reply["truncated"] = True
    _outputs.clear()
    return reply
