"""Reads one service of the merged tree into a Service."""

import os
import re
from collections.abc import Callable, Iterable
from typing import Any

from sandroom.api.compose import Dependency, Problem, Service, ServiceBuild, Ulimit
from sandroom.api.errors import InvalidRequestError
from sandroom.api.images import HealthCheck
from sandroom.api.limits import Limits
from sandroom.api.service_settings import find_refusals
from sandroom.images.signals import signal_number
from sandroom.sdk.compose import values
from sandroom.sdk.compose.access import join
from sandroom.sdk.compose.loader import Loader, local_path
from sandroom.sdk.compose.mounts import read_mounts
from sandroom.sdk.compose.networking import read_networking
from sandroom.sdk.compose.nodes import Node
from sandroom.sdk.compose.problems import BadValue, Refused
from sandroom.sdk.compose.values import Table
from sandroom.sdk.compose.variables import Variables


def _signal(node: Node) -> str:
    if not signal_number(name := values.text(node)):
        raise BadValue(f"There is no signal {name!r:.40}.")
    return name


def _capability(node: Node) -> str:
    return values.text(node).upper().removeprefix("CAP_")


def _refuse(refusals: Iterable[Problem]) -> None:
    for _, message in refusals:
        raise Refused(message)


def _sysctl(name: str, node: Node) -> str:
    _refuse(find_refusals((), (), (), {name: (value := _text_or_empty(name, node))}))
    return value


def _pull_policy(node: Node) -> str:
    if values.text(node) == "if_not_present":
        return "missing"
    return values.one_of("missing", "always", "never", "build")(node)


def _restart(node: Node) -> dict[str, Any]:
    policy = "no" if node.value is False else values.text(node)  # YAML 1.1 reads `no` as false
    if not re.fullmatch(r"no|always|unless-stopped|on-failure(:[0-9]{1,9})?", policy):
        raise BadValue("It is no, always, unless-stopped, on-failure or on-failure:COUNT.")
    policy, _, most = policy.partition(":")
    return {"restart": policy, "max_restarts": int(most or 0)}


def _security_option(node: Node) -> bool:
    if not re.fullmatch(r"no-new-privileges([:=]true)?", option := values.text(node)):
        raise Refused(f"{option!r:.80} is a privilege: a room's confinement cannot be changed.")
    return True


def _health_test(node: Node) -> tuple[str, ...]:
    if isinstance(node.value, list):
        return tuple(map(values.text, node.value))
    return ("CMD-SHELL", values.text(node))


def _variable(name: str, node: Node) -> str | None:
    """A name with no value takes that of the variable, and is left out if that is unset."""
    return node.scope.variables.get(name) if node.value is None else values.text(node)


def _text_or_empty(_: str, node: Node) -> str:
    return "" if node.value is None else values.text(node)


_FIELDS: dict[str, Callable[[Node], Any]] = {
    **dict.fromkeys(("image", "platform", "user", "working_dir"), values.text),
    **dict.fromkeys(("tty", "stdin_open", "init", "read_only"), values.boolean),
    "group_add": values.texts,
    "pull_policy": _pull_policy,
    "shm_size": lambda node: values.size(node) or None,
    "stop_grace_period": values.duration,
    "stop_signal": _signal,
}
# These are accepted with the values that ask for what every room has.
_ALWAYS_SO = {
    "cgroup": values.one_of("private"),
    "ipc": values.one_of("private", "shareable"),
    "runtime": values.one_of("runc"),
    "scale": values.one_of("1"),
}
# These are only hints: to a scheduler when the host is short, to a build cache, or to Swarm and
# `compose watch`. A service does the same without them, as it may in Docker.
_HINTS = {"mem_reservation": values.size, "cpu_shares": values.integer, "develop": Node.plain}
_RESERVATIONS = {"memory": values.size, "cpus": values.number}
_DEPLOY_HINTS = ("labels", "endpoint_mode", "placement", "rollback_config", "update_config")
_BUILD_HINTS = ("labels", "cache_from")
_RESTART_CONDITIONS = {"any": "always", "on-failure": "on-failure", "none": "no"}
# Sandroom's name for a limit, Compose's in a service and in deploy.resources.limits, and its type.
_LIMITS: list[tuple[str, str, str, Callable[[Node], float]]] = [
    ("memory", "mem_limit", "memory", values.size),
    ("cpus", "cpus", "cpus", values.number),
    ("processes", "pids_limit", "pids", values.integer),
]


