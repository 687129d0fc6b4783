"""What the contenders of all rows share."""

import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path

from sandroom.verify.bench.worker import NotMeasuredError

# A contender is a generator. It sets up, yields the function to time, and then cleans up. That
# function checks its own result. It may return its own time, or a list of times, in seconds.
Work = Iterator[Callable[[], object]]
TRUE = "/usr/bin/true"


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
