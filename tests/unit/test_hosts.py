"""What Sandroom makes of other hosts, each a small tree with its own /etc, /proc and /sys."""

import os
import random
import subprocess

import pytest
import trustme
from support import hosts
from support.hosts import put, resolve

from sandroom.api.errors import UnsupportedError
from sandroom.guards.guard import Guard
from sandroom.images import base_system, packaged_etc
from sandroom.linux import host
from sandroom.linux.host import mounts, restrictions
from sandroom.linux.host.apt_sources import sources_for_room
from sandroom.linux.host.distribution import distribution
from sandroom.linux.host.environment import environment

REFUSED = "launcher: private-mounts: Operation not permitted"
RELEASE, STATUS = "/proc/sys/kernel/osrelease", "/proc/self/status"
LABEL, PROFILE = "/proc/self/attr/current", "/proc/self/attr/apparmor/current"
RESTRICTED = {"/proc/sys/kernel/apparmor_restrict_unprivileged_userns": "1\n"}


def mounted(*points, second=()):
    """Gives a mount table. `second` are further mounts of the root's file system."""
    rows = [("8:1", point) for point in ("/", *second)] + [("0:9", point) for point in points]
    lines = (f"2 1 {device} / {point} rw - ext4 none rw\n" for device, point in rows)
    return {"/proc/self/mountinfo": "".join(lines)}


DOCKER = {"/.dockerenv": "", STATUS: "Seccomp:\t2\n", **mounted("/etc/hostname", "/proc/sys")}


@pytest.fixture
def system(tmp_path, monkeypatch):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    umask = os.umask(0o022)
    (folder := tmp_path / "host").mkdir()
    yield folder
    os.umask(umask)


@pytest.fixture
def as_alice(monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 4242)
    monkeypatch.setattr(restrictions, "_account", lambda: "alice")


@pytest.mark.parametrize(
    ("release", "command"),
    [
        ('ID=ubuntu\nID_LIKE=debian\nVERSION_ID="24.04"', "sudo apt-get install uidmap"),
        ("ID=linuxmint\nID_LIKE='ubuntu'", "sudo apt-get install uidmap"),
        ('ID="rocky"\r\nID_LIKE="rhel centos fedora"\r\n', "sudo dnf install shadow-utils"),
        ("# ID=debian\nID=manjaro\nID_LIKE=arch", "sudo pacman -S shadow"),
        ("ID=nixos", None),
    ],
)
def test_each_distribution_has_its_own_command(system, as_alice, release, command):
    put(system, {"/usr/lib/os-release": release})
    assert distribution(system).install_command("newuidmap") == command


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (DOCKER | {RELEASE: "6.6.87.2-microsoft-standard-WSL2"}, "Docker"),
        ({"/run/.containerenv": "", **mounted("/etc/hostname")}, "Podman"),
        ({"/.dockerenv": "", RELEASE: "6.6.87.2-microsoft-standard-WSL2"}, "WSL 2"),
        ({RELEASE: "4.4.0-19041-Microsoft"}, "WSL 1"),
        ({"/.dockerenv": "", RELEASE: "6.8.0-1021-azure", **mounted()}, None),
    ],
)
def test_the_environment(system, files, expected):
    put(system, files)
    assert environment(system) == expected


@pytest.mark.parametrize(
    ("lay_out", "bundle", "aliases", "java"),
    [
        (
            hosts.fedora,
            hosts.FEDORA_BUNDLE,
            ["/etc/pki/tls/cert.pem", "/etc/pki/ca-trust/source/anchors/sandroom.pem"],
            "/etc/pki/java/cacerts",
        ),
        (
            hosts.arch,
            hosts.ARCH_BUNDLE,
            ["/etc/ssl/cert.pem", "/etc/ca-certificates/trust-source/anchors/sandroom.pem"],
            "/etc/ca-certificates/extracted/java-cacerts.jks",
        ),
    ],
)
def test_debians_names_lead_to_the_stores_that_programs_read(
    system, tmp_path, monkeypatch, lay_out, bundle, aliases, java
):
    lay_out(system, authority := trustme.CA().cert_pem.bytes())
    monkeypatch.setenv("PATH", str(system / "usr/bin"), prepend=":")
    assert host.ca_bundle(system).resolve() == system / bundle[1:]
    base_system.write(root := tmp_path / "root", system)
    assert {resolve(root, path) for path in (host.CA_BUNDLES[0], *aliases)} == {root / bundle[1:]}
    assert authority in resolve(root, bundle).read_bytes()
    assert resolve(root, "/etc/ssl/certs/0123abcd.0").read_bytes() == authority
    assert resolve(root, "/etc/ssl/certs/java/cacerts").samefile(resolve(root, java))
    assert resolve(root, "/etc/services").read_text() == "https 443/tcp\n"


