"""Changes a folder at random, and describes it. It runs on the host, and as a program in rooms."""

import ctypes
import errno
import hashlib
import json
import mmap
import os
import random
import shutil
import socket
import stat
import sys
from contextlib import suppress

# There are few names, so that one kind of entry often replaces another.
NAMES = ["a"] * 5 + ["b"] * 4 + [".wh.a", ".wh..opq", ".wh..wh..opq", "odd\udcff \n", "n" * 255]
PLAIN_NAMES = [name for name in NAMES if not name.startswith(".wh.")]  # all that OCI can hold
TARGETS = ["a", "b", "../a", "a/b/", ".", "..", "/tmp", "/usr", "/", "nowhere\udcff"]
TIMES = [0, -1_500_000_000, 1_700_000_000_999_999_999, 981_173_106_789_000_000]
KINDS = ["folder"] * 5 + ["file"] * 3 + ["symlink", "hard link", "nothing"] * 2 + ["fifo", "socket"]


def is_folder(path):
    return os.path.isdir(path) and not os.path.islink(path)


def entries(root, prefix=""):
    for name in sorted(os.listdir(f"{root}/{prefix}")):
        yield prefix + name
        if is_folder(f"{root}/{prefix}{name}"):
            yield from entries(root, f"{prefix}{name}/")


def _replace(rng, root, path, kind):
    if os.path.lexists(path):
        shutil.rmtree(path) if is_folder(path) else os.unlink(path)
    if kind == "folder":
        os.mkdir(path)
    elif kind == "file":
        with open(path, "wb") as file:
            file.write(rng.randbytes(rng.choice([0, 5, 512, 700])))
    elif kind == "symlink":
        os.symlink(rng.choice(TARGETS), path)
    elif kind == "fifo":
        os.mkfifo(path)
    elif kind == "socket":
        folder = os.open(os.path.dirname(path), os.O_RDONLY)
        with socket.socket(socket.AF_UNIX) as server:
            server.bind(f"/proc/self/fd/{folder}/socket")
        os.rename("socket", path, src_dir_fd=folder)
        os.close(folder)
    elif kind == "hard link":
        sources = [name for name in entries(root) if not is_folder(f"{root}/{name}")]
        if sources:
            os.link(f"{root}/{rng.choice(sources)}", path, follow_symlinks=False)


def _alter(rng, path, owners, closes):
    os.utime(path, ns=(time := rng.choice(TIMES), time), follow_symlinks=False)
    if owners:
        os.lchown(path, rng.choice([0, 7, 1000, 65535]), rng.choice([0, 50]))
    if not os.path.islink(path):
        os.chmod(path, rng.choice([0o755, 0o700, 0o2775, 0o1777, 0o4711] + [0, 0o500] * closes))


def change(root, seed, *, owners=False, closes=False, names=NAMES, kinds=KINDS):
    """`closes` takes away the owner's own rights, so it needs a caller that can override them."""
    rng = random.Random(seed)
    for _ in range(rng.randint(2, 9)):
        existing = list(entries(root))
        folders = ["", *(f"{name}/" for name in existing if is_folder(f"{root}/{name}"))]
        shallow = [name for name in folders if name.count("/") < 3]
        if existing and rng.random() < 0.25:
            _alter(rng, f"{root}/{rng.choice(existing)}", owners, closes)
        else:
            with suppress(PermissionError):  # gVisor cannot link to every kind of file
                path = f"{root}/{rng.choice(shallow)}{rng.choice(names)}"
                _replace(rng, root, path, rng.choice(kinds))


def _mapped(path):
    """Maps a file and closes it, which Python's own mmap would not."""
    libc = ctypes.CDLL(None)
    libc.mmap.restype = ctypes.c_void_p
    with open(path, "r+b") as file:
        flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED
        return ctypes.c_ubyte.from_address(libc.mmap(0, 1, *flags, file.fileno(), 0))


