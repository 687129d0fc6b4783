"""What a room gets of a stand-in host's /etc and package database."""

import gzip
import hashlib
import os
import random

import pytest

from sandroom.images import base_system, dpkg_status, package_database, packaged_etc

JAVA = "etc/java-17/security/java.security"
SHIPPED = {
    "etc/maven/m2.conf": "main is maven\n",
    "etc/maven/settings.xml": "<settings/>\n",
    "etc/init.d/web": "#!/bin/sh\n",
    "etc/services": "http 80/tcp\n",
    "etc/web/web.conf": "port 80\n",
    "etc/web/with space": "named oddly\n",
    "etc/web/closed": "shipped CANARY\n",
    "etc/apt/apt.conf.d/50hook": "Post-Invoke\n",
    JAVA: "security.provider.1=SUN\n",
    "usr/share/readline/inputrc": "set bell on\n",
    "usr/share/empty": "",
    "usr/lib/R/Renviron.ucf": "A=1\nB=2\nPAPER=letter\n",
}
CHANGED = {
    "etc/maven/settings.xml": "<settings><password>CANARY</password></settings>\n",
    "etc/services": "http 80/tcp\nCANARY 9000/tcp\n",
    "etc/web/web.conf": "port 80 CANARY\n",
    "etc/web/web.conf.dpkg-dist": "port 80\n",
    JAVA: "# CANARY\nsecurity.provider.1=SUN\npin=CANARY\njdk.tls.disabledAlgorithms=A, \\\n B\n",
    "etc/inputrc": "set bell on\n",
    "etc/R/Renviron": "A=1\nB=2\nPAPER=CANARY\n",
    "etc/CANARY-flag": "",
    "etc/passwd": "CANARY:x:1001:1001::/home/CANARY:/bin/sh\n",
    **dict.fromkeys(
        ("etc/pip.conf", "etc/machine-id", "etc/shadow", "etc/ssh/ssh_host_rsa_key.pub"), "CANARY"
    ),
    **dict.fromkeys(("etc/apt/auth.conf", "etc/apt/apt.conf.d/proxy"), "CANARY"),
    **dict.fromkeys(("etc/ssl/certs/own.pem", "var/lib/web/data"), "CANARY"),
    "etc/ld.so.cache": "an index",
}
LINKS = {
    "etc/web/enabled": "web.conf",
    "etc/web/chained": "/etc/web/enabled",
    "etc/web/module": "/usr/share/web/module",
    "etc/web/CANARY": "../pip.conf",
    "etc/web/home": "/home/CANARY",
    "etc/localtime": "/usr/share/zoneinfo/CANARY",
    "etc/systemd/system/vpn@CANARY.service": "/usr/lib/systemd/system/vpn@.service",
}
FOLDERS = ["var/lib", "var/lib/web"]


def put(system, files):
    for name, text in files.items():
        (system / name).parent.mkdir(parents=True, exist_ok=True)
        (system / name).write_bytes(text if isinstance(text, bytes) else text.encode())


def checksum(name, text):
    return hashlib.new(name, text.encode()).hexdigest()


def dpkg(system, _):
    etc = {name: text for name, text in SHIPPED.items() if name.startswith("etc/")}
    conffiles = "".join(f" /{name} {checksum('md5', text)}\n" for name, text in etc.items())
    sums = (f"{checksum('md5', SHIPPED[name])}  {name}\n" for name in SHIPPED.keys() - etc.keys())
    status = "Package: all\nStatus: install ok installed\nArchitecture: arm64\nMulti-Arch: same\n"
    database = {
        "dpkg/status": f"{status}Conffiles:\n{conffiles}",
        "dpkg/info/all:arm64.md5sums": "".join(sums),
        "dpkg/info/all:arm64.list": "".join(f"/{name}\n" for name in (*FOLDERS, *SHIPPED)),
        "ucf/registry": "r-base \t /etc/R/Renviron\n",
    }
    put(system / "var/lib", database)


def pacman(system, _):
    lines = ["#mtree", "/set type=file", *(f"./{name} type=dir" for name in FOLDERS)]
    for name, text in SHIPPED.items():
        escaped = name.replace(" ", r"\040")
        lines.append(f"./{escaped} time=1.0 sha256digest={checksum('sha256', text)}")
    put(system, {"var/lib/pacman/local/all-1/mtree": gzip.compress("\n".join(lines).encode())})


def rpm(system, monkeypatch):
    lines = [f"{checksum('sha256', text)} /{name}" for name, text in SHIPPED.items()]
    listing = "\n".join([*lines, *(f" /{name}" for name in FOLDERS)])
    put(system, {"var/lib/rpm/rpm": f"#!/bin/sh\ncat <<END\n{listing}\nEND\n"})
    (system / "var/lib/rpm/rpm").chmod(0o755)
    monkeypatch.setenv("PATH", str(system / "var/lib/rpm"), prepend=":")


@pytest.fixture
def system(tmp_path):
    umask = os.umask(0o022)
    put(folder := tmp_path / "host", SHIPPED | CHANGED)
    for name, target in LINKS.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).symlink_to(target)
    (folder / "etc/init.d/web").chmod(0o755)
    (folder / "etc/web/closed").chmod(0o640)
    yield folder
    os.umask(umask)


