"""What differs between hosts. Other packages ask here, and name no distribution themselves.

This module has what every room needs: where distributions keep things, and the machine's size.
The others are imported only when a door or an error needs them. A parameter named `system` is the
root folder of the host, or of a stand-in for it.
"""

import hashlib
import os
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
# One of these changes whenever the host's packages do.
PACKAGE_STAMPS = (
    "/var/lib/dpkg/status",
    "/var/lib/rpm/Packages",
    "/var/lib/rpm/Packages.db",
    "/var/lib/rpm/rpmdb.sqlite",
    "/usr/lib/sysimage/rpm/rpmdb.sqlite",
    "/var/lib/pacman/local",
    "/etc/ld.so.cache",
)


def ca_bundle(system: Path = Path("/")) -> Path | None:
    """Returns the system's own CA bundle, if it has one."""
    paths = (system / path[1:] for path in CA_BUNDLES)
    return next(filter(os.path.isfile, paths), None)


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
