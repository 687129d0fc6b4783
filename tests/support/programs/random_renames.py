"""Makes seeded changes under the working directory, and prints each outcome and the final tree."""

import contextlib
import ctypes
import os
import random
import sys

libc = ctypes.CDLL(None, use_errno=True)
RENAMEAT2 = {"x86_64": 316, "aarch64": 276}[os.uname().machine]
AT_FDCWD = -100
rng = random.Random(sys.argv[1])


def entries():
    found = []
    for folder, folders, files in os.walk("."):
        found += [f"{folder}/{name}" for name in folders + files]
    return sorted(found)


def new_name():
    folders = [path for path in entries() if os.path.isdir(path)]
    return f"{rng.choice(['.', *folders])}/{rng.choice('abcdef')}"


def old_name():
    return rng.choice(entries() or ["a"])


def append(path):
    with open(path, "a") as file:
        file.write(rng.choice("0123456789"))


def rename():
    source, target = old_name().encode(), rng.choice([old_name, new_name])().encode()
    if libc.syscall(RENAMEAT2, AT_FDCWD, source, AT_FDCWD, target, rng.choice([0, 0, 1, 2])):
        raise OSError(ctypes.get_errno(), "")


CHANGES = [
    *[rename] * 3,
    *[lambda: os.mkdir(new_name())] * 2,
    *[lambda: os.link(old_name(), new_name(), follow_symlinks=False)] * 2,
    lambda: append(new_name()),
    *[lambda: append(old_name())] * 3,
    lambda: os.symlink(rng.choice("abc"), new_name()),
    lambda: os.chmod(old_name(), rng.choice([0o700, 0o750, 0o755])),
    lambda: os.unlink(old_name()),
]

for step in range(int(sys.argv[2])):
    try:
        rng.choice(CHANGES)()
    except OSError as error:
        print(step, error.errno)
for path in entries():
    contents = ""
    with contextlib.suppress(OSError), open(path) as file:
        contents = file.read()
    print(path, oct(os.lstat(path).st_mode), contents)
