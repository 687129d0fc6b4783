"""The default room's /etc and /var: a base system of its own, with the packages' configuration."""

from pathlib import Path

from sandroom.images.package_database import Shipped, read_shipped
from sandroom.images.packaged_etc import Entries, File, Link, packaged_entries, packaged_folders
from sandroom.linux.host import TRUST_LINKS

# Debian's base accounts, whose ids are the same everywhere. Packages assume that they exist.
_USERS = """
    root:0:0:/root daemon:1:1:/usr/sbin bin:2:2:/bin sys:3:3:/dev sync:4:65534:/bin
    games:5:60:/usr/games man:6:12:/var/cache/man lp:7:7:/var/spool/lpd mail:8:8:/var/mail
    news:9:9:/var/spool/news uucp:10:10:/var/spool/uucp proxy:13:13:/bin www-data:33:33:/var/www
    backup:34:34:/var/backups list:38:38:/var/list irc:39:39:/run/ircd _apt:42:65534:/nonexistent
    user:1000:1000:/home/user nobody:65534:65534:/nonexistent
"""
_GROUPS = """
    root:0 daemon:1 bin:2 sys:3 adm:4 tty:5 disk:6 lp:7 mail:8 news:9 uucp:10 man:12 proxy:13
    kmem:15 dialout:20 fax:21 voice:22 cdrom:24 floppy:25 tape:26 sudo:27 audio:29 dip:30
    www-data:33 backup:34 operator:37 list:38 irc:39 src:40 shadow:42 utmp:43 video:44 sasl:45
    plugdev:46 staff:50 games:60 users:100 user:1000 nogroup:65534
"""
_PAM = {
    "auth": "auth required pam_unix.so nullok\n",
    "account": "account required pam_unix.so\n",
    "password": "password required pam_unix.so sha512\n",
    "session": "session required pam_permit.so\n",
}
_ALL_OF_PAM = "".join(_PAM.values())


def _account_files() -> dict[str, str]:
    files = dict.fromkeys(("passwd", "shadow", "group", "gshadow"), "")
    for name, uid, gid, home in (user.split(":") for user in _USERS.split()):
        shell = "/bin/bash" if name in ("root", "user") else "/usr/sbin/nologin"
        files["passwd"] += f"{name}:x:{uid}:{gid}:{name}:{home}:{shell}\n"
        files["shadow"] += f"{name}:*:20000:0:99999:7:::\n"
    for name, gid in (group.split(":") for group in _GROUPS.split()):
        files["group"] += f"{name}:x:{gid}:\n"
        files["gshadow"] += f"{name}:*::\n"
    return files


# These files in /etc are the room's own, whatever the host has.
_OWN = {
    **_account_files(),
    "hostname": "sandroom\n",
    "hosts": "127.0.0.1 localhost sandroom\n::1 localhost\n",
    "nsswitch.conf": "passwd: files\ngroup: files\nshadow: files\nhosts: files dns\n",
    "resolv.conf": "nameserver 127.0.0.11\n",
    "shells": "/bin/sh\n/usr/bin/sh\n/bin/bash\n/usr/bin/bash\n",
    "timezone": "Etc/UTC\n",
    "pam.d/other": f"auth sufficient pam_rootok.so\n{_ALL_OF_PAM}",
}
# These stand in for files that the host generated or edited, and that programs fail without.
_DEFAULTS = {
    **{f"pam.d/common-{kind}": line for kind, line in _PAM.items()},
    "pam.d/common-session-noninteractive": _PAM["session"],
    "pam.d/system-auth": _ALL_OF_PAM,
    "pam.d/password-auth": _ALL_OF_PAM,
    "pam.d/postlogin": "",
    "environment": "",
    "default/locale": "LANG=C.UTF-8\n",
    "bash.bashrc": "PS1='\\u@\\h:\\w\\$ '\n",
    "login.defs": "USERGROUPS_ENAB yes\nENCRYPT_METHOD SHA512\n",
    **dict.fromkeys(
        ("ssl/openssl.cnf", "pki/tls/openssl.cnf"),
        "[req]\ndistinguished_name = names\nx509_extensions = v3_ca\n"
        "[names]\ncommonName = Common Name\n"
        "[v3_req]\nbasicConstraints = CA:FALSE\n"
        "[v3_ca]\nsubjectKeyIdentifier = hash\nauthorityKeyIdentifier = keyid:always,issuer\n"
        "basicConstraints = critical,CA:true\n",
    ),
}
_LINKS = {
    "/etc/localtime": "/usr/share/zoneinfo/Etc/UTC",
    "/etc/mtab": "../proc/self/mounts",
    "/var/lock": "/run/lock",
    "/var/run": "/run",
    "/var/spool/mail": "../mail",
}
_FOLDERS = """
    /media /mnt /root /run/lock /srv /tmp /etc/profile.d /etc/skel /etc/ssl/private
    /etc/apt/apt.conf.d /etc/apt/preferences.d /etc/apt/sources.list.d
    /var/cache/apt/archives/partial /var/lib/apt/lists/partial /var/log /var/mail /var/opt /var/tmp
"""
MODES = {
    "etc/gshadow": 0o640,
    "etc/shadow": 0o640,
    "etc/ssl/private": 0o700,
    "run/lock": 0o1777,
    "var/tmp": 0o1777,
}


def _in_etc(files: dict[str, str]) -> Entries:
    return {f"/etc/{name}": File(text.encode()) for name, text in files.items()}


def entries(system: Path, shipped: Shipped) -> Entries:
    """Returns the files and links of a room on `system`."""
    packaged = packaged_entries(system, shipped)
    stores = [store for store in TRUST_LINKS if isinstance(packaged.get(store), File)]
    return {
        **_in_etc(_DEFAULTS),
        "/etc/os-release": Link("../usr/lib/os-release"),
        **packaged,
        **{path: Link(store) for store in stores for path in TRUST_LINKS[store]},
        **_in_etc(_OWN),
        **{path: Link(target) for path, target in _LINKS.items()},
        "/var/lib/dpkg/status": File(b""),
    }


def is_own(data: bytes) -> bool:
    """Whether Sandroom writes such a file. The host may happen to have the same."""
    return File(data) in _in_etc(_OWN | _DEFAULTS).values()


def write(root: Path, system: Path) -> None:
    shipped = read_shipped(system)
    for folder in (*_FOLDERS.split(), *packaged_folders(system, shipped)):
        if folder not in _LINKS:
            (root / folder[1:]).mkdir(parents=True, exist_ok=True)
    found = entries(system, shipped)
    # Links come last, so that nothing is written through one into the host's own folders.
    for path in found:
        (root / path[1:]).parent.mkdir(parents=True, exist_ok=True)
    for path, entry in found.items():
        if isinstance(entry, File):
            (root / path[1:]).write_bytes(entry.data)
            (root / path[1:]).chmod(0o755 if entry.is_executable else 0o644)
    for path, entry in found.items():
        if isinstance(entry, Link) and not (root / path[1:]).is_dir():
            (root / path[1:]).symlink_to(entry.target)
