"""python compile_bundle.py ZIP: adds this Python's bytecode to the zip of IPython.

A zip has no cache, so each room would otherwise compile IPython anew. The host runs this once.
"""

import importlib.util
import marshal
import sys
import warnings
import zipfile

_RARELY_USED = (
    "pygments/lexers/",
    "pygments/formatters/",
    "pygments/styles/",
    "pexpect/",
    "IPython/terminal/",
    "IPython/testing/",
    "IPython/sphinxext/",
)
_USED_ANYWAY = ("/__init__.py", "/_mapping.py", "/python.py")
_UNCHECKED_HASH = (1).to_bytes(4, "little") + bytes(8)


def main(path: str) -> None:
    warnings.simplefilter("ignore")
    with zipfile.ZipFile(path, "a") as bundle:
        for name in bundle.namelist():
            is_used = not name.startswith(_RARELY_USED) or name.endswith(_USED_ANYWAY)
            if name.endswith(".py") and is_used:
                code = compile(bundle.read(name), f"/.sandroom/python/ipython.zip/{name}", "exec")
                data = importlib.util.MAGIC_NUMBER + _UNCHECKED_HASH + marshal.dumps(code)
                bundle.writestr(zipfile.ZipInfo(f"{name}c"), data)


if __name__ == "__main__":
    main(sys.argv[1])
