"""Real rooms on stand-ins for other hosts, in namespaces of their own. EVERY_CASE=1 adds Arch."""

import os
import re
import sys

import pytest
from support import HOST, PROGRAMS, make_home, need, run
from support.hosts import FEDORA_BUNDLE
from support.images import busybox_layer, entry, layout, tar
from support.packages import apt_repository

from sandroom import Image, Network, Room
from sandroom.network.authority import authority

pytestmark = pytest.mark.root_only

SANDROOM = (sys.executable, "-m", "sandroom")
CLIENTS = """set -e
for url; do
    curl -fsS $url
    python -c "import os, urllib.request as u; os.write(1, u.urlopen('$url').read())"
    node -e 'fetch(process.argv[1]).then(r => r.text()).then(t => process.stdout.write(t))' $url
    git ls-remote $url
    env -i openssl s_client -verify_return_error -brief -connect ${url#https://} </dev/null
done
"""
MACHINE = f"""getent hosts {HOST} >/dev/null
echo 'int main() {{}}' >main.c && cc main.c && ./a.out
echo $(id -un) $(sudo id -un) $(readlink /usr/sbin) $(. /etc/os-release && echo $ID)
"""


@pytest.fixture
def on_host(tmp_path):
    """Runs a command there, with none of this machine's own settings for certificates."""
    home = make_home(tmp_path / "home")
    env = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "HOME": str(tmp_path)}
    env |= {"SANDROOM_HOME": str(home), "TEST_CACHES": os.environ["TEST_CACHES"]}
    env |= {"SANDROOM_POOL": "0", "SANDROOM_RUNSC": "/bin/false", "SANDROOM_QEMU": "/bin/false"}

    def run_there(name, options, *command):
        namespaces = ["unshare", "--mount", "--pid", "--fork", "--kill-child"]
        program = [sys.executable, PROGRAMS / "other_host.py", name, tmp_path, options]
        return run(*namespaces, *program, *command, env=env)

    return run_there


@pytest.mark.parametrize("name", ["fedora", *(["arch"] if os.environ.get("EVERY_CASE") else [])])
def test_a_room_has_tls_names_users_and_a_compiler(on_host, servers, name):
    need("curl", "node", "git", "openssl", "cc")
    ref = f"{'1' * 40}\trefs/heads/main\n"  # which git takes for a repository, and all can print

    def respond(request):
        return b"ref: refs/heads/none\n" if request.path == "/HEAD" else ref.encode()

    tunnelled, inspected = (servers.start(respond, tls=True) for _ in range(2))
    doors = ["--allow", tunnelled.rule, "--allow", f"GET {inspected.rule}"]
    command = ["sh", "-c", CLIENTS + MACHINE, "sh", tunnelled.url, inspected.url]
    flags = [*doors, "--sudo", "--timeout", "4m"]
    done = on_host(name, servers.ca_file, *SANDROOM, "exec", *flags, "--", *command)
    assert done.stdout == ref * 8 + f"user root bin {name}\n", done.stderr

    build = "import sandroom; sandroom.Image().apt('jq').build()"
    refused = on_host(name, servers.ca_file, sys.executable, "-c", build).stderr
    assert re.search(rf"(?i)runs {name} .*, which has no apt.*\n.*from_registry", refused), refused


def test_a_fedora_image_keeps_its_own_authorities_and_gains_the_proxys(tmp_path):
    system = tar(entry(FEDORA_BUNDLE[1:], "THE IMAGE'S OWN\n"))
    image = Image.from_oci(layout(tmp_path / "oci", busybox_layer(), system))
    with Room(image=image, network=Network(allow=[f"GET {HOST}:1"])) as room:
        for path in (FEDORA_BUNDLE, "$SSL_CERT_FILE"):
            bundle = room.exec(f"cat {path}").stdout_bytes
            assert authority().certificate in bundle and bundle.endswith(b"THE IMAGE'S OWN\n")


def test_apt_works_over_wsls_mounts_with_a_list_of_mirrors(on_host, servers, tmp_path):
    need("apt-get", "dpkg-deb")
    mirror = servers.start(apt_repository(tmp_path, "usr/share/tiny-file"))
    install = "apt-get update && apt-get install -y tiny && cat /usr/share/tiny-file"
    flags = ["--registries", "--user", "root", "--timeout", "4m"]
    url = f"http://127.0.0.1:{mirror.server_port}/"
    done = on_host("wsl", url, *SANDROOM, "exec", *flags, "--", "sh", "-c", install)
    assert done.stdout.endswith("installed"), done.stdout + done.stderr


def test_in_docker_the_options_that_doctor_prints_are_enough(on_host):
    doctor = on_host("docker", "", *SANDROOM, "doctor")
    assert doctor.returncode == 1 and " in Docker\n" in doctor.stdout, doctor.stdout + doctor.stderr
    options = re.findall(r"(?m)^ +(--security-opt .*)$", doctor.stdout)[0]
    command = [*SANDROOM, "exec", "--", "id", "-un"]
    done = on_host("docker", options, *command)
    assert done.stdout == "user\n", done.stderr
    # With only the option that is best known, a later step fails, and names the same remedy.
    done = on_host("docker", "--security-opt seccomp=unconfined", *command)
    assert done.returncode == 125 and options in done.stderr
