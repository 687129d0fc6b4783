"""What a compose file may reach, and how its faults are reported.

tests/integration/test_compose_config.py holds what is accepted against docker-compose.
"""

import os
import random
import re
from types import MappingProxyType

import msgspec
import pytest
from support import PROJECT

from sandroom import InvalidRequestError, Limits, SandroomError, SandroomWarning
from sandroom.api.compose import Project, ServiceMount
from sandroom.images.dockerfile.context import Context
from sandroom.images.dockerfile.words import Malformed
from sandroom.sdk.compose.reader import read_project

CANARY = "a-canary"


@pytest.fixture
def folder(tmp_path):
    """A project's folder, with a symlink `out` to a folder beside it."""
    (outside := tmp_path / "project-outside").mkdir()
    (outside / "vars").write_text(f"SECRET={CANARY}")
    (outside / "base.yaml").write_text(f"services: {{base: {{image: {CANARY}}}}}")
    (folder := tmp_path / "project").mkdir()
    (folder / "out").symlink_to(outside)
    return folder


@pytest.fixture
def read(folder):
    def read(text, **options):
        (folder / "compose.yaml").write_text(text)
        return read_project(folder, **options)

    return read


def service(keys, rest=""):
    return f"services:\n  a:\n    image: x\n    {keys}\n{rest}"


def errors(read, *arguments, **options):
    with pytest.raises(InvalidRequestError) as caught:
        read(*arguments, **options)
    assert CANARY not in str(caught.value)
    return [line.strip() for line in caught.value.message.splitlines()[1:]]


def test_one_error_names_every_key_with_its_file_and_line(read, folder):
    (folder / "other.yaml").write_text("services:\n  b:\n    image: x\n    pid: host\n")
    text = """include: [other.yaml]
x-shared: &shared
  cpuset: "0"
services:
  a:
    <<: *shared
    build: {ssh: [default]}
    mem_limit: lots
    ports:
      - 80
      - 53/udp
    depends_on: [nobody]
    hostname: not a name
    volumes:
      - ./fine:/fine
      - undeclared:/data
    healthcheck:
      intervall: 1s
    user: one
    user: two
networks:
  default: {driver: macvlan}
volume: {}
"""
    assert [": ".join(line.split(": ")[:2]) for line in errors(read, text)] == [
        "compose.yaml, line 3: services.a.cpuset",
        "compose.yaml, line 7: services.a.build.ssh",
        "compose.yaml, line 8: services.a.mem_limit",
        "compose.yaml, line 11: services.a.ports",
        "compose.yaml, line 12: services.a.depends_on.nobody",
        "compose.yaml, line 13: services.a.hostname",
        "compose.yaml, line 16: services.a.volumes./data",
        "compose.yaml, line 18: services.a.healthcheck.intervall",
        "compose.yaml, line 20: The key 'user' is on line 19 already.",
        "compose.yaml, line 22: networks.default.driver",
        "compose.yaml, line 23: volume",
        "other.yaml, line 4: services.b.pid",
    ]


def test_the_manuals_error(read):
    with pytest.raises(InvalidRequestError) as caught:
        read("services:\n  web:\n    image: x\n    privileged: true\n    enviroment: {}")
    assert caught.value.message in (PROJECT / "docs/reference/compose-files.md").read_text()
    assert "ignore=['privileged', 'enviroment']" in caught.value.hint


@pytest.mark.parametrize(
    "keys",
    [
        "privileged: true",
        "network_mode: host",
        "network_mode: service:a",
        "pid: host",
        "ipc: host",
        "devices: [/dev/null]",
        "gpus: all",
        "deploy: {resources: {reservations: {devices: [{capabilities: [gpu]}]}}}",
        "use_api_socket: true",
        "security_opt: [seccomp=unconfined]",
        "cap_add: [SYS_ADMIN]",
        "sysctls: {net.ipv4.ip_forward: 1}",
        "ulimits: {rtprio: 99}",
        "runtime: nvidia",
        "scale: 0",
        "volumes: [/var/run/docker.sock:/var/run/docker.sock]",
        "volumes: ['./a:/a:rshared']",
        "ports: ['192.0.2.1:80:80']",
        "memswap_limit: -1",
    ],
)
def test_what_is_refused_is_left_out_only_if_the_caller_says_so(read, keys, monkeypatch):
    key = keys.partition(":")[0]
    (error,) = errors(read, service(keys), ignore=[key[:-1]])
    assert error.startswith(f"compose.yaml, line 4: services.a.{key}")
    assert read(service(keys), ignore=[key]) == read(service(""))
    monkeypatch.setenv("SANDROOM_COMPOSE_IGNORE", f"other, {key}")
    assert read(service(keys)) == read(service(""))


