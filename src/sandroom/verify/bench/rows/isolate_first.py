"""A script that prints the KiB, private and shared, that each step adds to a new interpreter.

Private is `Anonymous` of smaps_rollup, which includes the written pages of mapped files, with the
page tables. Shared is the rest of `Rss`: pages of files, which the kernel holds once for everyone.
`Private_Clean`, `Private_Dirty` and `Pss` would count those too if no other process mapped them.
"""

import sys


def held() -> tuple[int, int]:
    with open("/proc/self/smaps_rollup") as rollup, open("/proc/self/status") as status:
        lines = [line.split() for line in (*rollup, *status)]
    size = {words[0]: int(words[1]) for words in lines if words[-1] == "kB"}
    return size["Anonymous:"] + size["VmPTE:"], size["Rss:"] - size["Anonymous:"]


def main(code: str) -> None:
    added, last = {}, held()

    def note(step: str) -> None:
        nonlocal last
        before, last = last, held()
        added[step] = last[0] - before[0], last[1] - before[1]

    import msgspec

    note("importing msgspec")
    from sandroom import Isolate, Limits

    note("importing Isolate")
    with Isolate(limits=Limits(gas=10**9)) as isolate:
        if isolate.run(code).value != 42:
            raise RuntimeError("the work gave a wrong result")
        note("the first isolate")
    print(msgspec.json.encode(added).decode())


if __name__ == "__main__":
    main(sys.argv[1])