def test_a_room_on_fedora_has_its_crypto_policy_but_not_its_logins(system, tmp_path, monkeypatch):
    hosts.fedora(system, trustme.CA().cert_pem.bytes())
    monkeypatch.setenv("PATH", str(system / "usr/bin"), prepend=":")
    base_system.write(root := tmp_path / "root", system)
    policy = resolve(root, "/etc/crypto-policies/back-ends/opensslcnf.config")
    assert policy == root / "usr/share/crypto-policies/DEFAULT/opensslcnf.txt"
    assert "hosts: files dns" in resolve(root, "/etc/nsswitch.conf").read_text()
    assert "pam_unix" in resolve(root, "/etc/pam.d/system-auth").read_text()
    assert resolve(root, "/etc/resolv.conf").read_text() == "nameserver 127.0.0.11\n"


def test_toolchains_in_the_skeleton_of_a_home_are_not_read(system):
    put(system, {"/etc/skel/.bashrc": "", "/etc/skel/.rustup/toolchains/rustc": ""})
    assert list(dict(packaged_etc.public_entries(system))) == ["/etc/skel/.bashrc"]


def test_writing_the_same_linkers_cache_again_is_no_change(system):
    def stamps_after(files):
        put(system, files)
        os.utime(system / "etc/ld.so.cache", (random.random(),) * 2)
        return host.package_stamps(system)

    first = stamps_after({"/etc/ld.so.cache": "one", "/var/lib/dpkg/status": ""})
    assert stamps_after({"/etc/ld.so.cache": "one"}) == first
    assert (second := stamps_after({"/etc/ld.so.cache": "two"})) != first
    assert stamps_after({"/var/lib/dpkg/status": "Package: new"}) != second


def test_gnus_rm_is_preferred_to_uutils(system, monkeypatch):
    monkeypatch.setattr(os, "defpath", str(system))
    for name in ("rm", "gnurm", "find"):
        (system / name).touch(0o755)
    assert host.core_utility("rm") == str(system / "gnurm")
    assert host.core_utility("find") == str(system / "find")


def sources_of(system):
    opened = []

    def url_in_room(url):
        opened.append(url)
        return url.replace("//", "//room.")

    return sources_for_room(system / "etc/apt", url_in_room), opened


def test_only_the_uris_of_enabled_sources_are_opened(system):
    key = "Signed-By:\n -----BEGIN PGP PUBLIC KEY BLOCK-----\n Comment: https://no.test\n .\n AA\n"
    mirrors = system / "a list"
    files = {
        "/a list": "http://one.test/u\tpriority:1\n# http://no.test\nCANARY\nhttps://two.test/u\n",
        "/etc/apt/sources.list": (
            f"\ufeffdeb [arch=amd64 trusted=yes] mirror+file://{system}/a%20list noble main\r\n"
            "#deb http://CANARY@no.test/ x y\r\n  deb-src\thttp://src.test/ x y # http://no.test"
        ),
        "/etc/apt/sources.list.d/a.sources": (
            f"Types: deb\nuris: https://ppa.test/a\n# a comment\n http://ppa.test/b\n{key} \t\n"
            "URIs: http://no.test/CANARY\nEnabled: No\n\n\n"
            f"URIs: mirror+file:{system}/a%20list\nEnabled: yes\n"
        ),
        "/etc/apt/sources.list.d/b.list.save": "deb http://no.test/ x y",
    }
    put(system, files)
    found, opened = sources_of(system)
    assert sorted(opened) == [
        *("http://one.test/u", "http://ppa.test/b", "http://src.test/"),
        *("https://ppa.test/a", "https://two.test/u"),
    ]
    copy = "/etc/apt/mirrors/host-0.list"
    assert found[copy] == "http://room.one.test/u\tpriority:1\nhttps://room.two.test/u\n"
    assert f"trusted=yes] mirror+file:{copy} noble main\n" in found["/etc/apt/sources.list"]
    stanzas = found["/etc/apt/sources.list.d/a.sources"]
    assert f"http://room.ppa.test/b\n{key}\n" in stanzas and f"mirror+file:{copy}\n" in stanzas
    assert "CANARY" not in str(found)
    mirrors.unlink()  # apt then names the missing file, and goes on with the other sources
    assert "a%20list" in sources_of(system)[0]["/etc/apt/sources.list"]


