"""python -m _sandroom.preloaded MODULE...: a cell runner that imports the modules first."""

import os
import sys

from _sandroom import cells

cells.prepare()
cells.preload(sys.argv[1:])
os.write(0, b"r")  # tells the host that it is ready
cells.serve()
