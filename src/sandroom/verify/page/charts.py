"""Latency: each sample as a dot, on one logarithmic scale for all walls."""

import math
import statistics
from collections.abc import Mapping

from sandroom.verify.page.markup import Html, section, tag, words
from sandroom.verify.report import WallReport

_MAX_DOTS = 200
_LEAD = (
    "A dot is a sample, the solid line the median, and the dashed line the 95th percentile (p95), "
    "by nearest rank: with fewer than 20 samples, that is the slowest. Scales are logarithmic."
)


def _duration(seconds: float) -> str:
    scaled, unit = (seconds * 1000, "ms") if seconds < 1 else (seconds, "s")
    return f"{float(f'{scaled:.3g}'):g} {unit}"


def _log(seconds: float) -> float:
    return math.log10(max(seconds, 1e-6))


def _chart(name: str, rows: Mapping[str, list[float]]) -> Html:
    low = math.floor(_log(min(samples[0] for samples in rows.values())))
    high = math.floor(_log(max(samples[-1] for samples in rows.values()))) + 1
    ticks = [10.0**power for power in range(low, high + 1)]
    if high - low == 1:
        ticks += [2 * ticks[0], 5 * ticks[0]]

    def x(seconds: float) -> str:
        return f"{(_log(seconds) - low) / (high - low):.2%}"

    def line(kind: str, seconds: float) -> Html:
        return tag(f"line.{kind}", x1=x(seconds), x2=x(seconds), y1=0, y2=30)

    strips = []
    for wall, samples in rows.items():
        median, p95 = statistics.median(samples), samples[math.ceil(len(samples) * 95 / 100) - 1]
        figures = f"median {_duration(median)}, p95 {_duration(p95)}, n = {len(samples)}"
        shown = samples[
            :: -math.ceil(len(samples) / _MAX_DOTS)
        ]  # thinned out, but with the slowest
        dots = (tag("circle", cx=x(each), cy=9 + i % 3 * 6, r=3.5) for i, each in enumerate(shown))
        marks = [line("grid", tick) for tick in ticks], dots, line("mid", median), line("tail", p95)
        strips.append(tag("p", tag("b", wall), tag("span.quiet", figures)))
        strips.append(tag("svg", marks, height=30, role="img", aria_label=f"{wall}: {figures}"))
    labels = (tag("text", _duration(tick), x=x(tick), y=14) for tick in ticks)
    axis = tag("svg", labels, height=18, aria_hidden="true")
    return tag("figure.panel", tag("figcaption", words(name)), strips, axis)


def latency(walls: Mapping[str, WallReport]) -> Html:
    charts: dict[str, dict[str, list[float]]] = {}
    for wall, report in walls.items():
        for name, samples in report.latency.items():
            if samples:
                charts.setdefault(name, {})[wall] = sorted(samples)
    figures = [_chart(name, rows) for name, rows in charts.items()]
    return section("Latency", _LEAD, tag("div.charts", figures)) if figures else Html()
