"""A repository for apt, with one small package."""

import hashlib

from support import must, serve_folder


def apt_repository(folder, file):
    control = "Package: tiny\nVersion: 1\nArchitecture: all\nMaintainer: x\nDescription: x\n"
    for name, text in (("DEBIAN/control", control), (file, "installed")):
        (folder / "tiny" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "tiny" / name).write_text(text)
    must("dpkg-deb", "--root-owner-group", "--build", folder / "tiny", folder / "tiny.deb")
    deb = (folder / "tiny.deb").read_bytes()
    where = f"Filename: tiny.deb\nSize: {len(deb)}\nSHA256: {hashlib.sha256(deb).hexdigest()}\n"
    (folder / "Packages").write_text(control + where)
    return serve_folder(folder)
