"""Steps. Any account can run these."""

import asyncio
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import HOST, make_wheel, must, need, serve_folder
from support.images import busybox_layer, entry, host_files, layout, sh, symlink, tar

import sandroom
from sandroom import Image, ImageError, Limits, Network, Room

pytestmark = pytest.mark.family("image")


@pytest.fixture(scope="module")
def busybox(tmp_path_factory):
    return Image.from_oci(layout(tmp_path_factory.mktemp("busybox") / "oci", busybox_layer()))


def steps_shown(capsys):
    lines = capsys.readouterr().err.splitlines()
    return [line.split()[1] for line in lines if not line.startswith("sandroom:  ")]


def test_a_cache_mount_may_hold_what_its_owner_cannot_read(busybox, tmp_path):
    (tmp_path / "Dockerfile").write_text(
        f"FROM {busybox.build().id}\n"
        "RUN --mount=type=cache,target=/tmp/c mkdir -p /tmp/c/a/b && echo kept >/tmp/c/a/b/file "
        "&& chmod 0 /tmp/c/a/b/file /tmp/c/a/b /tmp/c/a\n"
        "RUN --mount=type=cache,target=/tmp/c chmod -R u+rX /tmp/c && cat /tmp/c/a/b/file >/seen\n"
    )
    with Room(image=Image.from_dockerfile(tmp_path)) as room:
        assert sh(room, "cat /seen && ls -A /tmp") == "kept"


def test_steps_are_cached_by_content_and_show_progress(tmp_path, capsys, enforced):
    (file := tmp_path / "in.txt").write_text("one")
    image = Image().run("echo working; head -c 8 /dev/urandom > a").copy(file).run("cat in.txt > b")
    first = image.build()
    assert "sandroom:   working\n" in capsys.readouterr().err
    os.utime(file, (1, 1))
    assert image.build() == first and steps_shown(capsys) == []
    file.write_text("two")
    with Room(image=image) as room:
        assert room.read_file("b") == b"two" and steps_shown(capsys) == ["copy", "run"]
    assert image.build(rebuild=True).id != first.id and len(steps_shown(capsys)) == 3


def test_builds_at_once_share_the_work(tmp_path, capsys, enforced):
    (tmp_path / "big").write_bytes(os.urandom(9 << 20))
    image = Image().copy(tmp_path / "big").run("head -c 8 /dev/urandom > a")

    async def in_a_room():
        async with sandroom.AsyncRoom(image=image) as room:
            assert await room.read_file("big") == (tmp_path / "big").read_bytes()
            return await room.read_file("a")

    with ThreadPoolExecutor(4) as threads:
        assert len(set(threads.map(lambda _: asyncio.run(in_a_room()), range(4)))) == 1
    assert steps_shown(capsys) == ["copy", "run"]


def test_copy(tmp_path, busybox, enforced):
    (folder := tmp_path / "src").mkdir()
    odd = "é \n" + "n" * 200 + os.fsdecode(b"\xff")
    (folder / "empty").mkdir()
    (folder / odd).write_text("odd")
    (folder / "link").symlink_to(tmp_path / "private")
    (tmp_path / "private").write_text("canary")
    (tool := tmp_path / "tool").write_text("#!/bin/sh\necho ran")
    image = busybox.workdir("/a").user("app").workdir("b").copy(folder).copy(tool, "/etc")
    image = image.copy(tool, "/bin/renamed", mode=0o755, user="root:staff").copy(folder, "/etc")
    with Room(image=image) as room:
        assert [info.name for info in room.list_files("src")] == ["empty", "link", odd]
        assert room.stat("src/link").type == "symlink" and not room.exec("cat src/link").ok
        assert sh(room, "pwd; renamed; ls /etc/tool; stat -c %N /bin").split() == [
            *("/a/b", "ran", "/etc/tool", "'/bin'", "->", "'usr/bin'")
        ]
        if enforced.root_user:
            owners = sh(room, "stat -c %u:%g /a . src src/empty /bin/renamed /etc /etc/empty")
            assert owners.split() == ["0:0", *["500:600"] * 3, "0:50", "0:0", "500:600"]


def test_on_the_hosts_system_usr_can_change_and_the_host_does_not(tmp_path):
    need("dpkg")
    (tool := tmp_path / "sandroom-test-tool").write_text("#!/bin/sh\necho ran")
    image = Image().copy(tool, "/usr/local/bin", mode=0o755).run("rm /usr/bin/factor", user="root")
    with Room(image=image) as room:
        assert sh(room, f"{tool.name}; whoami; type -p factor || true") == "ran\nuser"
    assert not shutil.which(tool.name) and shutil.which("factor")


