"""What a matplotlib figure shows, as data, in the form that E2B's clients read."""

import math
import re
from typing import Any

from matplotlib import category, dates
from matplotlib.collections import PathCollection
from matplotlib.container import BarContainer
from matplotlib.patches import Wedge

Chart = dict[str, Any]
_UNIT = re.compile(r"[(\[]([^()\[\]]*)[)\]]\s*$")


def _label(artist: Any, otherwise: str) -> str:
    label = str(artist.get_label() or "_")
    return otherwise if label.startswith("_") else label


def _scale(axis: Any) -> str:
    if isinstance(axis.get_major_locator(), dates.DateLocator):
        return "datetime"
    return "categorical" if isinstance(axis.units, category.UnitData) else str(axis.get_scale())


def _values(axis: Any, numbers: Any) -> list[Any]:
    scale, finite = _scale(axis), [float(n) if math.isfinite(n) else None for n in numbers]
    if scale == "datetime":
        return [None if n is None else dates.num2date(n).isoformat() for n in finite]
    if scale == "categorical":
        return [None if n is None else axis.get_major_formatter()(n) for n in finite]
    return finite


def _axis(name: str, axis: Any) -> Chart:
    label = axis.get_label().get_text() or None
    unit = _UNIT.search(label or "")
    fields = {
        "label": label,
        "unit": unit and unit[1],
        "scale": _scale(axis),
        "ticks": _values(axis, axis.get_ticklocs()),
        "tick_labels": [text.get_text() for text in axis.get_ticklabels()],
    }
    return {f"{name}_{field}": value for field, value in fields.items()}


def _series(axes: Any, label: str, points: Any) -> Chart:
    xs, ys = _values(axes.xaxis, points[:, 0]), _values(axes.yaxis, points[:, 1])
    return {"label": label, "points": [[x, y] for x, y in zip(xs, ys, strict=True)]}


def _bars(axes: Any, group: Any, name: str) -> list[Chart]:
    is_vertical = group.orientation != "horizontal"
    axis = axes.xaxis if is_vertical else axes.yaxis
    texts = axis.get_ticklabels()
    ticks = [(place, texts[n].get_text()) for n, place in enumerate(axis.get_ticklocs())]
    bars = []
    for n, bar in enumerate(group):
        middle = bar.get_center()[0 if is_vertical else 1]
        distance, label = min(((abs(at - middle), text) for at, text in ticks), default=(1, ""))
        label = label if distance < 0.5 else f"{middle:g}"
        bars.append({"label": label, "group": name, "value": float(group.datavalues[n])})
    return bars


def _elements(axes: Any) -> tuple[str, list[Chart]]:
    if groups := [each for each in axes.containers if isinstance(each, BarContainer)]:
        named = [(group, _label(group, f"Group {n}")) for n, group in enumerate(groups)]
        return "bar", [bar for group, name in named for bar in _bars(axes, group, name)]
    if wedges := [each for each in axes.patches if isinstance(each, Wedge)]:
        return "pie", [
            {"label": _label(w, ""), "angle": float(w.theta2 - w.theta1), "radius": float(w.r)}
            for w in wedges
        ]
    if scatters := [each for each in axes.collections if isinstance(each, PathCollection)]:
        return "scatter", [
            _series(axes, _label(scatter, f"Group {n}"), scatter.get_offsets())
            for n, scatter in enumerate(scatters)
        ]
    lines = [line for line in axes.lines if line.get_transform() == axes.transData]
    if lines and not any(line.get_label() == "_nolegend_" for line in lines):  # as in a box plot
        return "line", [
            _series(axes, _label(line, f"Line {n}"), line.get_xydata())
            for n, line in enumerate(lines)
        ]
    return "unknown", []


def _chart(axes: Any) -> Chart:
    kind, elements = _elements(axes)
    chart = {"type": kind, "title": axes.get_title() or None, "elements": elements}
    return chart | _axis("x", axes.xaxis) | _axis("y", axes.yaxis)


def describe(figure: Any) -> Chart:
    charts = [_chart(axes) for axes in figure.axes if axes.get_label() != "<colorbar>"]
    if len(charts) == 1:
        return charts[0]
    return {"type": "superchart", "title": figure.get_suptitle() or None, "elements": charts}
