"""Compares our reading of a project with that of `docker-compose config`, which needs no engine."""

import functools
import json
import os
import re
import warnings

import msgspec

from sandroom.sdk.compose.reader import read_project
from support import run
from support.services import from_conda_forge

VERSION = "5.5.1"
_SECONDS = {"h": 3600, "m": 60, "s": 1, "ms": 1e-3, "µs": 1e-6}
_AS_THEY_ARE = """image platform user working_dir hostname tty stdin_open init read_only stop_signal
    labels sysctls group_add""".split()  # noqa: SIM905


@functools.cache
def _program():
    prefix = from_conda_forge(f"docker-compose-{VERSION}", f"docker-compose={VERSION}")
    return prefix / "bin/docker-compose"


def docker_config(files, env=None, profiles=()):
    """Gives the project as JSON, or the error as text."""
    flags = [word for file in files for word in ("-f", file)]
    flags += [word for profile in profiles for word in ("--profile", profile)]
    env = {"HOME": "/nonexistent"} | (env or {})
    done = run(_program(), *flags, "config", "--format", "json", env=env)
    # It prints a compose file, in which a dollar sign is doubled.
    return done.stderr if done.returncode else json.loads(done.stdout.replace("$$", "$"))


def _seconds(text):
    parts = re.findall(r"([0-9.]+)(ms|µs|h|m|s)", text)
    return sum(float(number) * _SECONDS[unit] for number, unit in parts)


def _stated(fields):
    return {key: value for key, value in fields.items() if value}


def _without_unset(variables):
    return {name: value for name, value in (variables or {}).items() if value is not None}


def _build(build):
    dockerfile = build.get("dockerfile") and os.path.join(build["context"], build["dockerfile"])
    paths = {
        "context": os.path.realpath(build["context"]),
        "dockerfile": dockerfile and os.path.realpath(dockerfile),
    }
    return _stated(build | paths | {"args": _without_unset(build.get("args"))})


def _mounts(service, project):
    for mount in service.get("volumes", ()):
        is_bind, tmpfs = mount["type"] == "bind", mount.get("tmpfs", {})
        yield {
            "type": mount["type"],
            "source": os.path.realpath(mount["source"]) if is_bind else mount.get("source"),
            "target": mount["target"],
            "read_only": mount.get("read_only"),
            "create_host_path": "bind" in mount and mount["bind"].get("create_host_path", True),
            "nocopy": mount.get("volume", {}).get("nocopy"),
            "size": int(tmpfs.get("size", 0)),
            "mode": tmpfs.get("mode"),
        }
    for target in service.get("tmpfs", ()):
        yield {"type": "tmpfs", "target": target}
    for kind, folder in (("secrets", "/run/secrets"), ("configs", "/")):
        for use in service.get(kind, ()):
            target = os.path.join(folder, use.get("target", use["source"]))
            source = project[kind][use["source"]]["file"]
            yield {"type": "bind", "source": source, "target": target, "read_only": True}


def _service(service, project):
    """Spells Docker's long syntax as a Service is encoded."""
    limits = service.get("deploy", {}).get("resources", {}).get("limits", {})
    restart, _, most = service.get("restart", "no").partition(":")
    names = [service[key] for key in ("container_name", "hostname") if key in service]
    fields = {key: service.get(key) for key in _AS_THEY_ARE} | {
        "build": "build" in service and _build(service["build"]),
        "pull_policy": service.get("pull_policy", "").replace("missing", ""),
        "environment": _without_unset(service.get("environment")),
        "restart": restart != "no" and restart,
        "max_restarts": int(most or 0),
        "shm_size": int(service.get("shm_size", 0)),
        "cap_add": service.get("cap_add"),
        "cap_drop": service.get("cap_drop"),
        "volumes": [_stated(mount) for mount in _mounts(service, project)],
        "extra_hosts": [host.split("=") for host in service.get("extra_hosts", ())],
        "ports": [
            _stated({"target": port["target"], "published": int(port.get("published", 0))})
            for port in service.get("ports", ())
        ],
        "limits": _stated(
            {
                "memory": int(service.get("mem_limit") or limits.get("memory", 0)),
                "cpus": service.get("cpus") or limits.get("cpus"),
                "processes": service.get("pids_limit") or limits.get("pids"),
            }
        ),
        "ulimits": {
            name: limit if isinstance(limit, dict) else {"soft": limit, "hard": limit}
            for name, limit in service.get("ulimits", {}).items()
        },
        "depends_on": {
            name: {
                key: need[key]
                for key, default in (("condition", "service_started"), ("required", True))
                if need[key] != default
            }
            for name, need in service.get("depends_on", {}).items()
            if name in project["services"]
        },
        "networks": {
            name: _stated((place or {}) | {"aliases": (place or {}).get("aliases", []) + names})
            for name, place in service.get("networks", {}).items()
        },
    }
    fields = _stated(fields)
    fields |= {key: service[key] for key in ("command", "entrypoint") if service[key] is not None}
    if (grace := _seconds(service.get("stop_grace_period", "10s"))) != 10:
        fields["stop_grace_period"] = grace
    if check := service.get("healthcheck"):
        times = {key: _seconds(value) for key, value in check.items() if isinstance(value, str)}
        test = ["NONE"] if check.get("disable") else check.get("test", [])
        fields["healthcheck"] = _stated(times | {"retries": check.get("retries")}) | {"test": test}
    return fields


def _comparable(service):
    service.pop("extensions", None)  # Docker's JSON leaves them out
    if service.get("limits") == {}:
        del service["limits"]
    for key in ("volumes", "extra_hosts", "ports"):  # their order means nothing
        if key in service:
            service[key] = sorted({json.dumps(item, sort_keys=True) for item in service[key]})
    return service


def read_quietly(files, env=None, **options):
    """Reads as Docker does here: with no variable but `env`."""
    with warnings.catch_warnings(action="ignore"):
        return read_project(files, env=dict.fromkeys(os.environ) | (env or {}), **options)


def assert_same_reading(files, env=None, profiles=(), **options):
    theirs = docker_config(files, env, profiles)
    assert isinstance(theirs, dict), theirs
    project = read_quietly(files, env, profiles=profiles, **options)
    ours = json.loads(msgspec.json.encode(project))
    assert ours["name"] == theirs["name"]
    assert ours["services"].keys() == theirs["services"].keys()
    for name, service in theirs["services"].items():
        expected = _comparable(_service(service, theirs))
        found = _comparable(ours["services"][name])
        keys = sorted(key for key in {*expected, *found} if expected.get(key) != found.get(key))
        assert not keys, (files, name, [(key, found.get(key), expected.get(key)) for key in keys])
    assert set(project.volumes) == set(theirs.get("volumes", ()))
    assert {name: (n.internal, n.subnet) for name, n in project.networks.items()} == {
        name: (n.get("internal", False), n["ipam"].get("config", [{}])[0].get("subnet", ""))
        for name, n in theirs.get("networks", {}).items()
    }
    return project
