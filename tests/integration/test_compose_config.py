"""We read compose files as docker-compose does: written ones, generated ones and real ones."""

import asyncio
import json
import random
import re
import sys

import pytest
from support import PROJECT
from support.docker_compose import assert_same_reading, docker_config, read_quietly
from support.extras import uv
from support.services import TOOLS

from sandroom import InvalidRequestError
from sandroom.storage import cache

pytestmark = pytest.mark.family("compose_config")
VARIABLES = {"SET": "a value", "EMPTY": "", "ODD": "$SET ${ } \\n '"}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode())
    return [folder / name for name in files if name.startswith("compose")]


SCALARS = """22:22 no yes on off y 010 09 0x1F 0o17 0b11 1_000 +1 -0 1.10 3.10 1. .5 1e3 1e21 1.5e-7
    0.0001 100000.0 1234567.5 -0.0 99999999999999999999 18446744073709551615 True FALSE tRue ~ null
    2001-01-01 2001-1-1 2001-01-01T01:02:03Z 2001-01-01T01:02:03.50+02:00 2001-13-01 '010' "1.10"
    1.2.3 0x 1e 1__0 _1 ."""
WRITTEN = {
    "scalars": {
        "compose.yaml": "services:\n  a:\n    image: x\n    environment:\n      TEXT: !!str 010\n"
        + "".join(f"      V{n}: {word}\n" for n, word in enumerate(SCALARS.split()))
    },
    "anchors, with a BOM and CRLF": {
        "compose.yaml": "\ufeff"
        + """
version: "3.9"
name: ${NAME:-named}
x-base: &base {image: base, user: first, environment: &env {A: "1", B: "2"}}
x-more: &more {user: second, working_dir: /more}
services:
  a:
    image: own
    <<: [*base, *more]
    command: >
      echo one
      ${COMPOSE_PROJECT_NAME}
  b:
    <<: *more
    image: &more again
    environment:
      <<: *env
      B: *more
      C: |
        two
        lines
""".replace("\n", "\r\n"),
        ".env": "\ufeffNAME=from-env\r\n",
    },
    "env files": {
        "compose.yaml": """
services:
  a:
    image: ${IMAGE}
    env_file: [one.env, {path: two.env}, {path: missing.env, required: false}]
    environment: [STATED=here, HIDDEN, SET, FROM_DOTENV, "EQUALS=a=b", NOTHING=]
""",
        ".env": "SET=loses\nFROM_DOTENV=${SET}!\nIMAGE=$FROM_DOTENV\n",
        "one.env": r"""
# a comment
export SPACED = a b # c
HASH=a#b
DOUBLE="a\nb\t\$SET $SET \\ \" \q \' \0101 \x41" # c
SINGLE='a\nb \' $SET \\'
COLON: y
EARLIER=${SPACED}x $$ \n ${STATED}
EMPTY
BLANK= # c
LINES="one
two" NEXT=z
a-1.[0]=3
HIDDEN=from the file
STATED=from the file
LATER=1
""",
        "two.env": "LATER=2$LATER\nLAST=no newline",
    },
    "overrides": {
        "compose.yaml": """
services:
  a:
    image: x
    build: {context: ., args: [A=1, B=2]}
    command: [one]
    user: kept
    environment: {A: "1", B: "2", C: "3"}
    ports: ["80:80"]
    volumes: ["/var/run/docker.sock:/sock", "data:/data"]
    labels: [a=1]
    healthcheck: {test: one, interval: 1s}
  gone: {image: x}
  replaced: {image: x, user: u}
volumes: {data: , unused: }
""",
        "compose.2.yaml": """
services:
  a:
    build: !reset
    command: null
    user: null
    environment: {A: null, B: !reset null}
    ports: !override ["81:81"]
    volumes: ["./here:/sock:ro"]
    labels: {b: "2"}
    healthcheck: {test: [CMD, two]}
  gone: !reset
  replaced: !override {image: y}
---
services: {a: {working_dir: /second-document}}
""",
    },
    "extends and include": {
        "compose.yaml": """
include:
  - db/compose.yaml
  - {path: [other/a.yaml, other/b.yaml], project_directory: db, env_file: other/vars}
services:
  web:
    extends: {file: common/base.yaml, service: child}
    environment: [OWN=1]
    ports: !reset []
  copy: {extends: web, command: other}
  db: {user: overridden, build: {target: last}}
  replica: {extends: db}
""",
        "common/base.yaml": """
services:
  parent: {build: ./context, volumes: ["./files:/files"], env_file: base.env, ports: ["80"]}
  child: {extends: parent, command: run, environment: {CHILD: "${SET}"}}
""",
        "common/base.env": "BASE=1",
        "db/compose.yaml": """
name: not-used
services:
  db:
    build: {dockerfile: Other}
    environment: [OWN, "BOTH=${SET}"]
    volumes: ["./init:/init", "rows:/rows"]
    secrets: [password, {source: password, target: /etc/password}]
    configs: [settings]
volumes: {rows: }
secrets: {password: {file: ./.env}}
configs: {settings: {file: ./.env}}
""",
        "db/.env": "OWN=its own\nSET=loses",
        "other/a.yaml": "services: {other: {image: '${TAG}', volumes: ['./x:/x']}}",
        "other/b.yaml": "services: {other: {user: b}}",
        "other/vars": "TAG=tagged",
    },
    "profiles and networks": {
        "compose.yaml": """
services:
  always:
    image: x
    links: [chosen]
    depends_on: {off: {condition: service_healthy, required: false}}
    networks: {back: {ipv4_address: 10.5.0.7}, default: }
  chosen: {image: x, profiles: [one, two], container_name: its-name, hostname: its-host}
  off: {image: x, profiles: [three], privileged: true, networks: [unused]}
  alone: {build: {dockerfile_inline: "FROM x\\nRUN echo $$HOME"}, network_mode: none}
networks:
  default: {internal: true}
  back: {ipam: {config: [{subnet: 10.5.0.0/24}]}}
  unused: {external: true}
""",
        ".env": "COMPOSE_PROFILES=two,four\nCOMPOSE_PROJECT_NAME=chosen",
    },
}


