"""Reads the settings of a stand-in host's cargo, Go, Maven and conda."""

import asyncio
import json
import os
import tomllib
import zipfile

import pytest

from sandroom import PackageError
from sandroom.api.specs import Network
from sandroom.network import conda_settings, registries, tool_settings
from sandroom.network.policy import Destination, Policy, Refusal
from sandroom.network.registries import Registries, public_sources
from sandroom.network.registry_paths import registry_paths
from sandroom.rooms.doors.proxy import host_registries

SUPER_POM = """<project xmlns="any"><repositories><repository>
<url>https://central.example/maven2</url></repository></repositories></project>"""


@pytest.fixture
def put(tmp_path, monkeypatch):
    """Writes files into an empty home, whose `bin` is all of PATH."""
    for name in list(os.environ):
        if name.startswith(("CARGO", "RUSTUP", "GO", "MAVEN", "CONDA", "MAMBA", "XDG", "NETRC")):
            monkeypatch.delenv(name)
        if name.lower().startswith(("npm_config_", "uv_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setattr(conda_settings, "conda_forge_url", lambda: "https://c.example/conda-forge/")
    for name in ("pip", "apt"):
        monkeypatch.setitem(tool_settings._TOOLS, name, lambda _: None)

    def write(name, text=""):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
        path.chmod(0o755)
        return path

    return write


def opened(found, *allowed):
    rules = found.rules_beside(Network(allowed).rules())
    assert all(rule.methods == {"GET", "HEAD"} for rule in rules)
    return {rule.host + rule.path for rule in rules}


def seen_by_the_room(found):
    return json.dumps([found.env, found.config_files])


def secrets(found):
    return {secret.value: secret.hosts for secret in found.secrets.values()}


def test_a_host_without_the_tools_opens_nothing(put):
    assert tool_settings.find_registries() == Registries("pip")


@pytest.mark.parametrize(
    ("index", "is_open"),
    [
        ("https://mirror.example/repository/cargo-proxy-k8s-2/", True),
        ("https://bot:made-up-password@mirror.example/", False),
        ("https://mirror.example/madeUp0Token1inPath/team/", False),
        ("https://mirror.example/?key=made-up", False),
    ],
)
def test_anonymous_leaves_out_just_the_tools_that_have_a_login(put, monkeypatch, index, is_open):
    monkeypatch.setenv("CARGO_REGISTRIES_OWN_INDEX", f"sparse+{index}")
    monkeypatch.setenv("CONDA_CHANNELS", "https://c.example/conda-forge")
    found = tool_settings.find_registries(anonymous=True)
    assert not found.secrets and "c.example/conda-forge/*" in opened(found)
    assert ("mirror.example" in opened(found)) == ("mirror" in seen_by_the_room(found)) == is_open
    assert "mirror.example" in opened(tool_settings.find_registries())


def test_rooms_that_start_together_read_the_settings_once(put, monkeypatch):
    readings = []
    monkeypatch.setitem(tool_settings._TOOLS, "pip", readings.append)

    async def start():
        await asyncio.gather(*(host_registries() for _ in range(8)))

    asyncio.run(start())
    assert len(readings) == 1


def test_defaults_come_from_the_tools_themselves(put):
    put("bin/cargo", "a shim")
    put(".rustup/toolchains/stable/bin/cargo", "\0sparse+https://index.crates.example/other text")
    defaults = {"GOPROXY": "https://go.example,direct", "GOSUMDB": "sum.example", "GOPRIVATE": ""}
    put("bin/go", f"#!/bin/sh\necho '{json.dumps(defaults)}'")
    put("bin/mvn")
    with zipfile.ZipFile(put("lib/maven-model-builder-3.jar"), "w") as jar:
        jar.writestr("org/apache/maven/model/pom-4.0.0.xml", SUPER_POM)
    put("bin/conda")
    constants = 'DEFAULT_CHANNELS_UNIX: Final = (\n    "https://d.example/main",\n)'
    put("lib/python3.12/site-packages/conda/base/constants.py", constants)
    assert opened(tool_settings.find_registries(), "*") == {
        *("index.crates.example", "static.crates.example", "go.example", "sum.example"),
        *("central.example", "c.example/conda-forge/*", "d.example/main/*"),
    }


def test_cargo(put, monkeypatch):
    put("bin/cargo", "https://index.replaced.example/")
    put(
        ".cargo/config.toml",
        """\ufeff[source]
        crates-io.replace-with = "first"
        first.replace-with = "mirror"
        mirror.registry = "sparse+https://mirror.example/index/"
        vendored.directory = "/srv/CANARY"
        circle.replace-with = "circle"
        [registries]
        my-own.index = "sparse+https://overridden.example/"
        old = { index = "https://git.example/index.git", token = "CANARY" }""",
    )
    put(
        ".cargo/credentials.toml", 'registry.token = "CANARY"\nregistries.my-own.token = "t CANARY"'
    )
    put(
        ".cargo/registry/index/mirror.example-12/config.json",
        '{"dl": "https://dl.example/{crate}"}',
    )
    put(".cargo/registry/index/own.example-34/config.json", '{"dl": "http://10.0.0.1/"}')
    monkeypatch.setenv("CARGO_REGISTRIES_MY_OWN_INDEX", "sparse+https://own.example/")
    found = tool_settings.find_registries()
    assert opened(found) == {"mirror.example", "dl.example", "own.example"}
    assert secrets(found) == {"t CANARY": ("GET,HEAD own.example:443",)}
    assert "CANARY" not in seen_by_the_room(found)
    assert tomllib.loads(*found.config_files.values())["source"] == {
        "crates-io": {"replace-with": "mirror"},
        "mirror": {"registry": "sparse+https://mirror.example/index/"},
    }


@pytest.mark.parametrize("script", ["exit 1", "echo null", "echo []", "printf '\\377'", "kill $$"])
def test_a_broken_npm_fails_only_npm(put, monkeypatch, script):
    put("bin/npm", f"#!/bin/sh\n{script}")
    monkeypatch.setenv("CARGO_REGISTRIES_OWN_INDEX", "sparse+https://own.example/")
    found = tool_settings.find_registries()
    assert opened(found) == {"own.example"} and set(found.failures) == {"npm"}


@pytest.mark.parametrize(
    "more", ["", "registry=https://default.example/", "@b:registry=https://default.example"]
)
def test_npms_logins_are_lent_but_not_that_of_its_default_registry(put, more):
    rc = (
        "@a:registry=https://a.example/x/\n//a.example/:username=bot\n//a.example/:_password=cHc=\n"
    )
    rc += "//default.example/:_authToken=CANARY\nproxy=http://bot:CANARY@proxy.example\n"
    shown = {"registry": "https://default.example/", "userconfig": str(put("rc", rc + more))}
    answers = f"get) echo {shown['registry']};; list) echo '{json.dumps(shown)}';;"
    put("bin/npm", f"#!/bin/sh\ncase $2 in {answers} esac")
    found = tool_settings.find_registries()
    assert secrets(found) == {"Ym90OnB3": ("GET,HEAD a.example:443",)}
    assert "CANARY" not in seen_by_the_room(found) + repr(found.hosts)
    assert [to.host for to, host in found.hosts.items() if not host.follows_redirects] == [
        "default.example"
    ]
    anonymous = tool_settings.find_registries(anonymous=True)
    assert opened(anonymous) == opened(found) and not anonymous.secrets


@pytest.mark.parametrize(
    ("tool", "path", "own", "others"),
    [
        (
            "pip",
            "/api/v4/projects/a%2Fb/packages/pypi/simple/",
            "/api/v4/projects/a%2fb/packages/pypi/files/1/a.whl",
            "/api/v4/user /api/v4/projects/a%2Fb/packages/pypi/%2e%2e/%2e%2e/variables",
        ),
        ("pip", "/o/r/links.html", "/o/r/links.html /o/r/a.whl", "/o/r2/a /o/r%2Fa /o /"),
        ("uv", "/me/dev/+simple", "/me/dev/%2Bsimple/a/ /root/all/+f/1/a.whl", "/+api /me"),
        ("pip", "/o/p/_packaging/f/pypi/simple", "/o/1/_packaging/2/pypi/download/a", "/o/_apis"),
        ("pip", "/pypi/own/simple", "/pulp/content/own/a.whl", "/pulp/api/v3/users/"),
        ("npm", "", "/a /@a%2fb /a/-/a-1.tgz", "/-/whoami //-/whoami /%2d/a /%252d/a /a/..%2f-/a"),
        ("npm", "/api/v4/packages/npm/", "/api/v4/projects/1/packages/npm/a", "/api/v4/projects/1"),
        ("npm", "/owner", "/owner/@owner%2fa /download/@owner/a/1/2", "/other /owner/-/whoami"),
        ("cargo", "/own/index/", "/own/index/config.json /own/v1/crates/a", "/other/index/"),
        ("Maven", "/own/simple", "/own/simple/a.pom", "/own/a.pom"),
    ],
)
def test_a_registrys_own_paths(tool, path, own, others):
    rule = registry_paths(tool, Destination("a.example", 443), path)
    assert [each for each in f"{own} {others}".split() if rule.permits("GET", each)] == own.split()
    assert not rule.permits("PUT", own.split()[0])


def test_one_login_serves_each_registry_that_it_is_set_for(put, monkeypatch):
    put(".netrc", "machine a.example login bot password CANARY\ndefault login x password y")
    monkeypatch.setenv("UV_INDEX", "https://a.example/1 https://a.example/2 https://default/")
    (login,) = tool_settings.find_registries().secrets.values()
    paths = ("/1/a", "/2/a", "/3/a")
    assert [any(r.permits("GET", path) for r in login.rules()) for path in paths] == [1, 1, 0]


def test_apts_logins(put, monkeypatch):
    urls = ("https://a.example:8443/own", "https://a.example/other", "http://a.example/own")
    urls += ("https://a.example.org/own", "https://bot:CANARY-3@c.example/", "http://b.example")
    folder = put("apt/sources.list", "".join(f"deb {url} ./\n" for url in urls)).parent
    put("apt/auth.conf", "machine a.example/own/\r\n login bot\tpassword CANARY/1\nmachine")
    put("apt/auth.conf.d/b.conf", "machine http://b.example login machine password CANARY-2")
    monkeypatch.setattr(registries, "APT_FOLDER", folder)
    monkeypatch.setitem(tool_settings._TOOLS, "apt", registries.add_apt)
    found, anonymous = (tool_settings.find_registries(anonymous=each) for each in (False, True))
    assert secrets(found) == {
        "CANARY/1": ("GET,HEAD a.example:8443",),
        "CANARY-2": ("GET,HEAD b.example:80",),
        "CANARY-3": ("GET,HEAD c.example:443",),
    }
    assert opened(anonymous) == opened(found) and not anonymous.secrets
    assert "CANARY" not in str([found.files, anonymous.files])


def test_the_proxies_of_uv_cargo_and_conda(put, monkeypatch):
    put(
        ".cargo/config.toml", 'http.proxy = "cargo:1"\nregistries.a.index = "sparse+https://a.test"'
    )
    put(
        ".condarc", "channels: [https://b.test/x]\nproxy_servers: {https: conda}\nssl_verify: false"
    )
    settings = 'https-proxy = "uv"\nallow-insecure-host = ["https://c.test"]'
    monkeypatch.setenv("UV_CONFIG_FILE", str(put("uv.toml", settings)))
    monkeypatch.setenv("UV_INDEX", "my-own=https://c.test")
    monkeypatch.setenv("UV_INDEX_MY_OWN_PASSWORD", "a/CANARY")
    found = tool_settings.find_registries()
    hosts = [found.hosts[Destination(f"{name}.test", 443)] for name in "abc"]
    stated = [(host.client.proxies.https, host.is_verified) for host in hosts]
    assert stated == [("cargo:1", True), ("conda", False), ("uv", False)]
    assert "https://:<uv login 0>@c.test" in seen_by_the_room(found)
    assert list(secrets(found)) == ["a/CANARY"] and "CANARY" not in seen_by_the_room(found)


def test_go_with_a_broken_program(put, monkeypatch):
    put("bin/go", "#!/bin/sh\nexit 1")
    put(".config/go/env", "GOPROXY=off\r\nGOSUMDB=sum.example+key https://db.example\nGOFLAGS=x\n")
    put(".netrc", "machine two.example login bot password a@CANARY\ndefault login x password y")
    monkeypatch.setenv("GOPROXY", "https://one.example|two.example/go,direct")
    monkeypatch.setenv("GOPRIVATE", "corp.example")
    found = tool_settings.find_registries()
    assert opened(found) == set()
    assert opened(found, "two.example", "db.example:8443") == {"two.example"}
    assert opened(found, "*.example") == {"one.example", "two.example", "db.example"}
    assert secrets(found) == {"a@CANARY": ("GET,HEAD two.example:443",)}
    assert found.env == {
        "GOPROXY": "https://one.example|https://bot:<Go login 0>@two.example/go,direct",
        "GOSUMDB": "sum.example+key https://db.example",
        "GOPRIVATE": "corp.example",
    }


def permits(found, host, path, *allowed):
    rules = Network(allowed).rules()
    try:
        Policy([*rules, *found.rules_beside(rules)]).decide(Destination(host, 443), "GET", path)
    except Refusal:
        return False
    return True


@pytest.mark.parametrize(
    "path",
    [
        *("/go/a.example/m/@v/list", "/go/a.example/m/@latest", "/go/a.example/m/%40v/v1.zip"),
        *("/go/a.example/m/%2540V;x/list", "/go/a.example/m%2f@v%2flist"),
        *("/go/a.example/m/%252540latest", "/go/sumdb/sum.example/lookup/a.example/m@v1.0.0"),
    ],
)
def test_another_tools_mirror_does_not_serve_go_unless_it_is_named(path):
    found = Registries()
    found.allow_url("https://mirror.example/npm/")
    assert not permits(found, "mirror.example", path)
    assert permits(found, "mirror.example", path, "GET mirror.example")


def test_packages_with_names_like_gos_requests_are_served():
    found = Registries()
    found.allow_url("https://mirror.example/")
    for path in ("/@vue%2fcore", "/@v-c/a/-/a-1.tgz", "/@latest-x/a", "/lookup/-/lookup-1.tgz"):
        assert permits(found, "mirror.example", path)


@pytest.mark.parametrize("host", ["storage.googleapis.com", "s3.eu-west-1.amazonaws.com"])
def test_a_registry_in_a_bucket_opens_no_other_bucket(host):
    ours, from_image = Registries(), Registries(rules=public_sources(f"https://{host}/own/apt"))
    ours.allow_url(f"https://{host}/own/links.html")
    for found in (ours, from_image):
        assert permits(found, host, "/own/wheels/a.whl")
        assert not any(permits(found, host, path) for path in ("/own-x/a", "/x", "/own/../x/a"))


def test_maven(put):
    def mirror(id, of, more=""):
        where = f"<url>https://{id}.example</url><mirrorOf>{of}</mirrorOf>"
        return f"<mirror><id>{id}</id>{where}{more}</mirror>"

    def server(id, password):
        return (
            f"<server><id>{id}</id><username>bot</username><password>{password}</password></server>"
        )

    put("bin/mvn")
    blocker = mirror("blocker", "external:http:*", "<blocked>true</blocked>")
    put("conf/settings.xml", f"<settings><mirrors>{blocker}</mirrors></settings>")
    header = "<property><name>Token</name><value>header CANARY</value></property>"
    header += "<property><name>Accept</name><value>application/xml</value></property>"
    put(
        ".m2/settings.xml",
        f"""\ufeff<settings xmlns="http://maven.apache.org/SETTINGS/1.2.0">
        <mirrors>{mirror("all", "*, !own")}{mirror("encrypted", "other")}</mirrors>
        <servers>{server("all", "a&amp;CANARY")}{server("deploy", "CANARY")}
          {server("encrypted", "{CANARY=}")}<server><id>own</id>
          <configuration><httpHeaders>{header}</httpHeaders></configuration></server></servers>
        <profiles><profile><id>p</id><properties><at>own</at><key>CANARY</key></properties>
          <repositories><repository><id>own</id><url>https://${{at}}.example</url></repository>
          <repository><id>x</id><url>https://a:CANARY@mirrored.example</url></repository>
        </repositories></profile></profiles></settings>""",
    )
    found = tool_settings.find_registries()
    assert opened(found) == {"all.example", "encrypted.example", "own.example"}
    assert secrets(found) == {
        "a&CANARY": ("GET,HEAD all.example:443",),
        "header CANARY": ("GET,HEAD own.example:443",),
    }
    text = seen_by_the_room(found)
    assert "CANARY" not in text and "<blocked>true" in text and "application/xml" in text
    assert all(marker in text for marker in found.secrets)


def test_conda(put, monkeypatch):
    put(".conda/condarc.d/a.yml", "channels: [bio, /srv/CANARY]\nssl_verify: false\n")
    put(".mambarc", "# only a comment")
    put(
        ".condarc",
        """channels:
  - https://bot:${WORD}@own.example/main/
  - https://c.example/t/CANARY/private
default_channels:
custom_channels: {conda-forge: https://mirror.example/cloud}""",
    )
    monkeypatch.setenv("WORD", "CANARY")
    monkeypatch.setenv("CONDA_CHANNELS", "first")
    found = tool_settings.find_registries()
    assert opened(found) == {
        *("own.example/main/*", "mirror.example/cloud/conda-forge/*"),
        *("c.example/bio/*", "c.example/first/*"),
    }
    assert "CANARY" in secrets(found) and "CANARY" not in seen_by_the_room(found)
    assert json.loads(found.config_files[found.env["CONDARC"]]) == {
        "channels": ["first", "https://bot:<conda login 0>@own.example/main", "bio"],
        "custom_channels": {"conda-forge": "https://mirror.example/cloud"},
    }


@pytest.mark.parametrize(
    ("tool", "name", "text"),
    [
        ("cargo", ".cargo/config.toml", "CANARY"),
        ("cargo", ".cargo/config", "source = 'CANARY'"),
        ("Maven", ".m2/settings.xml", "<CANARY"),
        ("conda", ".condarc", "channels: [CANARY"),
        ("conda", ".condarc", "channels: [https://good.example/a, 'https://a:CANARY@b:c/d']"),
        ("uv", ".config/uv/uv.toml", "CANARY"),
        ("npm", "bin/npm", "not a program"),
    ],
)
def test_a_bad_file_fails_only_its_tool(put, monkeypatch, caplog, tool, name, text):
    put(name, text)
    monkeypatch.setenv("GOPROXY", "https://go.example")
    found = tool_settings.find_registries()
    assert opened(found, "go.example") == {"go.example"}
    assert f"host's {tool} cannot" in caplog.text and "CANARY" not in caplog.text
    with pytest.raises(PackageError, match=tool):
        found.require(tool)
