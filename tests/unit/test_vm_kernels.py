"""Finding a kernel for VMs, on roots that are laid out as each distribution's packages do."""

import asyncio
import gzip
import lzma
import os
import platform

import pytest
import zstandard

from sandroom import WallUnavailableError
from sandroom.api.settings import Settings
from sandroom.images.tools import apt_download, kernel
from sandroom.linux.host.distribution import Distribution
from sandroom.walls.microvm import initramfs

NEEDED = ("virtio_mmio", "fuse")
COMPRESS = {"": bytes, ".gz": gzip.compress, ".xz": lzma.compress, ".zst": zstandard.compress}
MMIO = b"\0depends=virtio-ring\0"


def install(system, version, image, lib="usr/lib", suffix="", built_in="kernel/fs/fuse/fuse.ko\n"):
    (folder := system / lib / "modules" / version / "kernel").mkdir(parents=True)
    (folder.parent / "modules.builtin").write_text(built_in)
    for name, data in (("virtio_mmio", MMIO), ("virtio-ring", b"ring")):
        (folder / f"{name}.ko{suffix}").write_bytes(COMPRESS[suffix](data))
    (path := system / image.format(version)).parent.mkdir(exist_ok=True)
    header = bytes(0x202) + b"HdrS" + bytes(8) + b"\x00\x01"
    path.write_bytes(header.ljust(0x300, b"\0") + f"{version} (builder@host) #1\0".encode())
    return path


@pytest.mark.parametrize(
    ("version", "image", "lib", "suffix"),
    [
        ("6.1.0-40-amd64", "boot/vmlinuz-{}", "lib", ""),
        ("6.8.0-90-generic", "boot/vmlinuz-{}", "usr/lib", ".zst"),
        ("6.19.10-300.fc44.x86_64", "usr/lib/modules/{}/vmlinuz", "usr/lib", ".xz"),
        ("6.18.2-arch1-1", "boot/vmlinuz-linux", "usr/lib", ".zst"),
        ("6.12.1-0-virt", "boot/vmlinuz-virt", "lib", ".gz"),
    ],
)
def test_a_kernel_is_found_with_its_modules(tmp_path, version, image, lib, suffix):
    path = install(tmp_path, version, image, lib, suffix)
    found = kernel.installed_kernel(tmp_path, NEEDED)
    assert (found.image, found.folder.name) == (path, version)
    files = initramfs.read_modules(found, NEEDED).files
    assert list(files.items()) == [("virtio_ring", b"ring"), ("virtio_mmio", MMIO)]


def test_the_running_kernel_goes_first_and_then_the_newest_that_will_do(tmp_path):
    paths = [install(tmp_path, name, "boot/vmlinuz-{}") for name in (platform.release(), "1", "2")]
    paths.append(install(tmp_path, "3", "boot/vmlinuz-{}", built_in=""))
    for age, path in enumerate(paths):
        os.utime(path, (age, age))
    for path in (paths[0], paths[2], paths[1]):
        assert kernel.installed_kernel(tmp_path, NEEDED).image == path
        path.unlink()
    with pytest.raises(OSError, match="vmlinuz-3 lacks fuse"):
        kernel.installed_kernel(tmp_path, NEEDED)


@pytest.mark.parametrize(
    ("family", "command"), [("fedora", "dnf install kernel-core"), ("arch", "pacman -S linux")]
)
def test_a_host_with_no_kernel_is_told_its_own_package(tmp_path, monkeypatch, family, command):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(kernel, "KERNEL_IMAGES", ())
    monkeypatch.setattr(kernel, "distribution", lambda: Distribution(family, "", "", family))
    with pytest.raises(WallUnavailableError, match="none is installed") as raised:
        asyncio.run(kernel.find_kernel(Settings(home=str(tmp_path))))
    assert command in raised.value.hint


def test_only_a_distributions_main_archive_is_a_mirror():
    targets = """\
https://docker.example/linux/debian/ trixie stable
mirror+file:/etc/apt/mirrors/debian.list/ trixie main
mirror+file:/etc/apt/mirrors/debian.list/ trixie main
mirror+file:/etc/apt/mirrors/debian-security.list/ trixie-security main
https://flat.example/ ./ $(COMPONENT)
"""
    assert apt_download.mirrors(targets) == ["mirror+file:/etc/apt/mirrors/debian.list/"]