def test_ignoring_a_key_keeps_what_is_honoured_of_it(read):
    keys = "network_mode: none\n    cap_add: [SYS_ADMIN, CHOWN]"
    found = read(service(keys), ignore=["network_mode", "cap_add"]).services["a"]
    assert (found.networks, found.cap_add) == ({}, ("CHOWN",))
    assert errors(read, service("init: perhaps"), ignore=["init"])


def test_hints_are_accepted_and_what_a_room_comes_close_to_gives_a_warning(read):
    keys = """logging: {driver: json-file, options: {max-size: 1m}}
    mem_reservation: 1g
    deploy: {resources: {reservations: {memory: 1g, cpus: '0.5'}}, update_config: {order: x}}"""
    assert read(service(keys)) == read(service(""))
    assert "logging.driver" in errors(read, service("logging: {driver: syslog}"))[0]
    for keys in ("cap_add: [SYS_PTRACE]", "ulimits: {memlock: -1}"):
        with pytest.warns(SandroomWarning, match="line 4"):
            assert read(service(keys)) == read(service(""))
    policy = "deploy: {restart_policy: {condition: on-failure, max_attempts: 3, delay: 5s}}"
    assert read(service(policy)) == read(service("restart: on-failure:3"))


def test_a_default_and_the_env_file_need_no_grant(read, folder):
    (folder / ".env").write_text("IN_FILE=one")
    (folder / "vars").write_text("")
    project = read(service("user: ${IN_FILE:-no}-${NOT_SET:-two}\n    env_file: vars"))
    assert project.services["a"].user == "one-two"
    names = ("compose.yaml", ".env", "vars", "compose.override.yaml")
    assert {str(folder / name) for name in names} <= set(project.files)


def test_keys_that_ask_for_nothing_are_accepted(read):
    keys = "privileged: false, devices: [], security_opt: [], scale: 1"
    assert read(f"services: {{a: {{image: x, {keys}}}}}") == read(service(""))


@pytest.mark.parametrize("way", ["../project-outside", "out", "{parent}/project-outside", "~"])
@pytest.mark.parametrize(
    "text",
    [
        service("volumes: ['WAY:/data']").replace("WAY", "${FIRST}WAY"),
        service("volumes: [{type: bind, source: 'WAY/vars', target: /data}]"),
        service("volumes: [{type: bind, source: 'WAY/new/er', target: /data, bind: {}}]"),
        service("env_file: WAY/vars"),
        service("build: 'WAY'"),
        service("build: {dockerfile: 'WAY/vars'}"),
        service("extends: {file: 'WAY/base.yaml', service: base}"),
        service("secrets: [s]", "secrets: {s: {file: 'WAY/vars'}}"),
        service("configs: [s]", "configs: {s: {file: 'WAY/vars'}}"),
        service("", "include: ['WAY/base.yaml']"),
        service("", "include: [{path: inner.yaml, env_file: 'WAY/vars'}]"),
        service("", "include: [{path: inner.yaml, project_directory: 'WAY'}]"),
    ],
)
def test_a_path_outside_the_folder_needs_a_grant(read, folder, text, way, monkeypatch):
    outside = folder.with_name("project-outside")
    monkeypatch.setenv("HOME", str(outside))
    (folder / "inner.yaml").write_text("services: {inner: {build: .}}")
    text = text.replace("WAY", way.format(parent=folder.parent))
    env = {"FIRST": "./" if way == "out" else ""}  # a bare name would be a volume
    (error,) = errors(read, text, env=env)
    assert "is outside the project's folder" in error
    assert read(text, env=env, allow_paths=[outside])