def everything(root):
    """Returns every name, link target and file's contents."""
    found = []
    for path in root.rglob("*"):
        found.append(str(path.relative_to(root)))
        if path.is_symlink():
            found.append(os.readlink(path))
        elif path.is_file():
            found.append(path.read_text(errors="replace"))
    return "\n".join(found)


@pytest.mark.parametrize("database", [dpkg, pacman, rpm])
def test_a_room_gets_what_was_shipped_and_nothing_private(system, tmp_path, monkeypatch, database):
    database(system, monkeypatch)
    base_system.write(root := tmp_path / "root", system)
    assert "CANARY" in everything(system) and "CANARY" not in everything(root)
    for name in ("maven/m2.conf", "services", "web/web.conf", "web/with space"):
        assert (root / "etc" / name).read_text() == SHIPPED[f"etc/{name}"]
    assert (root / "etc/inputrc").read_text() == "set bell on\n"
    assert (root / "etc/ld.so.cache").read_text() == "an index"
    assert (root / JAVA).read_text().split() == [
        *("security.provider.1=SUN", "jdk.tls.disabledAlgorithms=A,", "\\", "B")
    ]
    assert os.access(root / "etc/init.d/web", os.X_OK)
    assert all((root / "etc/web" / name).is_symlink() for name in ("enabled", "chained", "module"))
    assert not os.listdir(root / "var/lib/web") and not os.listdir(root / "etc/apt/apt.conf.d")
    if database is dpkg:
        assert (root / "etc/R/Renviron").read_text() == SHIPPED["usr/lib/R/Renviron.ucf"]


def test_without_a_database_a_room_gets_the_essentials(system, tmp_path):
    base_system.write(root := tmp_path / "root", system)
    assert (root / "etc/services").exists() and (root / JAVA).exists()
    assert not (root / "etc/maven").exists() and not (root / "etc/pip.conf").exists()


def test_nothing_is_written_through_a_link_of_the_hosts(system, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    for name in ("pam.d", "hosts", "login.defs"):
        (system / "etc" / name).symlink_to(f"/usr/..{outside}" if name == "pam.d" else "/usr/x")
    base_system.write(root := tmp_path / "root", system)
    assert not os.listdir(outside) and "localhost" in (root / "etc/hosts").read_text()


PACKAGES = {
    "base": "Essential: yes\nDepends: accounts",
    "accounts": "",
    "db-common": "Conffiles:\n /etc/db.conf 0123456789abcdef0123456789abcdef",
    "db-15": "Provides: db-server (= 15)\nDepends: base, db-common (>= 2)",
    "db": "Depends: db-server:any",
    "libdb": "Section: universe/libs\nDepends: base (>= 1),\n db-common",
    "client": "Depends: libdb, db | base",
    "web": "",
    "edited": "Conffiles:\n /etc/edited 0123456789abcdef0123456789abcdef obsolete",
}


def room_packages(tmp_path, packages, entries):
    status = "\n\n".join(
        f"Package: {name}\nStatus: install ok installed\nInstalled-Size: 1\n{fields}".strip()
        for name, fields in packages.items()
    )
    put(tmp_path, {"var/lib/dpkg/status": status})
    put(tmp_path / "room/var/lib/dpkg", dpkg_status.room_database(tmp_path, entries))
    return {each["Package"]: each for each in package_database.installed_by_dpkg(tmp_path / "room")}


def test_a_rooms_dpkg_does_not_list_services_or_what_needs_them(tmp_path):
    info = {
        "accounts.postinst": "groupadd shadow",
        "db-common.postinst": "  adduser --system db",
        "client.postinst": "# no adduser here",
        "web.list": "/etc\n/etc/init.d/web\n",
    }
    put(tmp_path / "var/lib/dpkg/info", info)
    found = room_packages(tmp_path, PACKAGES, {"/etc/db.conf": packaged_etc.File(b"")})
    assert list(found) == ["base", "accounts", "libdb", "client", "edited"]
    assert (found["libdb"]["Depends"], found["client"]["Depends"]) == ("base (>= 1)", "libdb")
    assert "Installed-Size" in found["client"]
    assert found["edited"].keys() == {"Package", "Status"}
    status = (tmp_path / "room/var/lib/dpkg/status").read_text()
    assert f"config-files\nConffiles:\n /etc/db.conf {checksum('md5', '')}\n" in status


@pytest.mark.parametrize("seed", range(10))
def test_every_dependency_in_a_rooms_database_is_met(tmp_path, seed):
    chance, names = random.Random(seed), [f"p{number}" for number in range(20)]
    packages = {}
    for name in names:
        clauses = [" | ".join(chance.sample(names, chance.randint(1, 2))) for _ in range(2)]
        packages[name] = f"Section: {chance.choice(['libs', 'net'])}\nDepends: {', '.join(clauses)}"
    services = chance.sample(names, 2)
    put(tmp_path / "var/lib/dpkg/info", {f"{name}.preinst": "useradd x" for name in services})
    found = room_packages(tmp_path, packages, {})
    assert found and found.keys().isdisjoint(services)
    for package in found.values():
        assert set(package.get("Depends", "").replace(",", "").split()) - {"|"} <= found.keys()
