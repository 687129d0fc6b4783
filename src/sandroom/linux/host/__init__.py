"""What differs between hosts. Other packages ask here, and name no distribution themselves.

This module has what every room needs: where distributions keep things, and the machine's size.
The others are imported only when a door or an error needs them. A parameter named `system` is the
root folder of the host, or of a stand-in for it.
"""

import hashlib
import os
import shutil
from contextlib import suppress
from pathlib import Path

# The folders that hold programs and libraries. On most hosts, all but the first are links into it.
SYSTEM_FOLDERS = ("usr", "bin", "sbin", "lib", "lib32", "lib64", "libx32")
SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# Where a system keeps the certificate authorities that it trusts, as one PEM file.
CA_BUNDLES = (
    "/etc/ssl/certs/ca-certificates.crt",  # Debian, Ubuntu, Alpine; a link on Arch
    "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",  # Fedora, RHEL
    "/etc/pki/tls/certs/ca-bundle.crt",  # a link to the last, until Fedora 44
    "/etc/ssl/ca-bundle.pem",  # openSUSE
)
# Where packages put kernels, as patterns under the root. Arch's /boot may be readable only by root.
KERNEL_IMAGES = ("boot/vmlinuz-*", "usr/lib/modules/*/vmlinuz")
QEMU_PROGRAMS = ("qemu-system-x86_64", "/usr/libexec/qemu-kvm")  # the second is Red Hat's
# Fedora and Arch generate their trust stores, and a room gets these links to them. The proxy adds
# its authority under Debian's names, which thus reaches the store that each library really reads.
# An anchor is for GnuTLS, which asks p11-kit. On Fedora, /etc/ssl/certs is /etc/pki/tls/certs.
TRUST_LINKS = {
    "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem": (
        "/etc/pki/tls/cert.pem",
        "/etc/pki/tls/certs/ca-bundle.crt",
        "/etc/pki/tls/certs/ca-certificates.crt",
        "/etc/pki/ca-trust/source/anchors/sandroom.pem",
    ),
    "/etc/pki/ca-trust/extracted/java/cacerts": ("/etc/pki/tls/certs/java/cacerts",),
    "/etc/ca-certificates/extracted/tls-ca-bundle.pem": (
        "/etc/ca-certificates/trust-source/anchors/sandroom.pem",
    ),
}
# One of these changes whenever the host's packages do.
_PACKAGE_DATABASES = (
    "/var/lib/dpkg/status",
    "/var/lib/rpm/Packages",
    "/var/lib/rpm/Packages.db",
    "/var/lib/rpm/rpmdb.sqlite",
    "/usr/lib/sysimage/rpm/rpmdb.sqlite",
    "/var/lib/pacman/local",
)


def package_stamps(system: Path = Path("/")) -> list[object]:
    """Returns values that change when the host's packages or libraries do."""
    stamps: list[object] = []
    for path in _PACKAGE_DATABASES:
        with suppress(OSError):
            info = (system / path[1:]).stat()
            stamps.append((path, info.st_size, info.st_mtime_ns))
    with suppress(OSError):  # by its contents, since WSL writes it again at each start
        stamps.append(hashlib.sha256((system / "etc/ld.so.cache").read_bytes()).hexdigest())
    return stamps


def ca_bundle(system: Path = Path("/")) -> Path | None:
    """Returns the system's own CA bundle, if it has one."""
    paths = (system / path[1:] for path in CA_BUNDLES)
    return next(filter(os.path.isfile, paths), None)


def core_utility(name: str) -> str:
    """Returns the path of a program such as `rm`, for use on a tree that a room made.

    Since 25.10 Ubuntu has uutils, which fails on very deep trees, and keeps GNU's as `gnurm`.
    """
    found = (shutil.which(program, path=os.defpath) for program in (f"gnu{name}", name))
    return next(filter(None, found), name)


def read_setting(path: str, system: Path = Path("/")) -> str:
    """Reads a small file in /proc, /sys or /etc. One that is missing or forbidden is empty."""
    try:
        return (system / path[1:]).read_text(errors="replace").strip()
    except OSError:
        return ""


def machine_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def host_id() -> str:
    """Identifies the kernel and our network, mount and PID namespaces. It is empty off Linux."""
    with suppress(OSError):
        seen = [os.readlink(f"/proc/self/ns/{name}") for name in ("net", "mnt", "pid")]
        seen.append(Path("/proc/sys/kernel/random/boot_id").read_text())
        return hashlib.sha256("".join(seen).encode()).hexdigest()[:24]
    return ""