@pytest.mark.parametrize(
    ("name", "target"), [(".env", "vars"), ("compose.override.yaml", "base.yaml")]
)
def test_the_files_that_are_found_unasked_cannot_lead_out(read, folder, name, target, monkeypatch):
    (folder / name).symlink_to(f"out/{target}")
    text = service("user: ${SECRET:-}")
    assert "is outside" in errors(read, text)[0]
    monkeypatch.setenv("SANDROOM_COMPOSE_ALLOW_PATHS", str(folder / "out"))
    assert CANARY in repr(read(text))


def test_a_project_cannot_grant_itself_anything(read, folder, monkeypatch):
    monkeypatch.setenv("SECRET", CANARY)
    grants = {"PASS_ENV": "*", "ALLOW_PATHS": "/", "IGNORE": "privileged"}
    (folder / ".env").write_text("".join(f"SANDROOM_COMPOSE_{k}={v}\n" for k, v in grants.items()))
    text = service("user: $SECRET\n    privileged: true\n    env_file: out/vars")
    assert len(errors(read, text)) == 3


@pytest.mark.parametrize("target", ["loop/../out/vars", "missing/../out/vars", "out/new"])
def test_a_symlink_that_cannot_be_followed_is_refused(read, folder, target):
    (folder / "loop").symlink_to("loop")
    (folder / "link").symlink_to(target)
    assert "cannot be followed" in errors(read, service("volumes: ['./link:/data']"))[0]


def test_a_path_that_is_too_long_to_resolve_is_not_taken_for_one_inside(read, folder, monkeypatch):
    """The kernel follows these links to the canary. A lenient realpath stops inside."""
    monkeypatch.chdir(folder)
    for _ in range(17):
        os.mkdir("d" * 250)
        os.symlink("d" * 250, "s")
        os.chdir("s")
    os.symlink(folder / "out/vars", "last")
    os.symlink("/".join(["s"] * 17) + "/last", folder / "link")
    os.chdir(folder)
    assert CANARY in (folder / "link").read_text()
    assert "cannot be followed" in errors(read, service("env_file: link"))[0]
    with pytest.raises(Malformed):
        Context(folder, folder / "Dockerfile").find("link")


def test_a_special_file_is_refused_even_with_a_grant(read, folder):
    os.mkfifo(folder / "pipe")
    text = service("volumes: ['./pipe:/pipe']")
    assert "a socket, a device or a pipe" in errors(read, text, allow_paths=[folder / "pipe"])[0]
    assert errors(read, service("env_file: pipe"), allow_paths=[folder / "pipe"])


@pytest.mark.parametrize(
    ("keys", "dotenv", "env_file"),
    [
        ("user: $SECRET", "", ""),
        ("user: ${SECRET:-default}", "", ""),
        ("user: ${UNSET:-${SECRET}}", "", ""),
        ("user: $SECRET", "SECRET=another", ""),
        ("user: $COPY", "COPY=$SECRET", ""),
        ("environment: [SECRET]", "", ""),
        ("environment: {SECRET: }", "", ""),
        ("build: {args: [SECRET]}", "", ""),
        ("env_file: vars", "", "SECRET"),
        ("env_file: vars", "", 'COPY="${SECRET}"'),
    ],
)
@pytest.mark.filterwarnings("ignore:.*is not set")
def test_the_callers_variables_need_a_grant(read, folder, monkeypatch, keys, dotenv, env_file):
    monkeypatch.setenv("SECRET", CANARY)
    (folder / ".env").write_text(dotenv)
    (folder / "vars").write_text(env_file)
    (error,) = errors(read, service(keys), pass_env=["SECRE"])
    assert re.match(r"\S+, line \d: .*reads SECRET from your environment", error)
    assert CANARY not in repr(read(service(keys), env={"SECRET": None}))
    assert CANARY in repr(read(service(keys), pass_env=["SEC*"]))
    monkeypatch.setenv("SANDROOM_COMPOSE_PASS_ENV", "SECRET")
    assert CANARY in repr(read(service(keys)))


