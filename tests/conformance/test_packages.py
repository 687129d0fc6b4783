import os
import tarfile
import zipfile

import pytest
from support import make_wheel, serve_folder

import sandroom
from sandroom import Room

pytestmark = [
    pytest.mark.host_side,
    pytest.mark.not_in_cluster("the test's cluster reaches no package index"),
]

BACKEND = """
import os, socket, zipfile
def build_wheel(folder, *_, **__):
    saw = [os.path.exists({canary!r}), "CANARY" in os.environ,
           socket.socket().connect_ex(("127.0.0.1", {port})) == 0]
    with zipfile.ZipFile(f"{{folder}}/built-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("built.py", f"SAW = {{saw}}")
        info = "built-1.0.dist-info"
        metadata = "Metadata-Version: 2.1\\nName: built\\nVersion: 1.0\\n"
        wheel.writestr(f"{{info}}/METADATA", metadata)
        wheel.writestr(f"{{info}}/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\n")
        wheel.writestr(f"{{info}}/RECORD", "")
    return "built-1.0-py3-none-any.whl"
"""


@pytest.fixture
def index(servers, tmp_path, monkeypatch):
    server = servers.start(serve_folder(tmp_path / "index"))
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_INDEX_URL", f"http://127.0.0.1:{server.server_port}/")
    return server


def test_a_layer_is_built_once_compiled_and_private_to_each_room(index, tmp_path, capsys):
    with zipfile.ZipFile(make_wheel(tmp_path / "index/tiny", "tiny", "N = 1"), "a") as wheel:
        wheel.writestr("extra/tests/test_it.py", "")
        wheel.writestr("extra/old.py", "print 'which does not compile'")
    with Room(packages=["tiny"]) as room:
        assert "installing tiny" in capsys.readouterr().err
        assert room.exec("ls /opt/venv/lib/*/site-packages/extra/tests").stdout == "test_it.py\n"
        assert room.exec("ls /opt/venv/lib/*/site-packages/__pycache__/tiny.*.pyc").ok
        assert (
            "code object from '" in room.exec("python -v -c 'import tiny' 2>&1 | grep tiny").stdout
        )
        room.run("import site; open(site.getsitepackages()[0] + '/tiny.py', 'w').write('N = 22')")
        assert room.run("import tiny; tiny.N").value == 22
    asked = len(index.requests)
    with Room(packages=["tiny"]) as room:
        assert room.run("import tiny; tiny.N").value == 1
    assert len(index.requests) == asked and capsys.readouterr().err == ""


def test_a_source_packages_build_runs_confined(index, servers, tmp_path, monkeypatch):
    monkeypatch.setenv("CANARY", "private")
    source = tmp_path / "built-1.0"
    source.mkdir()
    port = servers.start().server_port
    (source / "backend.py").write_text(BACKEND.format(canary=str(source), port=port))
    (source / "pyproject.toml").write_text(
        '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]'
    )
    (tmp_path / "index/built").mkdir(parents=True)
    with tarfile.open(tmp_path / "index/built/built-1.0.tar.gz", "w:gz") as archive:
        archive.add(source, source.name)
    for package in ("built", source):
        with Room(packages=[package]) as room:
            assert room.run("import built; built.SAW").value == [False, False, False]


def test_a_loopback_index_keeps_its_address_and_can_only_be_read(index, tmp_path):
    make_wheel(tmp_path / "index/tiny", "tiny")
    status = f"curl -s --noproxy '*' -o /dev/null -w '%{{http_code}}' 127.0.0.1:{index.server_port}"
    with Room(network=sandroom.Network(registries=True)) as room:
        assert room.exec(f"{status}/tiny/").stdout == "200"
        assert room.exec(f"{status}/tiny/ -X PUT").stdout == "403"
    assert [request.method for request in index.requests] == ["GET"]


def test_an_index_login_is_sent_but_never_enters_the_room(index, tmp_path, monkeypatch):
    make_wheel(tmp_path / "index/tiny", "tiny")
    monkeypatch.setenv("PIP_INDEX_URL", f"http://bot:pass%40word@127.0.0.1:{index.server_port}/")
    with Room(packages=["tiny"], network=sandroom.Network(registries=True)) as room:
        assert index.requests[-1].headers["Authorization"] == "Basic Ym90OnBhc3NAd29yZA=="
        assert "word" not in room.exec("env").stdout
        room.set_network(sandroom.Network([index.rule], registries=True))
        room.exec("curl -XPUT $PIP_INDEX_URL")
        assert index.requests[-1].method == "PUT"
        assert index.requests[-1].headers["Authorization"] != "Basic Ym90OnBhc3NAd29yZA=="


def test_a_plain_login_name_does_not_damage_downloads(index, tmp_path, monkeypatch):
    make_wheel(tmp_path / "index/acmecorp", "acmecorp")
    monkeypatch.setenv("PIP_INDEX_URL", f"http://acmecorp:word@127.0.0.1:{index.server_port}/")
    with Room(packages=["acmecorp"]) as room:
        assert room.run("import acmecorp").ok


def test_a_login_in_a_package_url_is_not_shown(index, capsys):
    with pytest.raises(sandroom.PackageError) as raised:
        Room(packages=["a @ http://bob:made-up@refused.invalid/a-1-py3-none-any.whl"])
    assert "made-up" not in str(raised.value) + capsys.readouterr().err


def test_a_failed_install_says_why_and_leaves_nothing(index, new_home):
    with pytest.raises(sandroom.PackageError, match="no-such-package"):
        Room(packages=["no-such-package"])
    with pytest.raises(FileNotFoundError, match=r"gone\.whl"):
        Room(packages=["./gone.whl"])
    assert not list(new_home.glob("layers/*.partial"))


def test_offline_uses_no_index(index, tmp_path, restart):
    restart(offline=1)
    wheel = make_wheel(tmp_path / "index/tiny", "tiny")
    with pytest.raises(sandroom.PackageError, match="SANDROOM_OFFLINE"):
        Room(packages=["tiny"])
    assert Room(packages=[wheel]).run("import tiny").ok and not index.requests


def test_pip_installs_into_a_default_room(room, tmp_path):
    room.upload(make_wheel(tmp_path, "tiny", "N = 3"))
    assert (
        room.exec("pip install -q ./tiny-*.whl && python -c 'import tiny; exit(tiny.N)'").exit_code
        == 3
    )
