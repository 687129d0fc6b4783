"""The server of a VM's files, given the requests that only a broken VM would send."""

import errno
import os
import random
import socket
import stat
import struct
import subprocess

import pytest

from sandroom.linux.programs import guest_file

REQUEST, RESPONSE = struct.Struct("<3Q4q7I"), struct.Struct("<Q16xiI")  # see guest/boot/share.h
FORGET, GETATTR, SETATTR, READLINK, MKNOD, UNLINK, RMDIR, LINK = 2, 3, 4, 5, 8, 10, 11, 13
OPEN, READ, WRITE, STATFS, FSYNC, SETXATTR, READDIR = 14, 15, 16, 17, 20, 21, 28
FALLOCATE, RENAME, LSEEK = 43, 45, 46
MODE_SIZE_AND_TIMES = 1 | 8 | 16 | 32
RENAME_WHITEOUT = 4
# The server is the root of a user namespace, as in a jail.
AS_ROOT = ["unshare", "--user", "--map-root-user"]


class Share:
    def __init__(self, folder):
        self.channel, theirs = socket.socketpair()
        with theirs:
            argv = [*AS_ROOT, guest_file("boot"), "serve-share", folder]
            self.process = subprocess.Popen(argv, stdin=theirs, stderr=subprocess.DEVNULL)

    def ask(self, operation, path, data="", *, handle=0, size=0, flags=0, mode=0):
        """Returns the errno, the data and the handle."""
        path, data = os.fsencode(path) + b"\0", os.fsencode(data)
        numbers = handle, 0, size, 0, 0, 0, 0, operation, flags, mode, 0, 0, len(path), len(data)
        self.channel.sendall(REQUEST.pack(*numbers) + path + data)
        handle, error, size = RESPONSE.unpack(self.channel.recv(RESPONSE.size, socket.MSG_WAITALL))
        return error, self.channel.recv(size, socket.MSG_WAITALL) if size else b"", handle


@pytest.fixture
def share(tmp_path):
    (tmp_path / "share").mkdir()
    started = Share(tmp_path / "share")
    yield started
    started.channel.close()
    started.process.wait()


def test_no_request_reaches_outside_the_folder(share, tmp_path):
    (canary := tmp_path / "canary").write_text("canary")
    (tmp_path / "share/file").write_text("inside")
    assert share.ask(READ, "/file", size=99)[1] == b"inside"

    def outside():
        found = canary.stat()
        details = found.st_mode, found.st_nlink, found.st_mtime_ns, found.st_ctime_ns
        return details, canary.read_text(), sorted(os.listdir(tmp_path)), tmp_path.stat().st_mode

    before, choose, handles = outside(), random.Random(1).choice, [0, 0, 0, 3]
    parts = ["", "", "", "/", "/..", "/.", "/a", "/b", "/file", "/canary", str(tmp_path)]
    operations = [FORGET, GETATTR, SETATTR, READLINK, UNLINK, RMDIR, LINK, OPEN, READ, WRITE]
    operations += [MKNOD, MKNOD, MKNOD, LINK, STATFS, FSYNC, READDIR, FALLOCATE, RENAME, LSEEK]
    succeeded = set()
    for _ in range(6000):
        operation = choose(operations)
        path, other = (choose(parts) + choose(parts) for _ in range(2))
        error, data, handle = share.ask(
            operation,
            path,
            choose([other, other, "..", "../canary"]),
            handle=choose([0, choose(handles[-4:])]),
            size=choose([0, 99]),
            flags=choose([0, 0, 2, MODE_SIZE_AND_TIMES, os.O_TRUNC]),
            mode=choose([stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK, stat.S_IFIFO]) | 0o700,
        )
        handles += [handle] if handle else []
        succeeded |= set() if error else {operation}
        assert operation != READDIR or b"share" not in data
        assert operation != READ or not data.startswith(b"canary")
    assert succeeded == set(operations) and outside() == before


def test_it_makes_no_device_whiteout_or_attribute_and_opens_no_fifo(share, tmp_path):
    assert not share.ask(MKNOD, "/fifo", mode=stat.S_IFIFO | 0o600)[0]
    assert share.ask(WRITE, "/fifo", "x")[0] == share.ask(READ, "/fifo")[0] == errno.EINVAL
    for kind in (stat.S_IFCHR, stat.S_IFBLK):
        assert share.ask(MKNOD, "/device", mode=kind | 0o600)[0] == errno.EPERM
    assert share.ask(RENAME, "/fifo", "/moved", flags=RENAME_WHITEOUT)[0] == errno.EINVAL
    assert share.ask(SETXATTR, "/", "user.overlay.opaque\0y")[0] == errno.EINVAL
    assert os.listdir(tmp_path / "share") == ["fifo"]


def test_a_deleted_file_is_held_until_it_is_forgotten(share, tmp_path):
    (tmp_path / "share/file").write_text("old")
    handle = share.ask(UNLINK, "/file")[2]
    assert not share.ask(WRITE, "", "n", handle=handle)[0]
    assert share.ask(READ, "", handle=handle, size=9)[1] == b"nld"
    assert not share.ask(FORGET, "", handle=handle)[0]
    assert share.ask(READ, "", handle=handle, size=9)[0] == errno.ESTALE
