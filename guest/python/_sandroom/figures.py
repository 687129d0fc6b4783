"""A matplotlib backend that draws with Agg, and whose show() adds to the cell's outputs."""

from matplotlib.backend_bases import FigureManagerBase
from matplotlib.backends.backend_agg import FigureCanvasAgg

from _sandroom import display


class FigureManager(FigureManagerBase):
    def show(self) -> None:
        display.show_figure(self.canvas.figure)


class FigureCanvas(FigureCanvasAgg):
    manager_class = FigureManager


def show(*_: object, **__: object) -> None:
    display.show_figures()
