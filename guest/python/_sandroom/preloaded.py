"""python -m _sandroom.preloaded MODULE...: a cell runner that imports those first, and says so."""

import importlib
import os
import sys
import traceback

from _sandroom import cells

cells.prepare()
for name in sys.argv[1:]:
    try:
        importlib.import_module(name)
    except BaseException as error:
        sys.exit("".join(traceback.format_exception_only(error)))
os.write(0, b"r")
cells.serve()
