"""What contenders share. Each sets up, then yields one piece of work that checks its own result."""

import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path

from sandroom.verify.bench.worker import NotMeasuredError

Work = Iterator[Callable[[], object]]  # work may return its own time, to leave out its clean-up


def run(*command: object) -> str:
    words = [str(word) for word in command]
    return subprocess.check_output(words, stdin=subprocess.DEVNULL, text=True)


def in_checkout(name: str) -> Path:
    root = Path(__file__).parents[5]
    if not ((root / "hatch_build.py").exists() and (root / name).exists()):
        raise NotMeasuredError(f"It needs {name}/ of a checkout; run scripts/bench in one.")
    return root / name


def expect(condition: object) -> None:
    if not condition:
        raise RuntimeError("the work gave a wrong result")
