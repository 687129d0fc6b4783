"""A real Kubernetes cluster of one machine, in namespaces of its own, as unprivileged ids."""

import ctypes
import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

from sandroom.linux import cgroups
from sandroom.linux.ids import Ids, open_user_namespace
from sandroom.linux.programs import guest_file
from support import PROJECT, must, run
from support.images import cached, debian_program

MACHINE = "192.0.2.1"
FIRST_ID = 700000
_FROM_CONDA = """
    kubernetes-server==1.34.3 kubernetes-node==1.34.3 kubernetes-client==1.34.3
    kubernetes-helm==4.2.0 etcd==3.4.16
"""
# The Debian release pins these: it withdraws a version when it has a fix for it.
_FROM_DEBIAN = ("containerd", "runc", "containernetworking-plugins")
_ENVIRONMENT = {
    "PATH": "/opt/kube/bin:/opt/kube/usr/bin:/opt/kube/usr/sbin:/usr/sbin:/usr/bin",
    "HOME": "/run/kube",
    "KUBECONFIG": "/run/kube/config",
}


def _install(folder):
    installer = PROJECT / "src/sandroom/images/tools/conda_install.py"
    must(sys.executable, "-P", installer, folder, *_FROM_CONDA.split(), timeout=900)
    for package in _FROM_DEBIAN:
        must("cp", "-a", debian_program(package, "usr"), folder)


def tools():
    return cached("kubernetes-1.34.3-1", _install)


def until(condition, patience=240):
    """For conditions that cost a process each time."""
    deadline = time.monotonic() + patience
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.5)
    return value


class Cluster(ExitStack):
    pid = None

    def start(self):
        folder = tools()
        ids = ((0, FIRST_ID, 65536),)
        users = open_user_namespace(guest_file("launcher"), Ids(ids, ids))
        self.callback(os.close, users)
        # The nodes make their rooms' cgroups in these.
        group = cgroups.Cgroup(cgroups.find_parents(), f"sandroom-kube-{os.getpid()}")
        group.create()
        self.cgroups = group.folders
        must("chown", "-R", f"{FIRST_ID}:{FIRST_ID}", *group.folders)
        errors = self.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        scripts = PROJECT / "tests/support/kube"
        boot = (scripts / "boot.sh").read_text()
        keeper = subprocess.Popen(
            ["sh", scripts / "keep.sh", f"/proc/self/fd/{users}", boot, *group.folders],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            pass_fds=[users],
            cwd=folder,
            env=_ENVIRONMENT,
            start_new_session=True,
        )
        self.enter_context(keeper)  # which closes its input, and waits
        if not keeper.stdout.readline():
            errors.seek(0)
            raise RuntimeError(errors.read())
        self.pid = keeper.pid
        for _ in ("unshare", "boot.sh"):
            self.pid = int(must("pgrep", "--parent", self.pid))
        network = self.enter_context(open(f"/proc/{self.pid}/ns/net"))  # noqa: SIM115
        self._insider = ThreadPoolExecutor(1, initializer=_enter, initargs=[network.fileno()])
        self.enter_context(self._insider)

    def _inside(self, command):
        return ["nsenter", "--target", self.pid, *["-U", "-m", "-n", "-p", "-u", "-i"], *command]

    def attempt(self, *command, **options):
        return run(*self._inside(command), env=_ENVIRONMENT, **options)

    def run(self, *command, **options):
        return must(*self._inside(command), env=_ENVIRONMENT, **options)

    def get(self, *what):
        return json.loads(self.run("kubectl", "get", *what, "--output=json"))

    def load(self, image_archive):
        """Gives containerd the images, and waits until pods can run."""
        until(lambda: not self.attempt("ctr", "version").returncode)
        with image_archive.open("rb") as file:
            self.run("ctr", "--namespace=k8s.io", "images", "import", "-", stdin=file)
        until(lambda: " Ready" in self.attempt("kubectl", "get", "nodes").stdout)

    def copy_in(self, folder, target):
        archive = must("tar", "-c", "--owner=0", "--group=0", "-C", folder, ".")
        self.run("sh", "-c", f"mkdir {target} && tar -x -C {target}", input=archive)

    def _socket_inside(self):
        return self._insider.submit(socket.socket).result()

    def way_in(self, address, port):
        """A port on the test's loopback that leads to one in the cluster."""
        return self._relay(socket.socket(), "127.0.0.1", self._socket_inside, (address, port))

    def way_out(self, port):
        """A port on MACHINE that leads to one on the test's loopback."""
        return self._relay(self._socket_inside(), MACHINE, socket.socket, ("127.0.0.1", port))

    def _relay(self, listener, address, new_socket, target):
        self.enter_context(listener).bind((address, 0))
        listener.listen()
        self.callback(listener.shutdown, socket.SHUT_RDWR)

        def serve(near):
            with near, new_socket() as far, suppress(OSError):
                far.settimeout(20)
                far.connect(target)
                far.settimeout(None)
                (back := threading.Thread(target=_pour, args=[far, near], daemon=True)).start()
                _pour(near, far)
                back.join()

        def accept():
            with suppress(OSError):
                while True:
                    threading.Thread(target=serve, args=[listener.accept()[0]], daemon=True).start()

        threading.Thread(target=accept, daemon=True).start()
        return listener.getsockname()[1]

    def diagnosis(self):
        script = """
            kubectl get pods -A -o wide; kubectl get events -A | tail -n 30
            tail -n 8 /var/log/*.log; tail -n 25 /var/log/pods/*/*/*.log
        """
        return self.pid and self.attempt("sh", "-c", f"({script}) 2>&1 | cut -c -1500").stdout


def _enter(network):
    """Only the calling thread does."""
    assert ctypes.CDLL(None).setns(network, 0) == 0


def _pour(source, target):
    with suppress(OSError):
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(1 << 18):
            target.sendall(data)
    with suppress(OSError):
        target.shutdown(socket.SHUT_RDWR)