def test_with_only_sh_long_steps_and_bash_cells_run_and_a_session_is_refused(busybox):
    with Room(image=busybox.run(f"echo {'x' * 200_000} >/tmp/long")) as room:
        cell = room.run("wc -c </tmp/long", language="bash")
        assert (cell.stdout, cell.state_lost) == ("200001\n", True)
        with pytest.raises(sandroom.UnsupportedError, match="needs /bin/bash"):
            room.session().exec("true")


def test_env_user_and_scripts(busybox, enforced):
    image = busybox.env({"PRICE": "$5 $HOME"}, PATH="/x:$PATH").env(PATH="${PATH}:/y").user(500)
    image = image.run('#!/bin/sh -e\necho "$PRICE" $USER > /tmp/seen\n').run(["touch", "argv"])
    with Room(image=image) as room:
        assert sh(room, "cat /tmp/seen; ls") == "$5 $HOME app\nargv"
        assert sh(room, "echo $PATH").split(":")[::7] == ["/x", "/y"]
    with pytest.raises(sandroom.InvalidRequestError, match="no user 'nobody-here'"):
        Room(image=busybox.user("nobody-here"))


def test_a_step_sees_nothing_of_the_host_and_reaches_only_what_it_may(servers, monkeypatch):
    need("curl")
    monkeypatch.setenv("CANARY", "private")
    server = servers.start()
    command = f"test -z $CANARY && test ! -e {__file__} && curl -fsS {server.url} > got"
    with pytest.raises(ImageError, match=f"denied {server.rule}"):
        Image().run(command).build()
    assert not server.requests
    with Room(image=Image().run(command, network=Network([server.rule]))) as room:
        assert room.read_file("got") == b"hello" and not room.exec(["curl", server.url]).ok
        assert "31280" not in room.exec("env").stdout


def test_a_failed_step_says_why(busybox, tmp_path):
    with pytest.raises(
        ImageError, match=r"(?s)run printf .* exit code 3.*\\x1b\]0;x\n  why"
    ) as raised:
        busybox.run(r"printf '\033]0;x\nwhy'; exit 3").build("failed")
    assert "\x1b" not in str(raised.value) and "failed" not in [i.name for i in Image.stored()]
    for image, limits, message in (
        (busybox.run("sleep 30"), Limits(timeout=0.2), "limits.timeout"),
        (busybox.run("head -c 3000000 /dev/zero > a"), Limits(disk="1MiB"), "limits.disk"),
        (busybox.pip("six"), None, "no python3"),
        (busybox.npm("is-number"), None, "no npm"),
        (busybox.conda("jq"), None, "need glibc"),
        (busybox.copy(__file__, "/etc/passwd/below"), None, "Not a directory"),
        (busybox.copy(__file__, "/proc/a"), None, "cannot hold"),
    ):
        with pytest.raises(ImageError, match=message):
            image.build(limits=limits)
    with pytest.raises(FileNotFoundError, match="gone"):
        Room(image=busybox.copy(tmp_path / "gone"))


def test_pip_takes_an_index_a_wheel_and_a_requirements_file(servers, tmp_path, monkeypatch):
    index = servers.start(serve_folder(tmp_path / "index"))
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_INDEX_URL", f"http://bot:made-up-word@127.0.0.1:{index.server_port}/")
    for name in ("named", "listed"):
        make_wheel(tmp_path / "index" / name, name, "N = 1")
    (tmp_path / "requirements.txt").write_bytes(b"\xef\xbb\xbf# A comment\r\nListed==1.0\r\n")
    wheel = make_wheel(tmp_path, "local", "N = 1")
    with Room(
        image=Image().pip("named", wheel, requirements=tmp_path / "requirements.txt")
    ) as room:
        assert room.run("import named, listed, local; named.N + listed.N + local.N").value == 3
        assert sh(room, "pip uninstall -qy named; find /tmp /home/user /workspace -type f") == ""
    assert index.requests[-1].headers["Authorization"]
    with pytest.raises(ImageError, match="no-such-package") as raised:
        Image().pip("no-such-package").build()
    assert "made-up-word" not in str(raised.value)


def test_npm_packages_can_be_run_required_and_imported():
    need("npm")
    with Room(image=Image().npm("is-number@7").npm("semver@7")) as room:
        assert room.list_files("/tmp") == []
        room.write_file("a.mjs", "import is from 'is-number'; console.log(is(1))")
        assert sh(room, "node a.mjs; node -p 'require(`semver`).major(`3.0.0`)'") == "true\n3"
        assert sh(room, "semver -i minor 1.2.3") == "1.3.0"
        room.write_file("/tmp/own/package.json", '{"name": "own", "version": "1.0.0"}')
        assert sh(room, "npm install -s --offline /tmp/own; ls node_modules") == "own"


