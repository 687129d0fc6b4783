"""python -m _sandroom: a cell runner with nothing preloaded."""

from _sandroom import cells

cells.prepare()
cells.serve()
