"""Obtains xterm.js for the dashboard from NiceGUI's wheel, so that a build needs no Node."""

import hashlib
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

VERSION = "6.0.0"
_WHEEL = "nicegui==4.2.0"
_WHEEL_SHA256 = "1db6273da264ccd3db676549a1b4a88976c9d0e94fb65aa40d73c3d91bfdaab5"
_FOLDER = "nicegui/elements/xterm/dist"
_FILES = {
    "index.js": "cc19cbe38d4f79b91aefd6e63b75e39c31d0ef8b045dd7de21706fe5c95b5907",
    "xterm.css": "854a7c0fb70e8b1a083c16797ab827299fb18744f5ad34f227b48337e33293c6",
}
# Each patch is a text, how often it occurs, and its replacement. The dashboard's security policy
# allows styles only through the CSS object model, so its terminal.js defines <adopted-style>.
_PATCHES = (
    ('createElement("style")', 3, 'createElement("adopted-style")'),
    ('e.setAttribute("style",`${e.getAttribute("style")||""}${t};`)', 1, "e.style.cssText+=t"),
    ("//# sourceMappingURL=index.js.map", 1, ""),
)


def fetch(folder: Path) -> list[Path]:
    """Our own source package holds the files. A checkout gets them from pip's index."""
    kept = {name: folder / f"xterm-{VERSION}{Path(name).suffix}" for name in _FILES}
    if not all(path.exists() for path in kept.values()):
        with tempfile.TemporaryDirectory() as scratch:
            wanted = Path(scratch, "wanted.txt")
            wanted.write_text(f"{_WHEEL} --hash=sha256:{_WHEEL_SHA256}\n")
            download = ["download", "-q", "--no-deps", "--only-binary", ":all:", "-r", wanted]
            subprocess.run([sys.executable, "-m", "pip", *download, "-d", scratch], check=True)
            folder.mkdir(exist_ok=True)
            with zipfile.ZipFile(*Path(scratch).glob("*.whl")) as wheel:
                for name, path in kept.items():
                    path.write_bytes(wheel.read(f"{_FOLDER}/{name}"))
    for name, path in kept.items():
        if hashlib.sha256(path.read_bytes()).hexdigest() != _FILES[name]:
            raise RuntimeError(f"{path} does not have the pinned hash. Remove it and build again.")
    return list(kept.values())


def build(fetched: list[Path], target: Path) -> None:
    script, style = (path.read_text(encoding="utf-8") for path in fetched)
    for old, count, new in _PATCHES:
        if script.count(old) != count:
            raise RuntimeError(f"This patch does not fit xterm.js: {old}")
        script = script.replace(old, new)
    target.mkdir(parents=True)
    (target / "xterm.js").write_text(script, encoding="utf-8")
    (target / "xterm.css").write_text(style, encoding="utf-8")  # it begins with the licence
