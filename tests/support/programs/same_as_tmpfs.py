"""A cell that makes the same random changes on a room's disk and in its /dev/shm, and compares."""

import os
import random
import stat

ROOTS = ("/workspace/random", "/dev/shm/random")
NAMES = ("a", "b", "c", "d", "a/a", "a/b", "b/a", "b/b")
chooser = random.Random(1)
held = {root: [] for root in ROOTS}  # descriptors that stay open, perhaps of deleted files
for root in ROOTS:
    os.mkdir(root)


def write(path, flags, data):
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | flags), "wb") as file:
        file.write(data)


def hold(fds, path):
    fds.append(os.open(path, os.O_RDWR))
    if len(fds) > 3:
        os.close(fds.pop(0))


def change(root, number, path, other, data):
    path, other, fds = f"{root}/{path}", f"{root}/{other}", held[root]
    changes = (
        lambda: write(path, 0, data),
        lambda: write(path, os.O_APPEND, data),
        lambda: write(path, os.O_TRUNC, data),
        lambda: os.truncate(path, len(data)),
        lambda: os.rename(path, other),
        lambda: os.link(path, other, follow_symlinks=False),
        lambda: os.symlink("c", path),
        lambda: os.chmod(path, 0o700 + len(data) % 64),
        lambda: os.mkdir(path),
        lambda: os.rmdir(path),
        lambda: hold(fds, path),
        lambda: fds and os.pwrite(fds[len(data) % len(fds)], data, len(data)),
        *[lambda: os.unlink(path)] * 4,
    )
    try:
        return changes[number]()
    except OSError as error:
        return error.strerror


def describe(path):
    found = os.lstat(path)
    if stat.S_ISDIR(found.st_mode):
        return {name: describe(f"{path}/{name}") for name in os.listdir(path)}
    if stat.S_ISLNK(found.st_mode):
        return os.readlink(path)
    with open(path, "rb") as file:
        return found.st_mode, found.st_nlink, found.st_size, file.read()


def compare(steps):
    for step in range(steps):
        data = chooser.randbytes(chooser.choice((0, 3, 50, 5000)))
        how = chooser.randrange(16), *chooser.choices(NAMES, k=2)
        on_disk, in_memory = (
            (
                change(root, *how, data),
                describe(root),
                [os.pread(fd, 1 << 20, 0) for fd in held[root]],
            )
            for root in ROOTS
        )
        assert on_disk == in_memory, (step, how, str(on_disk)[:300], str(in_memory)[:300])


def close_all():
    for fds in held.values():
        while fds:
            os.close(fds.pop())