@pytest.mark.parametrize("case", WRITTEN)
def test_written_files(tmp_path, case):
    assert_same_reading(write(tmp_path, WRITTEN[case]), VARIABLES)


def generated_service(pick, earlier, has_deploy):
    """Any of the keys, each in any of its syntaxes."""

    def some(*items):
        return pick.sample(items, pick.randint(1, min(3, len(items))))

    def pairs(*names, unset=()):
        found = {n: pick.choice(["1", "", "${SET}", "a=b", *unset]) for n in some(*names)}
        listed = [name if value is None else f"{name}={value}" for name, value in found.items()]
        return pick.choice([found, listed])

    def either(names, long):
        return pick.choice([names, {name: long() for name in names}])

    def need():
        return {"condition": pick.choice(["service_healthy", "service_started"])}

    commands = ["a 'b c' \"$SET\"", ["a", "$$b c"], "", [], None]
    times = ["1s", "1m30s", "500ms", "1.5h", "0s"]
    sizes = ["64m", "0.5gb", "1G", "300 MiB", 1 << 26, "65536kb"]
    choices = {
        "build": ["./a", {"context": "b", "args": pairs("A", "SET", unset=[None]), "target": "t"}],
        "command": commands,
        "entrypoint": commands,
        "environment": [pairs("A", "B", "SET", "EMPTY", unset=[None])],
        "env_file": ["one.env", some("one.env", "two.env")],
        "labels": [pairs("a", "b.c")],
        "user": ["1:2", "${UNSET:-root}"],
        "init": [True, False, "true"],
        "restart": ["no", "always", "on-failure:3"],
        "stop_grace_period": times,
        "healthcheck": [
            {"test": pick.choice(["a || b", ["CMD", "a"], ["NONE"]]), "retries": 3},
            {key: pick.choice(times[:4]) for key in some("interval", "timeout", "start_period")},
        ],
        "shm_size": sizes,
        "ulimits": [{"nofile": pick.choice([100, {"soft": 10, "hard": 20}])}, {"stack": -1}],
        "cap_drop": [some("CHOWN", "KILL", "ALL")],
        "extra_hosts": [some("a:10.0.0.1", "a=::1", "b=[::2]"), {"c": "host-gateway"}],
        "ports": [
            some(80, "81:80", "127.0.0.1::82", "90-91", "70-71:60-61/tcp", {"target": 50}),
            [{"target": 80, "published": "81", "protocol": "tcp"}],
        ],
        "tmpfs": ["/t", some("/t", "/u")],
        "volumes": [
            some("data:/a:nocopy", "./b:/b:ro,z", "/c", "${PWD}/d:/d/"),
            [{"type": "tmpfs", "target": "/a", "tmpfs": {"size": "1m", "mode": 0o700}}],
            [{"type": "bind", "source": "one.env", "target": "/b", "read_only": True}],
        ],
        "networks": [either(some("front", "back"), lambda: {"aliases": some("x", "y")})],
    }
    if has_deploy:  # Docker takes limits in only one of the two places
        limits = [{"pids": 9}, {"memory": str(pick.choice(sizes)), "cpus": "0.25"}]
        choices["deploy"] = [{"resources": {"limits": stated}} for stated in limits]
    else:
        choices |= {"mem_limit": sizes, "cpus": [0.5, "2", 1], "pids_limit": [9, "99"]}
    if earlier:
        choices["depends_on"] = [either(some(*earlier), need)]
        choices["extends"] = [{"service": pick.choice(earlier)}]
    keys = pick.sample(sorted(choices), pick.randint(0, 10))
    return {"image": "x"} | {key: pick.choice(choices[key]) for key in keys}