def test_conda_gives_a_bare_system_a_python_for_cells_and_pip(tmp_path):
    """The system has glibc, but not all that uv needs, so it is pip that is lent."""
    libc = next(info.name for info, _ in host_files("/usr/bin/getconf") if "libc.so" in info.name)
    names = ("libm.so.6", "libdl.so.2", "libpthread.so.0", "librt.so.1", "libutil.so.1")
    more = [f"/{os.path.dirname(libc)}/{name}" for name in names]
    system = layout(tmp_path / "oci", busybox_layer(), tar(*host_files("/usr/bin/getconf", *more)))
    wheel = make_wheel(tmp_path, "local", "N = 4")
    with Room(image=Image.from_oci(system).conda("python=3.14").pip(wheel, "six")) as room:
        assert room.run("import local, six, sys; n = local.N").ok
        assert room.run("[n, sys.prefix, sys.version[:4]]").value == [4, "/opt/conda", "3.14"]
        assert sh(room, "cat /opt/conda/lib/python3.14/site-packages/six-*/INSTALLER") == "pip"
        pool = "import multiprocessing\ndef f(x): return x * n\nmultiprocessing.Pool(1).map(f, [2])"
        assert room.run(pool).value == [8]
        assert room.run("!echo $n").stdout == "4\n"


def test_conda_adds_to_what_is_there():
    with Room(image=Image().conda("jq=1.7").conda("ripgrep")) as room:
        assert sh(room, "jq --version; which rg").split() == ["jq-1.7.1", "/opt/conda/bin/rg"]
        assert room.run("import sys; sys.prefix").value == "/opt/venv"


def test_cells_use_the_python_that_is_first_on_path():
    image = Image().run("python -m venv --without-pip venv").env(PATH="/workspace/venv/bin:$PATH")
    with Room(image=image) as room:
        assert room.run("import sys; sys.prefix").value == "/workspace/venv"
    with pytest.raises(sandroom.UnsupportedError, match="one of its own"):
        Room(image=image, preload=["csv"])


@pytest.fixture
def apt_source(needs_root_user, servers, tmp_path, monkeypatch):
    """A source of the host's, with the package "tiny"."""
    need("apt-get", "dpkg-deb")
    control = "Package: tiny\nVersion: 1\nArchitecture: all\nMaintainer: x\nDescription: x\n"
    for name, text in (("DEBIAN/control", control), ("usr/share/tiny", "installed")):
        (tmp_path / "tiny" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "tiny" / name).write_text(text)
    must("dpkg-deb", "-Zgzip", "--root-owner-group", "-b", tmp_path / "tiny", tmp_path / "tiny.deb")
    size, sha = (
        (tmp_path / "tiny.deb").stat().st_size,
        must("sha256sum", tmp_path / "tiny.deb")[:64],
    )
    (tmp_path / "Packages").write_text(
        f"{control}Filename: tiny.deb\nSize: {size}\nSHA256: {sha}\n"
    )
    server = servers.start(serve_folder(tmp_path))
    source = f"deb [trusted=yes] http://127.0.0.1:{server.server_port} ./"
    (tmp_path / "sources.list").write_text(source)
    monkeypatch.setattr("sandroom.network.registries.APT_FOLDER", tmp_path)
    return source.replace("127.0.0.1", HOST)


def test_apt_on_the_hosts_system(apt_source):
    with Room(image=Image().apt("tiny")) as room:
        assert room.read_file("/usr/share/tiny") == b"installed"
        assert (
            sh(room, "find /var/lib/apt/lists /var/cache/apt /etc/apt/sources.list* -type f") == ""
        )


def test_apt_in_a_system_of_its_own(apt_source, servers, tmp_path):
    other = servers.start()
    programs = [f"/usr/bin/{name}" for name in ("apt-get", "dpkg", "dpkg-deb", "dpkg-split", "tar")]
    programs += [f"/usr/lib/apt/methods/{name}" for name in ("http", "store", "gpgv", "copy")]
    tables = [f"/usr/share/dpkg/{name}table" for name in ("cpu", "tuple")]
    system = tar(
        *host_files(*programs, *tables),
        *(symlink(f"usr/sbin/{name}", "/bin/true") for name in ("ldconfig",)),
        *(entry(f"{name}/") for name in ("var/log/apt", "var/lib/apt", "etc/apt/apt.conf.d")),
        entry("var/lib/dpkg/status"),
        entry("etc/apt/sources.list", f"{apt_source}\ndeb [trusted=yes] {other.url} ./\n"),
    )
    image = Image.from_oci(layout(tmp_path / "oci", busybox_layer(), system))
    with Room(image=image.apt("tiny")) as room:
        assert room.read_file("/usr/share/tiny") == b"installed"
    assert not other.requests  # an image cannot open the host's loopback for itself
