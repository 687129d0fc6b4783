"""A matplotlib backend that draws with Agg, and whose show() adds to the cell's outputs."""

from matplotlib.backends.backend_agg import FigureCanvasAgg

from _sandroom.display import collect_figures

FigureCanvas = FigureCanvasAgg


def show(*_: object, **__: object) -> None:
    collect_figures()