def _change_file_quietly(rng, path, mappings):
    info, how = os.stat(path), rng.choice([0, 1, 1, 1, 1, 2, 3, 4, 5])
    if how == 0:  # with the same size and time
        with open(path, "r+b") as file:
            file.write(rng.randbytes(min(info.st_size, 600)))
        os.utime(path, ns=(info.st_atime_ns, info.st_mtime_ns))
    elif how == 1:  # a page that is read first is then written with no fault
        with open(path, "r+b") as file, mmap.mmap(file.fileno(), 0) as mapping:
            mapping[0] ^= 1
    elif how == 2:
        mappings.append(_mapped(path))
    elif how == 3:
        mappings.append(open(path, "r+b"))  # noqa: SIM115
    elif how == 4:
        with open(path, "r+b") as file:
            file.seek(rng.choice([8192, 20000]))
            file.write(b"between holes")
            file.truncate(32768)
    else:
        name = rng.choice(["user.a", "user.odd=%41\udcff"])
        os.setxattr(path, name, rng.randbytes(rng.choice([0, 9])))


def change_quietly(root, seed, mappings):
    """Makes changes that leave few traces. `mappings` keeps open files and mappings for later."""
    rng = random.Random(seed)
    for held in mappings:
        if rng.random() < 0.5:
            continue
        if isinstance(held, ctypes.c_ubyte):
            held.value ^= 2
        else:
            with mmap.mmap(held.fileno(), 0) as mapping:
                mapping[0] ^= 4
    paths = [f"{root}/{name}" for name in entries(root)]
    files = [path for path in paths if stat.S_ISREG((info := os.lstat(path)).st_mode) and info[6]]
    for path in rng.sample(files, min(len(files), 2)):
        with suppress(PermissionError):
            _change_file_quietly(rng, path, mappings)
    if (folders := list(filter(is_folder, paths))) and rng.random() < 0.3:
        try:
            os.setxattr(folder := rng.choice(folders), "user.folder", rng.randbytes(2))
            os.rename(folder, f"{root}/moved{rng.randrange(1 << 30)}")
        except OSError as error:
            if error.errno not in (errno.EXDEV, errno.EACCES, errno.EPERM):
                raise


def describe(root, *, links=True, upper=None):
    """A name that is listed and cannot be opened is an error. Sockets are never saved.

    An overlay can give one file two inode numbers, so its `upper` folder tells which are links.
    """
    found, first_names = {}, {}
    for name in entries(root):
        info = os.lstat(path := f"{root}/{name}")
        facts = [stat.filemode(info.st_mode), info.st_uid, info.st_gid, info.st_mtime_ns]
        if stat.S_ISREG(info.st_mode):
            with open(path, "rb") as file:
                facts.append(hashlib.sha256(file.read()).hexdigest())
        elif stat.S_ISLNK(info.st_mode):
            facts.append(os.readlink(path))
        if stat.S_ISREG(info.st_mode) or stat.S_ISDIR(info.st_mode):
            names = sorted(name for name in os.listxattr(path) if name.startswith("user."))
            facts.append([[name, os.getxattr(path, name).hex()] for name in names])
        if links and not stat.S_ISDIR(info.st_mode):
            if upper and os.path.lexists(f"{upper}/{name}"):
                info = os.lstat(f"{upper}/{name}")
            facts.append(first_names.setdefault((info.st_dev, info.st_ino), name))
        if not stat.S_ISSOCK(info.st_mode):
            found[name] = facts
    return found


if __name__ == "__main__":
    folder, left_out, *seeds = sys.argv[1:]
    chosen = [kind for kind in KINDS if kind not in left_out.split(",")]
    os.makedirs(folder, exist_ok=True)
    for each in seeds:
        change(folder, each, owners=not os.geteuid(), closes=not os.geteuid(), kinds=chosen)
    print(json.dumps(describe(folder, links=False)))
