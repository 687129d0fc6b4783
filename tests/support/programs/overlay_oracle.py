"""Holds the packer and the unpacker against the kernel's overlayfs, with no room in between.

overlay_oracle.py FOLDER KIND SEEDS, as root of a mount namespace of its own.
"""

import ctypes
import os
import random
import stat
import sys
import tarfile
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from _sandroom.packer import Budget
from _sandroom.packer.pack import Packer
from _sandroom.packer.unpack import Unpacker
from random_trees import NAMES, PLAIN_NAMES, change, describe, entries

LIBC = ctypes.CDLL(None, use_errno=True)
OWNERS = int(Path("/proc/self/uid_map").read_text().split()[2]) > 1
LIMIT = 1 << 30


def new_folder():
    return tempfile.mkdtemp(dir=".").rpartition("/")[2]


@contextmanager
def mounted(kind, options=""):
    target = os.path.abspath(new_folder())
    if LIBC.mount(b"none", target.encode(), kind.encode(), 0, options.encode()):
        raise OSError(ctypes.get_errno(), f"{kind} cannot be mounted")
    try:
        yield target
    finally:
        LIBC.umount2(target.encode(), 2)  # MNT_DETACH


def overlay(lowers, upper=None):
    folders = f"lowerdir={':'.join(reversed(lowers))},upperdir={upper or new_folder()}"
    return mounted("overlay", f"{folders},workdir={new_folder()},userxattr,volatile")


def history(rng, names):
    """Upper folders, as the kernel wrote them. Gives them with what the last one showed."""
    uppers = [new_folder()]
    os.mkdir(f"{uppers[0]}/top")
    change(f"{uppers[0]}/top", rng.random(), owners=OWNERS, closes=True, names=names)
    for _ in range(rng.randint(2, 8)):
        with overlay(uppers, upper := new_folder()) as root:
            change(f"{root}/top", rng.random(), owners=OWNERS, closes=True, names=names)
        uppers.append(upper)
    with overlay(uppers) as root:
        return uppers, describe(f"{root}/top")


def packed(upper, file):
    folder = os.open(upper, os.O_RDONLY)
    Packer(file.fileno(), Budget(LIMIT), OWNERS).pack(folder)
    os.close(folder)


def archived(upper, file, rng):
    """As other tools write a layer, in any of the ways that OCI allows."""
    members = []
    with tarfile.open(fileobj=file, mode="w") as archive:
        names = list(entries(upper))
        if rng.random() < 0.5:
            rng.shuffle(names)
        for name in names:
            info, (folder, last) = os.lstat(path := f"{upper}/{name}"), os.path.split(name)
            whiteout = tarfile.TarInfo(os.path.join(folder, f".wh.{last}"))
            if stat.S_ISCHR(info.st_mode) or stat.S_ISSOCK(info.st_mode):
                members.append((whiteout, None))
                continue
            entry = archive.gettarinfo(path, rng.choice(["", "./"]) + name)
            if not entry.isdir():  # gettarinfo links only regular files
                first = archive.inodes.setdefault(("any", info.st_ino), entry.name)
                if first != entry.name:
                    entry.type, entry.linkname, entry.size = tarfile.LNKTYPE, first, 0
            entry.pax_headers = {"mtime": f"{info.st_mtime_ns}e-9"}
            members.append((entry, path))
            if entry.isdir() and "user.overlay.opaque" in os.listxattr(path):
                mark = rng.choice([whiteout, tarfile.TarInfo(f"{name}/.wh..wh..opq")])
                members.insert(rng.randint(0, len(members)), (mark, None))
        for entry, path in members:
            with open(path if entry.size else os.devnull, "rb") as content:
                archive.addfile(entry, content)
    file.flush()


def unpacked(files, is_base):
    folder = new_folder()
    unpacker = Unpacker(os.path.abspath(folder), Budget(LIMIT), OWNERS, is_base)
    unpacker.unpack([file.fileno() for file in files])
    return folder


def check(kind, seed):
    rng = random.Random(seed)
    uppers, expected = history(rng, NAMES if kind == "saved" else PLAIN_NAMES)
    with ExitStack() as opened:
        files = [opened.enter_context(tempfile.TemporaryFile(dir=".")) for _ in uppers]
        for upper, file in zip(uppers, files, strict=True):
            packed(upper, file) if kind == "saved" else archived(upper, file, rng)
        # However the layers are grouped, they show the same.
        start = 0 if kind == "saved" else rng.choice([len(files), rng.randint(1, len(files))])
        trees = [unpacked(files[:start], is_base=True)]
        while start < len(files):
            end = rng.randint(start + 1, len(files))
            trees.append(unpacked(files[start:end], is_base=False))
            start = end
    with overlay(trees) as root:
        found = describe(f"{root}/top")
    differing = [name for name in found | expected if found.get(name) != expected.get(name)]
    assert not differing, [(name, found.get(name), expected.get(name)) for name in differing[:3]]
    return len(found)


def main(folder, kind, seeds):
    compared = 0
    for seed in range(int(seeds)):
        os.chdir(folder)
        with mounted("tmpfs") as scratch:
            os.chdir(scratch)
            try:
                compared += check(kind, seed)
            except Exception as error:
                error.add_note(f"The seed was {seed}.")
                raise
    print(compared)


if __name__ == "__main__":
    main(*sys.argv[1:])