@pytest.mark.parametrize("seed", range(4))
def test_generated_files(tmp_path, seed):
    pick, names = random.Random(seed), [f"s{number}" for number in range(40)]
    files = {"one.env": "A=one\nC=one", "two.env": "C=two"}
    for layer in range(pick.randint(2, 3)):
        project = {
            "services": {
                name: generated_service(pick, names[:n], seed % 2) for n, name in enumerate(names)
            },
            "networks": {"front": None, "back": {"internal": pick.random() < 0.5}},
            "volumes": {"data": None},
        }
        files[f"compose.{layer}.yaml"] = json.dumps(project)
    assert_same_reading(write(tmp_path, files), VARIABLES | {"PWD": str(tmp_path)})


PIECES = {
    "user": "$ $$ $SET ${SET} ${SET ${EMPTY ${NO ${ODD ${SET:- ${NO- ${EMPTY:+ :- - + ? } } } a",
    "command": """a b 2 _ _ _ ' " \\ \\n \\' # ; > & $$( ) ` é""",
    "env_file": """A= B= SET _ = : # ' " \\ \\n $A ${B:-x} $SET a ¶ ¶A= ¶B=" export_""",
}


@pytest.mark.parametrize("key", PIECES)
def test_generated_text(tmp_path, key):
    """What we accept, Docker reads alike. What we reject, it rejects, in a sample."""
    pick, accepted, rejected = random.Random(key), [], []

    def project(texts):
        files, services = {}, {}
        for number, text in enumerate(texts):
            if key == "env_file":
                files[f"{number}.env"], text = f"A={text}\n", f"{number}.env"
            services[f"s{number}"] = {"image": "x", key: text}
        return write(tmp_path, files | {"compose.yaml": json.dumps({"services": services})})

    while len(accepted) < 128:
        text = "".join(pick.choices(PIECES[key].split(), k=pick.randint(1, 7)))
        text = text.replace("_", " ").replace("¶", "\n")
        try:
            read_quietly(project([text]), VARIABLES)
            accepted.append(text)
        except InvalidRequestError:
            rejected.append(text)
    for start in range(0, len(accepted), 64):
        assert_same_reading(project(accepted[start : start + 64]), VARIABLES)
    assert len(rejected) > 8
    for text in rejected[:8]:
        assert isinstance(docker_config(project([text]), VARIABLES), str), text


@pytest.fixture(scope="module")
def inspect_evals():
    """The package's folder. Only its data is used: nothing imports it."""
    (pin,) = re.findall(r"(?m)^inspect-evals==.*", (PROJECT / "constraints.txt").read_text())

    async def install(folder):
        uv("pip", "install", "--python", sys.executable, "--no-deps", "--target", folder, pin)

    return asyncio.run(cache.build_once(TOOLS.folder("tools") / pin, install)) / "inspect_evals"


def test_the_files_of_inspect_evals_are_read_as_the_manual_says(inspect_evals):
    manual = (PROJECT / "docs/reference/compose-files.md").read_text()
    rows = re.findall(r"(?m)^\| `(\S+\.ya?ml)` \| `(\S+)` \|", manual)
    # Inspect sets these from a sample.
    env = {f"SAMPLE_METADATA_IMAGE_{kind}": "x" for kind in ("VULNERABLE", "FIXED")}
    files = sorted(inspect_evals.rglob("*compose*.y*ml"))
    refused, compared = {}, set()
    for file in files:
        name = file.relative_to(inspect_evals)
        allowed = [inspect_evals / name.parts[0]]  # the task's folder, as the Inspect provider does
        try:
            read_quietly([file], env, allow_paths=allowed)
        except InvalidRequestError as error:
            refused[str(name)] = error.message
            continue
        if (shape := re.sub(r"(?m)^ *(image:|#).*\n", "", file.read_text())) not in compared:
            compared.add(shape)  # many differ only in their images, and Docker's start is slow
            assert_same_reading([file], env, allow_paths=allowed)
    assert sorted(refused) == sorted(name for name, _ in rows)
    for name, key in rows:
        assert f".{key}" in refused[name]
        if key in ("env_file", "networks"):
            assert isinstance(docker_config([inspect_evals / name], env), str)
    assert f"{len(files) - len(refused)} of the {len(files)} " in manual
