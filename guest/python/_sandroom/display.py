"""Turns a cell's values into plain data and MIME bundles."""

import binascii
import io
import json
import math
import sys
from collections.abc import Callable
from typing import Any

_METHODS = {
    "text/html": "_repr_html_",
    "text/markdown": "_repr_markdown_",
    "text/latex": "_repr_latex_",
    "image/svg+xml": "_repr_svg_",
    "image/png": "_repr_png_",
    "image/jpeg": "_repr_jpeg_",
}
_MAX_DEPTH = 64
_outputs: list[dict[str, str]] = []
describers: list[Callable[[Any], dict[str, str]]] = []  # of further types


class _NotPlain(Exception):
    pass


class _Plainer:
    """JSON's types only. `budget` bounds the work on huge or self-sharing values."""

    def __init__(self, budget: int) -> None:
        self.budget = budget

    def convert(self, value: Any, depth: int = 0) -> Any:
        self.budget -= 1 + (len(value) if isinstance(value, str) else 0)
        if self.budget < 0 or depth > _MAX_DEPTH:
            raise _NotPlain
        numpy = sys.modules.get("numpy")
        if numpy and isinstance(value, numpy.generic | numpy.ndarray):
            if value.size > self.budget or value.dtype.kind in "mM":
                raise _NotPlain
            value = value.tolist()
        if value is None or isinstance(value, str | bool):
            return value
        if isinstance(value, int) and value.bit_length() < 4096:
            return value
        if isinstance(value, float) and math.isfinite(value):
            return value
        if isinstance(value, list | tuple):
            return [self.convert(item, depth + 1) for item in value]
        if isinstance(value, dict) and all(isinstance(key, str) for key in value):
            return {key: self.convert(item, depth + 1) for key, item in value.items()}
        raise _NotPlain


def _as_text(data: str | bytes) -> str:
    return data if isinstance(data, str) else binascii.b2a_base64(data, newline=False).decode()


def _bundle(value: object) -> dict[str, str]:
    bundle = {mime: text for describer in describers for mime, text in describer(value).items()}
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
    text = repr(value)
    if bundle := _bundle(value):
        _outputs.append({"text/plain": text, **bundle})
    plainer = _Plainer(limit)
    try:
        return {"text": text, "value": plainer.convert(value)}
    except _NotPlain:
        return {"text": text, "truncated": plainer.budget < 0}


def encode(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False).encode(errors="replace")


def fit(reply: dict[str, Any], limit: int) -> dict[str, Any]:
    """Holds the value, the outputs and each text to `limit`. The host refuses much more."""
    for holder, keys in ((reply, ["text"]), (reply.get("error", {}), ["message", "traceback"])):
        for key in keys:
            while len(encode(text := holder.get(key, ""))) > limit:
                holder[key], reply["truncated"] = text[: min(len(text), limit) * 7 // 8], True
    if "value" in reply and len(encode(reply["value"])) > limit:
        reply["value"], reply["truncated"] = None, True
    reply["outputs"] = []
    for output in _outputs:
        if (size := len(encode(output))) <= limit:
            reply["outputs"].append(output)
            limit -= size
        else:
            reply["truncated"] = True
    _outputs.clear()
    return reply
