"""Packages install on the host's system as they do in a Debian container."""

import pytest
from support import must, need

from sandroom import Network, Room

POSTINST = """#!/bin/sh -e
. /usr/share/debconf/confmodule
adduser --quiet --system --group --home /var/lib/tiny tiny
dpkg-statoverride --update --add tiny adm 750 /var/lib/tiny
ucf --debconf-ok /usr/share/tiny/settings /etc/tiny.conf
update-rc.d tiny defaults
invoke-rc.d tiny start
"""
SERVICE = """#!/bin/sh
### BEGIN INIT INFO
# Provides: tiny
# Default-Start: 2
### END INIT INFO
su -s /bin/sh tiny -c 'id -un >>/var/lib/tiny/ran'
"""
FILES = {
    # It takes over a file for which the room has a stand-in, as an upgrade would.
    "DEBIAN/control": "Package: tiny\nVersion: 1\nArchitecture: all\nMaintainer: x\n"
    "Description: x\nDepends: adduser, ucf\nReplaces: libpam-runtime\n",
    "DEBIAN/conffiles": "/etc/pam.d/other\n",
    "DEBIAN/postinst": POSTINST,
    "etc/pam.d/other": "# new\n",
    "etc/init.d/tiny": SERVICE,
    "usr/share/tiny/settings": "generated\n",
}


@pytest.mark.usefixtures("needs_root_user")
def test_a_package_adds_a_user_and_a_service(tmp_path):
    need("apt-get", "dpkg-deb", "ucf")
    for name, text in FILES.items():
        (path := tmp_path / "tiny" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(0o755)
    must("dpkg-deb", "--root-owner-group", "--build", tmp_path / "tiny")
    with Room(network=Network(registries=True)) as room:
        room.upload(tmp_path / "tiny.deb", "/tmp/tiny.deb")
        result = room.exec("apt-get install -y /tmp/tiny.deb", user="root", timeout=200)
        assert result.ok, result.stdout + result.stderr
        look = "service tiny start && cat /var/lib/tiny/ran /etc/tiny.conf /etc/pam.d/other"
        result = room.exec(f"{look} && stat -c %U:%G /var/lib/tiny", user="root")
        assert result.stdout == "tiny\ngenerated\n# new\ntiny:adm\n", result.stderr
