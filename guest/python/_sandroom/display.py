"""Turns a cell's values into plain data and MIME bundles.

IPython does the formatting once it is loaded. Until then the _repr_*_ methods are called here, so
that a DataFrame or a figure does not have to wait for it.
"""

import binascii
import io
import json
import sys
from collections.abc import Callable
from typing import Any

from _sandroom import output, tagged
from _sandroom.output import encode

Bundle = dict[str, Any]
BACKEND = "module://_sandroom.figures"
_METHODS = {
    "text/html": "_repr_html_",
    "text/markdown": "_repr_markdown_",
    "text/latex": "_repr_latex_",
    "image/svg+xml": "_repr_svg_",
    "image/png": "_repr_png_",
    "image/jpeg": "_repr_jpeg_",
    "application/pdf": "_repr_pdf_",
    "application/json": "_repr_json_",
    "application/javascript": "_repr_javascript_",
}
_SETS_TEXT = ("_repr_pretty_", "_repr_mimebundle_")
runner: Any = None  # of cells.py; it is None while modules are preloaded
formatters: list[Callable[[Any], Bundle]] = []  # each adds further MIME types to a bundle
reported: list[BaseException] = []  # errors that did not end the cell, though they fail it
_page = 0  # changes with each cell, and whenever its outputs are cleared


def loaded_shell() -> Any:
    return getattr(sys.modules.get("_sandroom.notebook"), "shell", None)


def get_ipython() -> Any:
    """Returns IPython's shell."""
    from _sandroom import notebook

    return notebook.start()


def report(error: BaseException) -> None:
    if output.current_origin() == output.running:
        reported.append(error)
    else:
        sys.excepthook(type(error), error, error.__traceback__)


def text_of(value: object) -> str:
    """Lifts Python's limit on the digits of an integer, or a long one would fail the cell."""
    if not hasattr(sys, "set_int_max_str_digits"):
        return repr(value)
    digits = sys.get_int_max_str_digits()
    try:
        sys.set_int_max_str_digits(0)
        return repr(value)
    finally:
        sys.set_int_max_str_digits(digits)


def _has(value: object, method: str) -> bool:
    """A class has its instances' methods, and a mock or a proxy claims to have any."""
    return hasattr(type(value), method) and callable(getattr(value, method, None))


def _call(value: object, method: str, **options: object) -> Any:
    try:
        data = getattr(value, method)(**options) if _has(value, method) else None
    except NotImplementedError:
        return None
    except Exception as error:  # the value still has its other forms
        report(error)
        return None
    return data[0] if isinstance(data, tuple) else data  # (data, metadata)


def _draw(figure: Any) -> bytes:
    image = io.BytesIO()
    figure.savefig(image, format="png", bbox_inches="tight")
    figure.stale = False
    return image.getvalue()


def _is_figure(value: object) -> bool:
    figures = sys.modules.get("matplotlib.figure")
    return bool(figures and isinstance(value, figures.Figure))


def _is_shown(figure: Any) -> bool:
    """Whether this cell has already shown the figure as it is now."""
    page, shown = vars(figure).get("_sandroom_shown", (None, None))
    return page == _page and (not figure.stale or hash(_draw(figure)) == shown)


def forget_shown() -> None:
    global _page
    _page += 1


def further_forms(value: object) -> Bundle:
    bundle = {mime: data for formatter in formatters for mime, data in formatter(value).items()}
    if _is_figure(value):
        bundle["image/png"] = _draw(value)
        vars(value)["_sandroom_shown"] = _page, hash(bundle["image/png"])
    return bundle


def _bundle(value: object) -> Bundle:
    """Is empty for a value that has shown itself."""
    shell = loaded_shell()
    if not shell and (_has(value, "_ipython_display_") or _has(value, "_repr_pretty_")):
        try:  # noqa: SIM105 (contextlib is slow to import)
            shell = get_ipython()
        except ImportError:
            pass
    if shell:
        return dict(shell.display_formatter.format(value)[0])
    bundle = dict(_call(value, "_repr_mimebundle_", include=None, exclude=None) or {})
    for mime, method in _METHODS.items():
        data = bundle.get(mime) or _call(value, method)
        if isinstance(data, dict | list if mime == "application/json" else str | bytes):
            bundle[mime] = data
    return {"text/plain": text_of(value), **further_forms(value), **bundle}


def _for_json(value: Any) -> object:
    if isinstance(value, bytes):
        return binascii.b2a_base64(value, newline=False).decode()
    for method in ("tolist", "isoformat"):
        if hasattr(value, method):
            return getattr(value, method)()
    return list(value) if isinstance(value, set | frozenset) else str(value)


def publish(kind: str, bundle: Bundle, display_id: str | None = None) -> None:
    data = {}
    for mime, form in bundle.items():
        if isinstance(form, str | bytes) or not mime.endswith(("/json", "+json")):
            data[mime] = form if isinstance(form, str) else str(_for_json(form))
        else:  # NaN and the infinities become text
            data[mime] = json.loads(json.dumps(form, default=_for_json), parse_constant=str)
    output.send(kind, data=data, display_id=display_id)


def display(*values: object, **options: object) -> Any:
    """Adds values to the cell's outputs. It takes the options of IPython.display.display."""
    if options or loaded_shell():
        get_ipython()
        return sys.modules["IPython.core.display_functions"].display(*values, **options)
    for bundle in filter(None, map(_bundle, values)):
        publish("display", bundle)
    return None


def show_figure(figure: Any) -> None:
    if not _is_shown(figure):
        display(figure)


def _open_figures() -> list[Any]:
    helpers = sys.modules.get("matplotlib._pylab_helpers")
    managers = helpers.Gcf.get_all_fig_managers() if helpers else []
    return [it.canvas.figure for it in sorted(managers, key=lambda it: it.num)]


def show_figures() -> None:
    """Shows pyplot's figures, and closes them."""
    try:
        for figure in _open_figures():
            show_figure(figure)
    finally:
        close_figures()


def close_figures() -> None:
    if _open_figures():
        sys.modules["matplotlib._pylab_helpers"].Gcf.destroy_all()


def describe(value: object, limit: int) -> dict[str, Any]:
    """Returns the reply's fields for a cell's value, and sends its rich forms as an output."""
    bundle = {} if _is_figure(value) and _is_shown(value) else _bundle(value)
    text = bundle.get("text/plain")
    if not isinstance(text, str) or any(_has(value, method) for method in _SETS_TEXT):
        text = text_of(value)
    if bundle and bundle != {"text/plain": text}:
        publish("result", bundle)
    elif bundle and _open_figures():  # which come after it
        publish("result", bundle if formatters else {})  # E2B is streamed only what has data
    reply = {"text": text, "is_shown": not bundle}
    try:
        return reply | tagged.encode({"value": value}, limit)
    except Exception as error:  # the value's own methods run while it is written
        is_large = isinstance(error, tagged.TooLarge)
        return reply | {"value_omitted": str(error)[:200], "truncated": is_large}


def truncate(reply: dict[str, Any], limit: int) -> dict[str, Any]:
    """Cuts a reply's value and each of its texts to `limit`.

    The host refuses a reply that is much larger.
    """
    for holder, keys in ((reply, ["text"]), (reply.get("error", {}), ["message", "traceback"])):
        for key in keys:
            while len(encode(text := holder.get(key) or "")) > limit:
                holder[key] = text[: min(len(text), limit) * 7 // 8]
                reply["truncated"] = True
    if "value" in reply and len(encode(reply["value"])) > limit:
        reply.update(value=None, value_omitted="it is too large", truncated=True)
    return reply