def test_what_docker_drops_gives_a_warning(read):
    with pytest.warns(SandroomWarning, match="line 4: services.a.user: The variable NOT_SET"):
        read(service("user: $NOT_SET"))
    with pytest.warns(SandroomWarning, match="No shell runs this"):
        assert read(service("command: one && two")).services["a"].command == ("one",)


def doubling(first, step):
    return "\n".join([first, *(step.format(n=n + 1, last=n) for n in range(30))])


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"compose.yaml": doubling("x-0: &a0 [x]", "x-{n}: &a{n} [*a{last}, *a{last}]")}, "large"),
        ({".env": doubling("A0=x", "A{n}=$A{last}$A{last}")}, "large"),
        (
            {"compose.yaml": "include: [0.yaml]", "30.yaml": "{}"}
            | {f"{n}.yaml": f"include: [{n + 1}.yaml, {n + 1}.yaml]" for n in range(30)},
            "large",
        ),
        ({"compose.yaml": "#" * (1 << 20) + "\n"}, "larger than 1 MiB"),
        ({"compose.yaml": "[" * 100}, "nested too deeply"),
        ({"compose.yaml": service("user: " + "${NOT_SET:-" * 99 + "}" * 99)}, "nested too deeply"),
        ({"compose.yaml": "x-a: &a [*a]"}, "No anchor &a"),
        ({"compose.yaml": "include: [compose.yaml]"}, "includes itself"),
        ({"compose.yaml": service("extends: a")}, "extends itself"),
        ({"compose.yaml": service("depends_on: [a]")}, "wait for each other: a -> a"),
        ({"compose.yaml": "a: !!python/name:os.getcwd"}, "line 1: The tag"),
        ({"compose.yaml": "services:\n\ta: 1"}, "line 2: This is not valid YAML"),
        ({"compose.yaml": "a: \x00"}, "not valid YAML"),
        ({"compose.yaml": service('"\\e[2J": 1')}, r"a\.\\x1b\[2J: Unknown key"),
        ({"compose.yaml": service("user: ${NOT_SET:?say who}")}, "NOT_SET needs a value. say who"),
        ({"compose.yaml": service("ports: [1-65535]")}, "at most 128 ports"),
        ({"compose.yaml": service("links: ['a:two words']")}, "A name has only"),
        ({"compose.yaml": service("mem_limit: 1k")}, "line 4: .* too small"),
        ({"compose.yaml": service("build: https://example.com/a.git")}, "Nothing is fetched"),
        ({"compose.yaml": "# nothing"}, "is empty"),
        ({"compose.yaml": "- a list"}, "is a mapping"),
        ({".env": "A=1\n\nB='open"}, r"\.env, line 3: A quote is not closed"),
        ({".env": "COMPOSE_FILE=other.yaml"}, "COMPOSE_FILE is not followed"),
    ],
)
def test_a_bad_file_is_an_error_that_names_the_cause(folder, files, cause):
    for name, text in ({"compose.yaml": service("")} | files).items():
        (folder / name).write_text(text)
    with pytest.raises(InvalidRequestError, match=cause):
        read_project(folder)


def test_a_mapping_is_merged_like_a_file_and_alone_can_use_no_file(folder, monkeypatch):
    monkeypatch.chdir(folder)
    (folder / ".env").write_text("TAG=from-dotenv")
    stated = {"image": "x:${TAG:-none}", "command": ("a", 1), "privileged": None, "x-default": True}
    mapping = MappingProxyType({"services": {"a": stated}, "x-top": {"list": [1]}})
    project = read_project([mapping, {"services": {"a": {"cpus": 2}}}])
    found = project.services["a"]
    assert (found.image, found.command, found.limits) == ("x:none", ("a", "1"), Limits(cpus=2))
    assert (found.extensions, project.extensions) == ({"x-default": True}, {"x-top": {"list": [1]}})
    assert read_project(mapping, folder=folder).services["a"].image == "x:from-dotenv"
    (error,) = errors(read_project, {"services": {"a": {"build": "."}}})
    assert error.startswith("mapping 1: services.a.build.context: ")


