"""A SWE-bench-style run: 16 attempts at one bug, each in its own fork of a prepared room.

    pip install rich
    python examples/swe_run/run.py [OUTPUT_FOLDER]

The bug is in project/stats.py. A list of shell commands stands in for the model, so the run needs
no key and no network. The host needs git.
"""

import json
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path

from rich.progress import track

from sandroom import Image, Room, Snapshot

HERE = Path(__file__).parent
OUTPUT = Path(sys.argv[1] if len(sys.argv) > 1 else "swe-run-output")
ATTEMPTS = 16
TESTS = ["test_sorted_values", "test_unsorted_values", "test_an_even_count"]

# It is built on first use, and cached. For a real task, start from its own image instead, with
# Image.from_registry(...) or Image.from_dockerfile(...).
IMAGE = (
    Image()
    .copy(HERE / "project", "/workspace")
    .env(PYTHONDONTWRITEBYTECODE="1")
    .run("git init -q && git add . && git -c user.name=me -c user.email=me commit -qm start")
)

EDITS = [
    "sed -i 's/return .*/return __import__(\"statistics\").median(values)/' stats.py",
    "sed -i 's/return values/return sorted(values)/' stats.py",
    "echo '# It looks right to me.' >> stats.py",
    "sed -i 's/return .*/return max(values)/' stats.py",
]


def ask_model(number: int) -> list[str]:
    """Gives an attempt's commands. Call your own model here."""
    blunder = ["rm -rf .git stats.py"] if number == 4 else []
    return [*blunder, EDITS[number % len(EDITS)]]


@dataclass
class Attempt:
    number: int
    diff: str = ""
    score: float = 0
    rolled_back: bool = False


def run_attempt(number: int, prepared: Room, start: Snapshot) -> Attempt:
    attempt = Attempt(number)
    with prepared.fork() as room:
        for command in ask_model(number):
            room.exec(command)
            if not room.exec("git status").ok:  # the command wrecked the checkout
                room.restore(start)
                attempt.rolled_back = True
        attempt.diff = room.exec("git add . && git diff --cached --binary").stdout
    attempt.score = score(attempt.diff, prepared)
    return attempt


def score(diff: str, prepared: Room) -> float:
    """Gives the share of the tests that pass, in a fresh fork where only the diff is applied."""
    with prepared.fork() as room:
        if not room.exec("git apply", stdin=diff).ok:
            return 0
        room.upload(HERE / "hidden_tests.py")
        log = room.exec("python -m unittest -v hidden_tests").stderr
    return sum(f"{test}) ... ok" in log for test in TESTS) / len(TESTS)


def main() -> None:
    with Room(image=IMAGE) as prepared, ThreadPoolExecutor(ATTEMPTS) as pool:
        start = prepared.snapshot(expires_in="1h")
        jobs = [pool.submit(run_attempt, number, prepared, start) for number in range(ATTEMPTS)]
        for job in track(as_completed(jobs), "Attempts", total=ATTEMPTS):
            job.result()  # raises at once if the attempt could not be run
    attempts = [job.result() for job in jobs]

    OUTPUT.mkdir(parents=True, exist_ok=True)
    for attempt in attempts:
        (OUTPUT / f"{attempt.number}.diff").write_text(attempt.diff)
        note = ", after a rollback" if attempt.rolled_back else ""
        print(f"Attempt {attempt.number:2}: {attempt.score:4.0%} of the tests pass{note}")
    scores = {attempt.number: attempt.score for attempt in attempts}
    (OUTPUT / "scores.json").write_text(json.dumps(scores, indent=2))
    resolved = sum(attempt.score == 1 for attempt in attempts)
    print(f"{resolved} of {ATTEMPTS} attempts fixed the bug. Diffs and scores are in {OUTPUT}.")


if __name__ == "__main__":
    main()
