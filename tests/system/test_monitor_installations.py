"""runsc and QEMU, installed as other distributions and their own makers install them."""

import asyncio
import os
import shutil
from pathlib import Path

import pytest
from support import must

from sandroom import Limits, Room, SnapshotError, WallUnavailableError
from sandroom.api.settings import Settings
from sandroom.images.tools import apt_download
from sandroom.images.tools.qemu import find_qemu
from sandroom.walls.microvm import machine

SMALL = Limits(memory="128MiB", disk="64MiB")
QEMU = "qemu-system-x86_64"


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


def check_saves(room):
    """Both the fork and the room that it was saved from go on with the process."""
    echo = room.spawn("cat")
    with room.fork() as fork:
        for process in (fork.attach(echo.id), echo):
            process.write("alive\n")
            assert next(iter(process)) == "alive\n"


@pytest.mark.backends("gvisor")
def test_runsc_finds_the_folder_beside_it(restart, tmp_path):
    # Debian's runsc is one file, so here that file is the sidecar.
    (sidecars := tmp_path / "release/gvisor-bin").mkdir(parents=True)
    shutil.copy(os.environ["SANDROOM_RUNSC"], sidecars / "gvisor_sentry")
    start = 'own=$(readlink -f "$0"); exec "${own%/*}/gvisor-bin/gvisor_sentry" "$@"'
    runsc = script(sidecars.parent / "runsc", start)
    (tmp_path / "link").symlink_to(runsc)
    restart(runsc=tmp_path / "link")
    with Room(limits=SMALL) as room:
        check_saves(room)


@pytest.fixture
def private_qemu(tmp_path):
    """The host's QEMU in a prefix that only its owner can read, behind a wrapper as in Nix."""
    prefix, installed = tmp_path / "prefix", Path(shutil.which(QEMU)).resolve()
    (prefix / "bin").mkdir(parents=True, mode=0o700)
    Path(shutil.copy(installed, prefix / "bin/.wrapped")).chmod(0o700)
    for name in ("lib", "share"):  # QEMU finds its modules and firmware from its own path
        (prefix / name).symlink_to(installed.parents[1] / name)
    (prefix / "bin/canary").write_text("the user's own")
    return script(prefix / "bin" / QEMU, f'exec {prefix}/bin/.wrapped "$@"')


@pytest.mark.backends("microvm")
def test_a_private_qemu_with_no_microvm_machine_and_a_private_kernel(
    private_qemu, restart, tmp_path, monkeypatch
):
    kernel = Path(os.environ["SANDROOM_KERNEL"])
    (tmp_path / "usr").symlink_to(kernel.parents[1] / "usr")
    Path(shutil.copy(kernel, tmp_path / "vmlinuz-linux")).chmod(0o600)
    monkeypatch.setattr(machine, "MICROVM", machine.Q35)
    restart(qemu=private_qemu, kernel=tmp_path / "vmlinuz-linux")
    with Room(limits=SMALL) as room:
        assert "q35" in room.enforced.mechanisms["isolation"]
        check_saves(room)
    layer = asyncio.run(find_qemu(Settings.from_environment())).layer
    copied = {path.name for path in layer.rglob("*")}
    assert {".wrapped", "bios-256k.bin"} <= copied and "canary" not in copied


def test_a_qemu_that_cannot_confine_itself_is_refused_with_its_reason(tmp_path):
    # What a QEMU that is built without libseccomp says.
    refusal = "echo '-sandbox support is not enabled in this QEMU binary' >&2; exit 1"
    qemu = script(tmp_path / QEMU, f'case "$*" in *-sandbox*) {refusal};; esac; exec {QEMU} "$@"')
    for program, words in ((qemu, "-sandbox support is not"), ("true", "not QEMU")):
        with pytest.raises(WallUnavailableError, match=words) as raised:
            asyncio.run(find_qemu(Settings(home=str(tmp_path), qemu=str(program))))
        assert "SANDROOM_QEMU" in raised.value.hint


def unpack_qemu(suite, folder):
    """Unpacks another Debian's QEMU with its own libraries and loader, at absolute paths."""
    columns = "--format=$(REPO_URI) $(RELEASE) $(COMPONENT)"
    mirror = apt_download.mirrors(must("apt-get", "indextargets", "--no-release-info", columns))[0]
    for name in ("lists", "archives"):
        (folder / name / "partial").mkdir(parents=True)
    (folder / "sources.list").write_text(f"deb {mirror} {suite} main\n")
    (folder / "status").touch()
    own = {"Etc::SourceList": "sources.list", "Etc::SourceParts": "none", "Cache": "."}
    own |= {"State::Lists": "lists", "State::Status": "status"}
    apt = ["apt-get", "-qq", *(f"-oDir::{key}={folder / path}" for key, path in own.items())]
    must(*apt, "update")
    must(
        *apt, "install", "--download-only", "--no-install-recommends", "qemu-system-x86", "patchelf"
    )
    for archive in folder.glob("archives/*.deb"):
        must("dpkg-deb", "-x", archive, folder / "root")
    libraries, programs = folder / "root/usr/lib/x86_64-linux-gnu", folder / "root/usr/bin"
    loader = libraries / "ld-linux-x86-64.so.2"
    paths = ["--set-interpreter", loader, "--force-rpath", "--set-rpath", libraries]
    must(loader, "--library-path", libraries, programs / "patchelf", *paths, programs / QEMU)
    return programs / QEMU


if os.environ.get("EVERY_CASE"):

    @pytest.mark.timeout(1800)
    @pytest.mark.backends("microvm")
    @pytest.mark.parametrize("suite", ["trixie", "sid"])
    def test_a_newer_qemu_saves_and_another_gets_only_the_files(suite, restart, tmp_path):
        restart(qemu=unpack_qemu(suite, tmp_path))
        with Room(limits=SMALL) as room:
            room.write_file("f", "kept")
            check_saves(room)
            snapshot = room.snapshot()
        restart(qemu=QEMU)
        with pytest.raises(SnapshotError, match=r"another QEMU \(1\d\."):
            Room(snapshot=snapshot)
        with Room(snapshot=snapshot, wall="container") as room:
            assert room.read_file("f") == b"kept"
