"""The soak's corner of the machine: a mount namespace, a small disk, and any orphans."""

import ctypes
import errno
import os
import shutil
import sys
import time
from contextlib import contextmanager, suppress

from sandroom.api.settings import Settings
from support import must

_DISK_SIZE = 4 << 30
_CACHES = (
    "roots",
    "tools",
    "guests",
    "layers",
)  # which take long to fill, so the user's own are used
_IN_NAMESPACE = "SOAK_HAS_MOUNT_NAMESPACE"
_PR_SET_CHILD_SUBREAPER = 36
_FILL_RATE, _FILL_STEP = 1 << 30, 16 << 20  # bytes a second, and at a time


def enter_mount_namespace():
    """Starts this program again in a namespace of its own, unless that has been done."""
    if not os.environ.pop(_IN_NAMESPACE, None):
        command = ["unshare", "--mount", sys.executable, *sys.argv]
        os.execvpe("unshare", command, os.environ | {_IN_NAMESPACE: "1"})


def adopt_orphans():
    """Makes whatever outlives a killed server a child of this process, where it can be counted."""
    assert ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0


def reap_orphans(but):
    while (ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)) is not None:
        if ended.si_pid == but:
            return
        with suppress(ChildProcessError):  # it was a task's own child
            os.waitpid(ended.si_pid, 0)


@contextmanager
def small_home(folder):
    """Yields a SANDROOM_HOME that is alone on its file system."""
    image, home = folder / "image", folder / "home"
    with image.open("wb") as file:
        file.truncate(_DISK_SIZE)
    must("/sbin/mkfs.ext4", "-q", "-m0", "-E", "lazy_journal_init", image)
    home.mkdir()
    must("mount", "-o", "loop,noinit_itable", image, home)
    try:
        image.unlink()  # the loop device has it until the namespace ends, however that happens
        home.chmod(0o700)
        for name in _CACHES:
            (home / name).symlink_to(Settings.from_environment().folder(name))
        yield home
    finally:
        must("umount", "--lazy", home)


class Filler:
    """Stands for another program, which takes all of the disk at the speed of a fast SSD."""

    def __init__(self, home):
        self._path = home / "filler"

    def fill(self):
        with self._path.open("ab") as file:
            # Far from full, the speed makes no difference to anyone.
            if (far := shutil.disk_usage(self._path).free - _DISK_SIZE // 4) > 0:
                self._take(file, far)
            while self._take(file, _FILL_STEP):
                time.sleep(_FILL_STEP / _FILL_RATE)
            while self._take(file, 4096):
                pass

    def _take(self, file, size):
        try:
            os.posix_fallocate(file.fileno(), os.fstat(file.fileno()).st_size, size)
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise
            return False
        return True

    def keep_full(self, seconds):
        """Also takes what is freed meanwhile, such as the server's ballast."""
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            self.fill()
            time.sleep(0.25)

    def free(self):
        self._path.unlink()
