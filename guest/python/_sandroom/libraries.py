"""Makes libraries act as they do in Jupyter. imports.py calls each function with its module."""

import os
import sys
import types
from typing import Any

from _sandroom import display, output


def ipython(_: Any) -> None:
    from _sandroom import notebook

    notebook.start_if_imported()


def matplotlib(module: Any) -> None:
    """It is not set with MPLBACKEND, since a child process has no cell to show a figure in."""
    if not os.environ.get("MPLBACKEND"):
        module.rcParams["backend"] = display.BACKEND


def pil_imageshow(module: Any) -> None:
    if viewer := getattr(module, "IPythonViewer", None):
        module.register(viewer(), 0)  # ahead of any desktop program


def plotly_io__renderers(module: Any) -> None:
    """plotly shows nothing without nbformat, though it only looks at that package's version."""
    if getattr(module, "nbformat", None) is None:
        module.nbformat = types.SimpleNamespace(__version__="5.0")
    if not os.environ.get("PLOTLY_RENDERER"):
        module.renderers.default = "plotly_mimetype"


def multiprocessing(module: Any) -> None:
    """Python 3.14 starts workers from a server, which lacks the functions that cells define.

    set_start_method would make a cell's own call of that fail.
    """
    if sys.version_info >= (3, 14):
        module.context._default_context._default_context = module.get_context("fork")


def threading(module: Any) -> None:
    """A thread's output belongs to the cell that started it."""
    start = module.Thread.start

    def start_for_cell(self: Any) -> None:
        self._sandroom_origin = output.current_origin()
        start(self)

    module.Thread.start = start_for_cell


def concurrent_futures_thread(module: Any) -> None:
    """A pool's threads outlast their cell, so each job belongs to the cell that submitted it."""
    submit = module.ThreadPoolExecutor.submit

    def submit_for_cell(self: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if type(self).__name__ == "InterpreterPoolExecutor":  # which pickles its jobs
            return submit(self, function, *args, **kwargs)
        cell = output.current_origin()

        def job() -> Any:
            output.origin.set(cell)
            return function(*args, **kwargs)

        return submit(self, job)

    module.ThreadPoolExecutor.submit = submit_for_cell