class ServiceReader:
    def __init__(self, node: Node, project: Table, loader: Loader) -> None:
        self._table = Table(node, loader.problems)
        self._project, self._loader, self._problems = project, loader, loader.problems

    def read(self) -> Service:
        table = self._table
        table.take_all(_ALWAYS_SO | _HINTS | {"profiles": values.texts, "links": values.texts})
        is_confined = any(list(table.each("security_opt", _security_option)))
        fields = table.take_all(_FIELDS) | (table.take("restart", _restart) or {})
        deploy = table.table("deploy")
        fields |= deploy.take("restart_policy", self._restart_policy) or {}
        table.take("logging", self._logging)
        fields |= read_networking(table) | {"no_new_privileges": is_confined}
        fields |= {
            "build": table.take("build", self._build),
            "command": table.take("command", self._command),
            "entrypoint": table.take("entrypoint", self._command),
            "environment": self._environment(),
            "depends_on": table.mapping("depends_on", self._dependency),
            "healthcheck": table.take("healthcheck", self._healthcheck),
            "volumes": tuple(read_mounts(table, self._project, self._loader.access)),
            "limits": self._limits(deploy),
            "ulimits": table.mapping("ulimits", self._ulimit),
            "sysctls": table.mapping("sysctls", _sysctl),
            "cap_add": tuple(dict.fromkeys(filter(None, table.each("cap_add", self._cap_add)))),
            "cap_drop": tuple(dict.fromkeys(table.each("cap_drop", _capability))),
            "labels": table.mapping("labels", _text_or_empty),
            "extensions": table.extensions(),
        }
        return table.make(Service, fields) or Service()

    def _restart_policy(self, node: Node) -> dict[str, Any]:
        """As in Docker without Swarm, it comes before `restart`, and its times do nothing."""
        table = Table(node, self._problems)
        condition = table.take("condition", values.one_of(*_RESTART_CONDITIONS))
        most = table.take("max_attempts", values.integer)
        table.take_all(dict.fromkeys(("delay", "window"), values.duration))
        table.close()
        return {"restart": _RESTART_CONDITIONS[condition or "any"], "max_restarts": most or 0}

    def _logging(self, node: Node) -> None:
        """These drivers keep the output on this machine, for `logs`, within a bound."""
        table = Table(node, self._problems)
        table.take("driver", values.one_of("json-file", "local", "none"))
        table.take("options", values.entries)
        table.close()

    def _cap_add(self, node: Node) -> str | None:
        if (name := _capability(node)) == "SYS_PTRACE":
            message = "Debuggers work without SYS_PTRACE, but only on their own user's processes."
            self._problems.warn(node.place, message)
            return None
        _refuse(find_refusals([name], (), (), {}))
        return name

    def _command(self, node: Node) -> tuple[str, ...]:
        if isinstance(node.value, list):
            return tuple(map(values.text, node.value))
        words, dropped = values.split_command(values.text(node))
        if dropped:
            message = "No shell runs this, so as in Docker it ends at its first ; & | < or >."
            self._problems.warn(node.place, message)
        return words

    def _context(self, node: Node) -> str:
        try:
            self._loader.access.check(path := local_path(node))
        except Refused as error:  # a build cannot go on without it
            raise BadValue(str(error)) from None
        return path  # the Dockerfile's path starts here, before any symlink is followed

    def _build(self, node: Node) -> ServiceBuild | None:
        table, check = Table(node, self._problems), self._loader.access.check
        context = table.take("context", self._context)
        inline = table.take("dockerfile_inline", values.text)
        name = table.take("dockerfile", values.text)
        fields = {"args": table.mapping("args", _variable), "dockerfile_inline": inline}
        target = table.take("target", values.text)
        table.take_all(dict.fromkeys(_BUILD_HINTS, Node.plain))
        table.close()
        if inline and name:
            raise BadValue("A build has either dockerfile or dockerfile_inline.")
        if context is None:
            return None
        dockerfile = ""
        if not inline:
            with self._problems.at((node.get("dockerfile") or node).place):
                dockerfile = check(join(context, name or "Dockerfile"))
            if not dockerfile:
                return None
        paths = {"context": check(context), "dockerfile": dockerfile}
        return table.make(ServiceBuild, fields | paths | {"target": target})

    def _environment(self) -> dict[str, str]:
        stated = self._table.mapping("environment", _variable)
        outer = self._project.node.scope.variables
        variables = Variables(outer.given, {**stated, **outer.from_files})
        found: dict[str, str] = {}
        for path, file in dict(self._table.each("env_file", self._env_file)).items():
            self._loader.files[path] = None
            required = file.take("required", values.boolean)
            file.close()
            with self._problems.at(file.node.place):
                if required is not False or os.path.exists(self._loader.access.check(path)):
                    self._loader.read_env(path, variables, found)
        # A name that is stated without a value hides the files' too.
        names = self._table.take("environment", values.entries) or {}
        return {name: value for name, value in found.items() if name not in names} | stated

    def _env_file(self, node: Node) -> tuple[str, Table]:
        node = node if isinstance(node.value, dict) else node.holding({"path": node})
        table = Table(node, self._problems)
        if not (path := table.take("path", values.text)):
            raise BadValue("It needs a path.")
        return join(node.scope.folder, path), table

    def _dependency(self, _: str, node: Node) -> Dependency | None:
        table = Table(node, self._problems)
        fields = table.take_all({"condition": values.text, "required": values.boolean})
        return table.make(Dependency, fields)

    def _healthcheck(self, node: Node) -> HealthCheck | None:
        table = Table(node, self._problems)
        times = ("interval", "timeout", "start_period", "start_interval")
        fields: dict[str, Any] = table.take_all(dict.fromkeys(times, values.duration))
        fields["retries"] = table.take("retries", values.integer)
        fields["test"] = table.take("test", _health_test) or ()
        if table.take("disable", values.boolean):
            fields["test"] = ("NONE",)
        return table.make(HealthCheck, fields)

    def _ulimit(self, name: str, node: Node) -> Ulimit | None:
        _refuse(find_refusals((), (), [name], {}))
        node = node if isinstance(node.value, dict) else node.holding({"soft": node, "hard": node})
        table = Table(node, self._problems)
        limit = table.make(Ulimit, table.take_all({"soft": values.integer, "hard": values.integer}))
        if name == "memlock" and limit and limit.hard == -1:  # which no room can be given
            self._problems.warn(node.place, "The host's own limit on locked memory holds.")
            return None
        return limit

    def _limits(self, deploy: Table) -> Limits:
        deploy.take_all({"replicas": values.one_of("1"), "mode": values.one_of("replicated")})
        deploy.take_all(dict.fromkeys(_DEPLOY_HINTS, Node.plain))
        resources = deploy.table("resources")
        limits = resources.table("limits")
        found: dict[str, Any] = {}
        for name, short, long, read in _LIMITS:
            stated = self._table.take(short, read), limits.take(long, read)
            # Docker takes 0 and -1 for no limit. Here they leave the caller's limit in force.
            amounts = {amount for amount in stated if amount is not None and amount > 0}
            if node := self._table.node.get(short) or limits.node.get(long):
                with self._problems.at(node.place):
                    found[name] = _one_limit(name, amounts)

        def no_swap(node: Node) -> None:
            if values.text(node) == "-1" or values.size(node) != found.get("memory"):
                raise Refused("A room has no swap, so this can only equal the memory limit.")

        self._table.take("memswap_limit", no_swap)
        (reservations := resources.table("reservations")).take_all(_RESERVATIONS)
        for table in (reservations, limits, resources, deploy):
            table.close()
        return Limits(**found)


def _one_limit(name: str, amounts: set[Any]) -> Any:
    if len(amounts) > 1:
        raise BadValue("It differs from the limit in deploy.resources.limits.")
    amount = next(iter(amounts), None)
    try:
        Limits(**{name: amount})
    except InvalidRequestError as error:
        raise BadValue(f"{error.message} {error.hint}") from None
    return amount
