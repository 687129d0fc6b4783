"""Acts when a cell first imports certain modules, so that a cell that does not pays nothing."""

import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

BUNDLE = "/.sandroom/python/ipython.zip"
# Each has a function in libraries.py, whose name has _ for each dot.
_ADAPTED = {
    "IPython",
    "PIL.ImageShow",
    "concurrent.futures.thread",
    "matplotlib",
    "multiprocessing",
    "plotly.io._renderers",
    "threading",
}


def _adapt(module: ModuleType) -> None:
    from _sandroom import libraries

    getattr(libraries, module.__name__.replace(".", "_").lower())(module)


def adapt_if_imported(name: str) -> None:
    if module := sys.modules.get(name):
        _adapt(module)


def without_workspace(work: Callable[[], Any]) -> Any:
    """Keeps a user's random.py or token.py from standing in for a module that `work` needs."""
    places = [place for place, folder in enumerate(sys.path) if folder == ""]
    sys.path[:] = filter(None, sys.path)
    try:
        return work()
    finally:
        for place in places:
            sys.path.insert(place, "")


class _Loader:
    """Stands in for a module's loader until the module runs, and adapts the module afterwards."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        if module.__name__ == "IPython":
            without_workspace(lambda: self._loader.exec_module(module))
        else:
            self._loader.exec_module(module)
        _adapt(module)


class _Adapter:
    """The first finder. It finds nothing of its own."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in _ADAPTED:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                if spec.loader:
                    spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
                return spec
        return None


class _Bundle:
    """The last finder, which supplies IPython where the room has none of its own.

    The bundle is not on sys.path. So it shadows nothing, and neither pip nor a child sees it.
    """

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        ipython = getattr(sys.modules.get("IPython"), "__file__", None) or ""
        is_wanted = name == "IPython" or (path is None and ipython.startswith(BUNDLE))
        if not is_wanted or sys.version_info < (3, 11) or not os.path.exists(BUNDLE):
            return None
        from zipimport import zipimporter

        return zipimporter(BUNDLE).find_spec(name)


def install() -> None:
    sys.meta_path[:] = [_Adapter(), *sys.meta_path, _Bundle()]
    for name in _ADAPTED:
        adapt_if_imported(name)  # as by a .pth file
