"""The real cargo, Go, Maven and micromamba, in a room, against the host's private registries."""

import base64
import hashlib
import io
import json
import shutil
import tarfile
import zipfile

import pytest
from support import must, need
from support.services import from_conda_forge

from sandroom import Limits, Mount, Network, Room

PASSWORD = "made-up-password"
LOGINS = (PASSWORD, "Basic " + base64.b64encode(f"bot:{PASSWORD}".encode()).decode())
POM = "<project><modelVersion>4.0.0</modelVersion>{}<packaging>pom</packaging></project>"
PARENT = "<groupId>g</groupId><artifactId>tiny</artifactId><version>1</version>"
CRATE = '[package]\nname = "{}"\nversion = "1.0.0"\nedition = "2021"\n'


def tar(mode, files):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode=mode) as archive:
        for name, text in files.items():
            (entry := tarfile.TarInfo(name)).size = len(text)
            archive.addfile(entry, io.BytesIO(text.encode()))
    return data.getvalue()


def cargo(url, home, monkeypatch):
    crate = tar(
        "w:gz", {"tiny-1.0.0/Cargo.toml": CRATE.format("tiny"), "tiny-1.0.0/src/lib.rs": ""}
    )
    entry = {"name": "tiny", "vers": "1.0.0", "deps": [], "features": {}}
    if not shutil.which("rustc"):
        pytest.skip("Rust is not installed")
    tools = must("rustc", "--print", "sysroot").strip()
    monkeypatch.setenv("CARGO_HOME", str(home))
    (home / "config.toml").write_text(
        f'[source.crates-io]\nreplace-with = "own"\n[registries.own]\nindex = "sparse+{url}/"'
    )
    (home / "credentials.toml").write_text(f'[registries.own]\ntoken = "{PASSWORD}"')
    served = {
        "/config.json": json.dumps({"dl": f"{url}/dl", "auth-required": True}),
        "/ti/ny/tiny": json.dumps(entry | {"cksum": hashlib.sha256(crate).hexdigest()}),
        "/dl/tiny/1.0.0/download": crate,
    }
    return served, tools, "cargo init --name app --vcs none && cargo add tiny && cargo fetch"


def go(url, home, monkeypatch):
    with zipfile.ZipFile(module := io.BytesIO(), "w") as archive:
        archive.writestr("example.com/tiny@v1.0.0/go.mod", "module example.com/tiny\n")
    (home / "env").write_text(f"GOPROXY={url}\nGOSUMDB=off\n")
    (home / ".netrc").write_text(f"machine {url[8:]} login bot password {PASSWORD}")
    monkeypatch.setenv("GOENV", str(home / "env"))
    served = {
        "/example.com/tiny/@v/v1.0.0.info": '{"Version": "v1.0.0"}',
        "/example.com/tiny/@v/v1.0.0.mod": "module example.com/tiny\n",
        "/example.com/tiny/@v/v1.0.0.zip": module.getvalue(),
    }
    return served, from_conda_forge("go", "go-nocgo"), "go mod download example.com/tiny@v1.0.0"


def maven(url, home, monkeypatch):
    need("mvn")
    monkeypatch.setenv("MIRROR_PASSWORD", PASSWORD)
    (home / ".m2").mkdir()
    (home / ".m2/settings.xml").write_text(
        f"<settings><mirrors><mirror><id>own</id><url>{url}</url><mirrorOf>*</mirrorOf></mirror>"
        "</mirrors><servers><server><id>own</id><username>bot</username>"
        "<password>${env.MIRROR_PASSWORD}</password></server></servers></settings>"
    )
    child = POM.format(f"<parent>{PARENT}</parent><artifactId>app</artifactId>")
    command = f"echo '{child}' >pom.xml && MAVEN_OPTS=-XX:TieredStopAtLevel=1 mvn -B validate"
    return {"/g/tiny/1/tiny-1.pom": POM.format(PARENT)}, None, command


def conda(url, home, monkeypatch):
    need("micromamba")
    record = {"name": "tiny", "version": "1", "build": "0", "build_number": 0, "subdir": "noarch"}
    paths = '{"paths": [], "paths_version": 1}'
    package = tar("w:bz2", {"info/index.json": json.dumps(record), "info/paths.json": paths})
    record |= {"size": len(package), "sha256": hashlib.sha256(package).hexdigest()}
    alias = url.replace("//", f"//bot:{PASSWORD}@")
    (home / ".condarc").write_text(f"channel_alias: {alias}\nchannels:\n  - own\n")
    served = {
        "/own/noarch/repodata.json": json.dumps({"packages": {"tiny-1-0.tar.bz2": record}}),
        "/own/noarch/tiny-1-0.tar.bz2": package,
    }
    return served, None, "micromamba create -y -p ./env tiny"


@pytest.mark.parametrize("tool", [cargo, go, maven, conda])
def test_a_tool_installs_with_a_login_that_the_room_never_has(tool, servers, tmp_path, monkeypatch):
    fetched = set()

    def respond(request):
        if request.headers["Authorization"] not in LOGINS:
            return 401, {"WWW-Authenticate": 'Basic realm="own"'}, b""
        if not (body := served.get(request.path)):
            return 404, {}, b""
        fetched.add(request.path)
        return body if isinstance(body, bytes) else body.encode()

    server = servers.start(respond, tls=True)
    served, tools, command = tool(server.url, tmp_path, monkeypatch)
    monkeypatch.setenv("HOME", str(tmp_path))
    mounts = [Mount(tools, "/opt/tools")] if tools else []
    with Room(
        network=Network(registries=True), mounts=mounts, limits=Limits(memory="1GiB")
    ) as room:
        command = f"PATH=/opt/tools/bin:$PATH; {command}"
        if tool is go:  # its proxy could pass data on to any server, so it has to be named
            refused = room.exec(command, timeout=200)
            assert not refused.ok and not fetched and server.rule in refused.stderr
            room.set_network(Network([f"GET {server.rule}"], registries=True))
        result = room.exec(command, timeout=200)
        assert result.ok and fetched == served.keys(), result.stdout + result.stderr
        assert PASSWORD not in room.exec("env; grep -rs . /.sandroom/config /etc/mavenrc").stdout
        assert "not with PUT" in room.exec(["curl", "-s", "-XPUT", f"{server.url}/own/x"]).stdout


def test_the_hosts_login_ends_with_the_registries(servers, monkeypatch):
    sent = []

    def respond(request):
        sent.append(request.headers["Authorization"])
        return b""

    server = servers.start(respond)
    monkeypatch.setenv("GOPROXY", server.url.replace("//", f"//bot:{PASSWORD}@"))
    with Room(network=Network([server.rule], registries=True)) as room:
        room.exec('curl -s "$GOPROXY"')
        room.set_network(Network([server.rule]))
        room.exec('curl -s "$GOPROXY"')
    assert [login in LOGINS for login in sent] == [True, False]