def test_a_project_says_whether_the_caller_named_it(read, folder):
    assert read(service("", "name: mine")).named_by == str(folder)
    assert read(service(""), name="mine").named_by == ""
    assert read(service(""), env={"COMPOSE_PROJECT_NAME": "mine"}).named_by == ""
    (folder / ".env").write_text("COMPOSE_PROJECT_NAME=mine")
    assert read(service("")).named_by == str(folder)


def test_names_in_other_scripts_stay_apart(read):
    assert read(service("", "name: 评估")).name != read(service("", "name: 任务")).name


def test_what_is_folded_into_other_fields(read):
    keys = "tmpfs: /t:size=1m,mode=700,uid=5,exec,ro\n    links: ['b:alias']"
    project = read(service(keys, "  b: {image: x}\n  c: {image: x, network_mode: bridge}"))
    a, b, c = project.services.values()
    options = {"size": 1 << 20, "mode": 0o700, "uid": 5, "exec": True, "read_only": True}
    assert a.volumes == (ServiceMount(type="tmpfs", target="/t", **options),)
    assert (list(a.depends_on), b.networks["default"].aliases) == (["b"], ("alias",))
    assert list(c.networks) == ["bridge"]
    assert project.has_way_out("c")


@pytest.mark.parametrize(
    "change",
    [
        {"networks": {"undeclared": {}}},
        {"depends_on": {"a": {}}},
        {"hostname": "a\nb"},
        {"extra_hosts": [["a", "::1%\n10.0.0.1 b"]]},
        {"environment": {"A=B": ""}},
        {"volumes": [{"type": "volume", "source": "../other", "target": "/a"}]},
        {"volumes": [{"type": "tmpfs", "target": "/a/../proc"}]},
        {"volumes": [{"type": "tmpfs", "target": "/.sandroom/a"}]},
        {"volumes": [{"type": "bind", "source": "relative", "target": "/a"}]},
        {"privileged": True},
    ],
)
def test_a_remote_callers_project_is_checked(change):
    assert msgspec.convert({"services": {"a": {"image": "x"}}}, Project)
    with pytest.raises(msgspec.ValidationError):
        msgspec.convert({"services": {"a": {"image": "x"} | change}}, Project)


@pytest.mark.filterwarnings("ignore::sandroom.SandroomWarning")
def test_any_shape_gives_a_valid_project_or_our_own_error(folder):
    keys = """build context args dockerfile command environment env_file path depends_on condition
        healthcheck test networks aliases network_mode ports target published volumes type source
        bind tmpfs secrets file ulimits soft deploy resources limits memory mem_limit cpus extends
        service links profiles extra_hosts restart labels sysctls cap_add ipam config subnet include
        services name a default group_add container_name""".split()  # noqa: SIM905
    scalars = [None, True, 0, -1, 1.5, float("inf"), float("nan"), 1 << 70, "", "a", "bind", "/a"]
    scalars += ["a:/a", "${", "\0", "\ud800", "//", "a" * 300, "1:2", "é"]
    pick, accepted = random.Random(0), 0

    def value(depth):
        match pick.randrange(4) if depth else 0:
            case 1:
                return [value(depth - 1) for _ in range(pick.randrange(3))]
            case 2:
                return {pick.choice(keys): value(depth - 1) for _ in range(pick.randrange(4))}
        return pick.choice(scalars)

    def layer():
        top = {pick.choice(keys): value(3)} if pick.random() < 0.3 else {}
        return {"services": {"a": {"image": "x", pick.choice(keys): value(3)}}} | top

    for _ in range(700):
        try:
            project = read_project([layer() for _ in range(pick.randint(1, 2))], folder=folder)
        except SandroomError:
            continue
        accepted += 1
        assert msgspec.json.decode(msgspec.json.encode(project), type=Project) == project
    assert accepted > 20