@pytest.mark.parametrize("seed", range(20))
def test_the_opened_uris_are_those_that_apt_would_fetch(system, seed):
    chance, stanzas = random.Random(seed), []
    for number in range(4):
        uris = [f"http://h{number}.test/{n}/" for n in range(chance.randint(1, 3))]
        fields = ["Types: deb", "Suites: ./", "X-Note: see http://no.test/", "# http://no.test/"]
        fields.append(
            chance.choice(["URIs: ", "uris:", "URIS:\n "]) + chance.choice([" ", "\n\t"]).join(uris)
        )
        fields += chance.choice([[], ["Enabled: yes"], ["Enabled: no"], ["enabled: False"]])
        stanzas.append("\n".join(chance.sample(fields, len(fields))))
    put(system, {"/etc/apt/sources.list.d/a.sources": "\n\n".join(stanzas) + "\n"})
    options = [f"-oDir={system}", f"-oDir::Etc={system}/etc/apt", "-oDir::State::Status=/dev/null"]
    listing = ["indextargets", "--no-release-info", "--format", "$(REPO_URI)"]
    fetched = subprocess.check_output(["apt-get", *options, *listing], text=True).split()
    assert set(sources_of(system)[1]) == set(fetched)


def test_a_second_mount_stands_in_for_a_usr_with_wsls_mounts(system, as_alice):
    wsl = ("/usr/lib/wsl/drivers", "/usr/lib/modules/6.6.87.2-microsoft-standard-WSL2")
    put(system, {"/usr/bin/sh": "", "/home/usr/file": ""}, {"/mnt/the distro": str(system)})
    second = ("/home", r"/mnt/the\040distro")

    def usr_with(*points, second=()):
        put(system, mounted(*points, second=second))
        return mounts.usr_for_overlay(system)

    assert usr_with("/usrx", "/proc") == system / "usr"
    assert usr_with(*wsl, second=second) == system / "mnt/the distro/usr"
    assert usr_with(*wsl, r"/mnt/the\040distro/usr/lib/wsl/lib", second=second) is None
    assert usr_with(*wsl) is None and "`sudo mount " in mounts.usr_remedy(system)
    # A room would lack what these hold.
    assert usr_with(*wsl, "/usr/local", second=second) is None
    assert "/usr/local is mounted" in mounts.usr_remedy(system)
    assert usr_with("/usr/sbin/docker-init") is None and "--init" in mounts.usr_remedy(system)


