"""What a matplotlib figure shows, as data, in the form that E2B's clients read."""

import math
import re
from typing import Any

from matplotlib import category, dates
from matplotlib.collections import PathCollection
from matplotlib.container import BarContainer
from matplotlib.patches import Wedge

Chart = dict[str, Any]
_UNIT = re.compile(r"(?:\s\(|\[)([^()\[\]]*)[)\]]")  # as in "time (s)", but not "f(x)"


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


def _names_at(axis: Any, places: list[float]) -> list[str]:
    """Names each place on the axis after the tick that is there, or else by its number."""
    texts = axis.get_ticklabels()
    ticks = [(at, texts[n].get_text()) for n, at in enumerate(axis.get_ticklocs()[: len(texts)])]
    names = []
    for place in places:
        distance, name = min(((abs(at - place), text) for at, text in ticks), default=(1, ""))
        names.append(name if distance < 0.5 else f"{place:g}")
    return names


def _bars(axes: Any, group: Any, name: str) -> list[Chart]:
    across = int(group.orientation == "horizontal")
    labels = _names_at((axes.xaxis, axes.yaxis)[across], [b.get_center()[across] for b in group])
    return [
        {"label": label, "group": name, "value": float(group.datavalues[n])}
        for n, label in enumerate(labels)
    ]


def _is_stroke(line: Any) -> bool:
    return len(line.get_xydata()) == 2 and line.get_linestyle() != "None"


def _box(lines: list[Any], across: int) -> Chart | None:
    """Reads one box from its lines. matplotlib draws whiskers, caps, the median, then outliers."""
    along = 1 - across
    strokes = [line for line in lines if _is_stroke(line)]
    if len(strokes) < 3 or any(line.get_label() != "_nolegend_" for line in strokes[:2]):
        return None
    (first, least), (third, most), *bars = (line.get_xydata()[:, along] for line in strokes)
    has_caps = len(bars) > 2
    markers = [line for line in lines if line.get_linestyle() == "None"]
    points = markers[-1].get_xydata()[:, along] if markers else ()
    numbers = {"min": least, "first_quartile": first, "median": bars[2 * has_caps][0]}
    numbers |= {"third_quartile": third, "max": most}
    outliers = [float(point) for point in points if not least <= point <= most]
    return {name: float(number) for name, number in numbers.items()} | {"outliers": outliers}


def _boxes(axes: Any, lines: list[Any]) -> tuple[list[Chart], bool]:
    """Gives the boxes of a box plot, if it is one, and whether they lie on their sides."""
    strokes = [line.get_xydata() for line in lines if _is_stroke(line)]
    if len(strokes) < 3:
        return [], False
    across = int(strokes[2][0, 0] == strokes[2][1, 0])  # that is the first box's cap or median
    by_place: dict[float, list[Any]] = {}
    for line in lines:
        if len(places := line.get_xydata()[:, across]):
            by_place.setdefault(round((places.min() + places.max()) / 2, 6), []).append(line)
    boxes = {place: box for place, own in by_place.items() if (box := _box(own, across))}
    labels = _names_at((axes.xaxis, axes.yaxis)[across], list(boxes))
    return [{"label": labels[n], **box} for n, box in enumerate(boxes.values())], bool(across)


def _angle(wedge: Any) -> float:
    """Rounds as E2B does, since matplotlib may work the angles out in single precision."""
    angle = abs(float(wedge.theta2) - float(wedge.theta1))
    digits = 8 - math.floor(math.log10(angle)) if angle else 1
    return float(f"{angle:.{digits}g}")


def _elements(axes: Any) -> tuple[str, list[Chart], bool]:
    """Gives the kind of chart, what it shows, and whether its values run along the x axis."""
    if groups := [each for each in axes.containers if isinstance(each, BarContainer)]:
        named = [(group, _label(group, f"Group {n}")) for n, group in enumerate(groups)]
        bars = [bar for group, name in named for bar in _bars(axes, group, name)]
        return "bar", bars, groups[0].orientation == "horizontal"
    if wedges := [each for each in axes.patches if isinstance(each, Wedge)]:
        slices = [
            {"label": _label(w, ""), "angle": _angle(w), "radius": float(w.r)} for w in wedges
        ]
        return "pie", slices, False
    lines = [line for line in axes.lines if line.get_transform() == axes.transData]
    boxes, is_lying = _boxes(axes, lines)
    if boxes:
        return "box_and_whisker", boxes, is_lying
    if scatters := [each for each in axes.collections if isinstance(each, PathCollection)]:
        series = [(_label(s, f"Group {n}"), s.get_offsets()) for n, s in enumerate(scatters)]
        return "scatter", [_series(axes, *each) for each in series], False
    if lines and not any(line.get_label() == "_nolegend_" for line in lines):  # as with error bars
        series = [(_label(line, f"Line {n}"), line.get_xydata()) for n, line in enumerate(lines)]
        return "line", [_series(axes, *each) for each in series], False
    return "unknown", [], False


def _chart(axes: Any) -> Chart:
    kind, elements, is_lying = _elements(axes)
    chart = {"type": kind, "title": axes.get_title() or None, "elements": elements}
    # E2B's clients take y for the values, whichever way bars and boxes are drawn.
    x, y = (axes.yaxis, axes.xaxis) if is_lying else (axes.xaxis, axes.yaxis)
    return chart | _axis("x", x) | _axis("y", y)


def describe(figure: Any) -> Chart:
    charts = [_chart(axes) for axes in figure.axes if axes.get_label() != "<colorbar>"]
    if len(charts) == 1:
        return charts[0]
    return {"type": "superchart", "title": figure.get_suptitle() or None, "elements": charts}
