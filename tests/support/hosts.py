"""Lays out a root as another distribution's packages do. The programs in it stay this host's.

Each layout is after the packages named in its docstring, and trusts only the given authority.
"""

import gzip
import hashlib
import os

from sandroom.network import java_trust

FEDORA_BUNDLE = "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem"
ARCH_BUNDLE = "/etc/ca-certificates/extracted/tls-ca-bundle.pem"
_SHIPPED = {"/etc/services": "https 443/tcp\n", "/etc/ld.so.conf": "include ld.so.conf.d/*.conf\n"}
_CHECKSUMS = {path: hashlib.sha256(text.encode()).hexdigest() for path, text in _SHIPPED.items()}


def put(root, files=None, links=None):
    """Writes files and symlinks, by their absolute paths, in place of any that are there."""
    for name, value in {**(files or {}), **(links or {})}.items():
        path = root / name[1:]
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        if name in (links or ()):
            path.symlink_to(value)
        else:
            path.write_bytes(value if isinstance(value, bytes) else value.encode())


def resolve(root, path):
    """Follows symlinks as a process whose root is `root` would."""
    done, parts = "/", path.split("/")
    while parts:
        step = os.path.normpath(os.path.join(done, parts.pop(0)))
        if (root / step[1:]).is_symlink():
            target = os.readlink(root / step[1:])
            done, parts = "/" if target.startswith("/") else done, target.split("/") + parts
        else:
            done = step
    return root / done[1:]


def fedora(root, authority):
    """Fedora 44: ca-certificates, crypto-policies, authselect, filesystem and systemd-resolved."""
    extracted = "/etc/pki/ca-trust/extracted"
    listing = "".join(f"{checksum} {path}\n" for path, checksum in _CHECKSUMS.items())
    files = {
        **_SHIPPED,
        "/usr/lib/os-release": 'ID=fedora\nVERSION_ID=44\nPRETTY_NAME="Fedora Linux 44"\n',
        FEDORA_BUNDLE: b"# Test\n" + authority,
        f"{extracted}/pem/directory-hash/Test.pem": authority,
        f"{extracted}/java/cacerts": java_trust.key_store(authority, b""),
        "/usr/share/crypto-policies/DEFAULT/opensslcnf.txt": "TLS.MinProtocol = TLSv1.2\n",
        "/etc/authselect/nsswitch.conf": "passwd: sss\nhosts: resolve [!UNAVAIL=return] dns\n",
        "/etc/authselect/system-auth": "auth required pam_sss.so\n",
        "/usr/lib/sysimage/rpm/rpmdb.sqlite": "",
        "/usr/bin/rpm": f"#!/bin/sh\nprintf '%s' '{listing}'\n",
    }
    links = {
        "/etc/os-release": "../usr/lib/os-release",
        "/etc/ssl/certs": "/etc/pki/tls/certs",
        "/etc/ssl/openssl.cnf": "/etc/pki/tls/openssl.cnf",
        "/etc/pki/tls/certs/0123abcd.0": f"{extracted}/pem/directory-hash/Test.pem",
        "/etc/pki/java/cacerts": f"{extracted}/java/cacerts",
        "/etc/crypto-policies/back-ends/opensslcnf.config": (
            "/usr/share/crypto-policies/DEFAULT/opensslcnf.txt"
        ),
        "/etc/nsswitch.conf": "/etc/authselect/nsswitch.conf",
        "/etc/pam.d/system-auth": "/etc/authselect/system-auth",
        "/etc/resolv.conf": "../run/systemd/resolve/stub-resolv.conf",
        "/var/lib/rpm": "../../usr/lib/sysimage/rpm",
        "/usr/lib/ssl": "/etc/pki/tls",  # so Debian's OpenSSL looks where Fedora's does
        "/usr/sbin": "bin",
        "/usr/local/sbin": "bin",
    }
    put(root, files, links)
    (root / "usr/bin/rpm").chmod(0o755)


def arch(root, authority):
    """Arch: ca-certificates-utils and filesystem. It has dpkg too, as a tool."""
    extracted = "ca-certificates/extracted"
    mtree = "".join(f".{path} sha256digest={checksum}\n" for path, checksum in _CHECKSUMS.items())
    files = {
        **_SHIPPED,
        "/usr/lib/os-release": 'ID=arch\nBUILD_ID=rolling\nPRETTY_NAME="Arch Linux"\n',
        ARCH_BUNDLE: b"# Test\n" + authority,
        f"/etc/{extracted}/cadir/Test.pem": authority,
        f"/etc/{extracted}/java-cacerts.jks": java_trust.key_store(authority, b""),
        "/var/lib/pacman/local/filesystem-1/mtree": gzip.compress(mtree.encode()),
        "/var/lib/dpkg/status": "",
    }
    links = {
        "/etc/os-release": "../usr/lib/os-release",
        "/etc/ssl/cert.pem": f"../{extracted}/tls-ca-bundle.pem",
        "/etc/ssl/certs/ca-certificates.crt": f"../../{extracted}/tls-ca-bundle.pem",
        "/etc/ssl/certs/0123abcd.0": f"../../{extracted}/cadir/Test.pem",
        "/etc/ssl/certs/java/cacerts": f"../../../{extracted}/java-cacerts.jks",
        "/usr/lib/ssl": "/etc/ssl",
        "/usr/sbin": "bin",
    }
    put(root, files, links)


def runner_sources(root, mirror):
    """Ubuntu's deb822 sources, as actions/runner-images points them at a list of mirrors."""
    source = "Types: deb\nURIs: mirror+file:/etc/apt/apt-mirrors.txt\nSuites: ./\nTrusted: yes\n"
    files = {
        "/etc/apt/sources.list": "# Ubuntu sources have moved to /etc/apt/sources.list.d\n",
        "/etc/apt/sources.list.d/ubuntu.sources": source,
        "/etc/apt/apt-mirrors.txt": f"{mirror}\tpriority:1\n",
    }
    put(root, files)