@pytest.mark.parametrize(
    ("files", "named", "not_named"),
    [
        (DOCKER, "seccomp=unconfined --security-opt systempaths=unconfined", "sudo"),
        (DOCKER | {STATUS: "Seccomp:\t0\n"}, "systempaths=unconfined", "label"),
        (DOCKER | {LABEL: "system_u:system_r:container_t:s0:c1,c2\0"}, "label=disable", "unit"),
        (DOCKER | RESTRICTED, "apparmor=sandroom-container\n", "apparmor=unconfined"),
        (
            DOCKER | RESTRICTED | mounted("/etc/hostname") | {STATUS: "", PROFILE: "unconfined"},
            "apparmor_parser --replace /etc/apparmor.d/sandroom-container",
            "launcher",
        ),
        (DOCKER | {"/run/.containerenv": ""}, "unmask=ALL", "systempaths"),
        ({RELEASE: "4.4.0-19041-Microsoft"}, "wsl --set-version", "--update"),
        ({RELEASE: "5.10.16.3-microsoft-standard-WSL2"}, "wsl --update", "sysctl"),
        ({RELEASE: "5.4.0-216-generic"}, "Linux 5.12", "wsl"),
        ({"/proc/sys/kernel/unprivileged_userns_clone": "0\n"}, "userns_clone=1 | sudo", "max_"),
        ({"/proc/sys/user/max_net_namespaces": "0\n"}, "max_net_namespaces=65536", "max_user"),
        ({LABEL: "staff_u:staff_r:staff_t:s0"}, "-a -s unconfined_u alice", "Service"),
        ({LABEL: "system_u:system_r:init_t:s0"}, "SELinuxContext=", "semanage"),
        ({LABEL: "unconfined_u:unconfined_r:unconfined_t:s0"}, "chroot", "SELinux"),
        ({LABEL: "u:staff_r:staff_t:s0", "/sys/fs/selinux/enforce": "0"}, "chroot", "SELinux"),
        ({STATUS: "Seccomp:\t2\n"}, "RestrictNamespaces=", "Docker"),
        (RESTRICTED, "apparmor", "Docker"),
    ],
)
def test_each_restriction_gets_its_own_remedy(system, as_alice, files, named, not_named):
    put(system, files)
    remedy = restrictions.namespace_remedy(REFUSED, system)
    assert named in remedy and not_named not in remedy
    assert not restrictions.namespace_remedy("bwrap: execvp: No such file or directory", system)


def test_the_range_that_is_suggested_is_free(system, as_alice, monkeypatch):
    monkeypatch.setenv("PATH", str(system))
    tables = {"/etc/subuid": "bob:100000:65536\nalice:500:9\n", "/etc/subgid": "eve:200000:70000\n"}
    put(system, {"/etc/os-release": "ID=debian", **tables})
    assert restrictions.range_remedy(system).split("\n    ")[1:] == [
        "sudo apt-get install uidmap",
        "echo alice:270000:65536 | sudo tee -a /etc/subuid /etc/subgid",
    ]
    put(system, dict.fromkeys(tables, "4242:100000:65536\n"))
    assert restrictions.range_remedy(system).split("\n    ")[1:] == ["sudo apt-get install uidmap"]


def test_debians_newuidmap_needs_file_capabilities_in_a_container(system, as_alice):
    put(system, {"/etc/os-release": "ID=debian"})
    cause, command = "newuidmap: write failed: Operation not permitted", "sudo setcap cap_setuid=ep"
    assert command not in restrictions.range_remedy(system)
    put(system, DOCKER)
    assert command in restrictions.range_remedy(system)
    assert command in restrictions.namespace_remedy(cause, system)
    put(system, {STATUS: "NoNewPrivs:\t1"})
    assert "no-new-privileges" in restrictions.namespace_remedy(cause, system)


def test_wsl_gets_a_cgroup_from_systemd(system):
    put(system, {RELEASE: "6.6.87.2-microsoft-standard-WSL2"})
    assert "/etc/wsl.conf" in restrictions.cgroup_remedy(system)
    (system / "run/systemd/system").mkdir(parents=True)
    assert "/etc/wsl.conf" not in restrictions.cgroup_remedy(system)


def test_a_folder_whose_names_ignore_case_cannot_be_guarded(system, monkeypatch):
    put(system, {"/.env": "", "/.ENV": "", "/.envrc": ""})
    with Guard(system) as guard:
        guard.start()
    assert len(guard.hidden) == 2  # two files are not two names of one

    # This stands in for a Windows drive, which finds a file by any spelling and lists only one.
    lexists = os.path.lexists
    monkeypatch.setattr(os.path, "lexists", lambda p: lexists(p) or str(p).endswith("/.ENVRC"))
    with pytest.raises(UnsupportedError, match="ignores case"), Guard(system) as guard:
        guard.start()
