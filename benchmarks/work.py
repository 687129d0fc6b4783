"""What contenders share. Each sets up, then yields one piece of work that checks its own result."""

import subprocess
from collections.abc import Callable, Iterator

Work = Iterator[Callable[[], object]]  # work may return its own time, to leave out its clean-up


def run(*command: object) -> str:
    words = [str(word) for word in command]
    return subprocess.check_output(words, stdin=subprocess.DEVNULL, text=True)


def expect(condition: object) -> None:
    if not condition:
        raise RuntimeError("the work gave a wrong result")
