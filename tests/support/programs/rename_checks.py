"""Runs in a room, in a folder whose files are in a lower layer. Each argument names a check."""

import ctypes
import errno
import os
import signal
import stat
import sys
import threading
from pathlib import Path

libc = ctypes.CDLL(None, use_errno=True)
RENAMEAT2 = {"x86_64": 316, "aarch64": 276}[os.uname().machine]
AT_FDCWD, NOREPLACE, EXCHANGE = -100, 1, 2


def rename2(source, target, flags=0):
    """Returns the errno."""
    failed = libc.syscall(RENAMEAT2, AT_FDCWD, source.encode(), AT_FDCWD, target.encode(), flags)
    return failed and ctypes.get_errno()


def describe(top):
    found = {}
    for path in (Path(top), *Path(top).rglob("*")):
        info = path.lstat()
        facts = [info.st_mode, info.st_uid, info.st_gid, info.st_mtime_ns]
        if path.is_symlink():
            facts.append(os.readlink(path))
        elif stat.S_ISREG(info.st_mode):
            facts += [info.st_nlink, info.st_size, os.access(path, os.R_OK) and path.read_bytes()]
        found[str(path.relative_to(top))] = facts
    return found


def make():
    """Runs before the snapshot."""
    for number in range(12):
        os.makedirs(f"d{number}/sub")
        Path(f"d{number}/sub/f").write_text(str(number))
    os.makedirs("tree/a/b/empty")
    os.mkdir("tree/closed")
    for name in ("tree/f", "tree/a/b/g", "tree/closed/h", "tree/locked", "tree/gone"):
        Path(name).write_text(name)
    os.link("tree/f", "tree/a/twin")
    os.symlink("../f", "tree/a/link")
    os.mkfifo("tree/pipe")
    os.chmod("tree/locked", 0)
    os.chmod("tree/closed", 0o555)
    os.chmod("tree/a", 0o2751)
    os.utime("tree/a/b", ns=(1, 1234567890123456789))
    os.mkdir("many")
    for number in range(200):
        Path(f"many/{number}").write_text("")


def whole_tree():
    os.remove("tree/gone")
    os.mkdir("tree/a/new")
    before, reader = describe("tree"), os.open("tree/a/b/g", os.O_RDONLY)
    folder, writer = os.open("tree/a", os.O_RDONLY), os.open("tree/a/b/g", os.O_WRONLY)
    os.rename("tree", "moved")
    assert describe("moved") == before and not os.path.lexists("tree")
    assert sorted(os.listdir(folder)) == ["b", "link", "new", "twin"]
    os.write(writer, b"T")
    assert Path("moved/a/b/g").read_bytes() == b"Tree/a/b/g"
    assert os.read(reader, 99)[1:] == b"ree/a/b/g"
    Path("moved/f").write_text("new")
    assert Path("moved/a/twin").read_text() == "new"
    assert not [name for name in os.listdir() if name.startswith(".sandroom")]


def paths():
    here = os.open(".", os.O_RDONLY)
    os.symlink(os.getcwd(), "absolute")
    os.rename("d0", "e0", src_dir_fd=here, dst_dir_fd=here)
    os.rename("absolute/d1/", "d2/../e1/")
    os.rename("/proc/self/cwd/d2", f"/proc/self/fd/{here}/e2")
    thread = threading.Thread(target=os.rename, args=(os.path.abspath("d3"), "e0/e3"))
    thread.start()
    thread.join()
    os.chdir("d4/sub")
    os.rename("../../d4", "../../e4")
    os.fchdir(here)
    found = [Path(name, "sub/f").read_text() for name in ("e0", "e1", "e2", "e0/e3", "e4")]
    assert found == list("01234")


def flags():
    assert rename2("d5", "d6", EXCHANGE) == 0
    assert (Path("d5/sub/f").read_text(), Path("d6/sub/f").read_text()) == ("6", "5")
    assert rename2("d7", "e7", NOREPLACE) == 0


def refusals():
    assert rename2("d8", "d9", NOREPLACE) == errno.EEXIST
    assert rename2("d8", "d8/sub/in") == errno.EINVAL
    assert rename2("d8", "d9/sub/f") == errno.ENOTDIR
    assert rename2("d8", "/dev/shm/d8") == errno.EXDEV
    assert rename2("d8", "d9") == errno.ENOTEMPTY
    assert Path("d8/sub/f").read_text() == "8"


def is_one_step():
    """Another process sees the folder whole or not at all, and loses nothing that it appends."""
    signal.signal(signal.SIGALRM, lambda *_: None)  # which must not interrupt the copy
    ready, say_ready = os.pipe()
    while Path("/proc/1/task/3/comm").read_text() == "copying\n":  # for an earlier call
        os.sched_yield()
    if not (child := os.fork()):
        os.write(say_ready, b".")
        written = 0
        try:
            while True:
                with open("many/0", "ab") as log:
                    written += log.write(b".")
                os.stat("many/199")
                if Path("/proc/1/task/3/comm").read_text() == "copying\n":
                    os.kill(os.getppid(), signal.SIGALRM)
        except FileNotFoundError:
            os._exit(os.path.getsize("lots/0") != written or len(os.listdir("lots")) != 200)
    os.read(ready, 1)
    os.rename("many", "lots")
    assert os.waitpid(child, 0)[1] == 0


for check in sys.argv[1:]:
    globals()[check]()
