"""Reads what a service mounts: its volumes, tmpfs, secrets and configs."""

import os
import posixpath
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

from sandroom.api.compose import ServiceMount
from sandroom.api.images import absolute
from sandroom.sdk.compose import values
from sandroom.sdk.compose.access import Access, join
from sandroom.sdk.compose.nodes import Node
from sandroom.sdk.compose.problems import BadValue, Refused
from sandroom.sdk.compose.values import Table

_CONSISTENCY = ("consistent", "cached", "delegated")  # Docker on Linux does nothing for these
_SELINUX = ("z", "Z")  # they ask that the service be able to read the files, as it is here
_PROPAGATION = ("private", "rprivate")


def _target(node: Node) -> str:
    if not (path := values.text(node)).startswith("/"):
        raise BadValue(f"The target {path!r:.80} is not an absolute path.")
    return absolute(path)


def _mode(node: Node) -> int:
    if isinstance(node.value, str) and re.fullmatch("[0-7]{1,5}", node.value):
        return int(node.value, 8)
    return values.integer(node)


def _long_volume(node: Node) -> Node:
    """Turns [SOURCE:]TARGET[:OPTIONS] into the long syntax."""
    parts = values.text(node).split(":")
    if len(parts) > 3 or not all(parts):
        raise BadValue(f"{values.text(node)!r:.80} is not [SOURCE:]TARGET[:OPTIONS].")
    source, target = parts[:2] if len(parts) > 1 else ("", parts[0])
    is_bind = source.startswith((".", "/", "~"))
    fields: dict[str, Any] = {"type": "bind" if is_bind else "volume"}
    fields |= {"source": source, "target": target, "bind": {} if is_bind else None}
    for option in parts[2].split(",") if len(parts) > 2 else ():
        if option in ("ro", "rw"):
            fields["read_only"] = option == "ro"
        elif option == "nocopy":
            fields["volume"] = {"nocopy": node.holding(True)}
        elif option not in (*_CONSISTENCY, *_SELINUX, *_PROPAGATION):
            raise Refused(f"The option {option!r:.40} is not supported.")
    return node.holding({key: node.holding(value) for key, value in fields.items()})


def _volume(service: Table, node: Node) -> tuple[Table, dict[str, Any]]:
    node = node if isinstance(node.value, dict) else _long_volume(node)
    table = Table(node, service.problems)
    if not (node.get("type") and node.get("target")):
        raise BadValue("A mount needs a type and a target.")
    fields = table.take_all(
        {
            "type": values.one_of("bind", "volume", "tmpfs"),
            "source": values.text,
            "target": _target,
            "read_only": values.boolean,
        }
    )
    table.take("consistency", values.one_of(*_CONSISTENCY))
    bind, volume, tmpfs = parts = [table.table(key) for key in ("bind", "volume", "tmpfs")]
    bind.take("selinux", values.one_of(*_SELINUX))
    bind.take("propagation", values.one_of(*_PROPAGATION))
    creates = bind.take("create_host_path", values.boolean)
    fields["create_host_path"] = bool(node.get("bind")) if creates is None else creates
    fields["nocopy"] = volume.take("nocopy", values.boolean)
    fields |= {"size": tmpfs.take("size", values.size) or None, "mode": tmpfs.take("mode", _mode)}
    for part in parts:
        part.close()
    if fields["type"] == "bind":
        if not fields["source"]:
            raise BadValue("A bind needs a source.")
        fields["source"] = join(node.scope.folder, fields["source"])
    return table, fields


def _tmpfs(service: Table, node: Node) -> tuple[Table, dict[str, Any]]:
    target, _, options = values.text(node).partition(":")
    fields: dict[str, Any] = {"type": "tmpfs", "target": _target(node.holding(target))}
    for option in filter(None, options.split(",")):
        name, _, value = option.partition("=")
        if name == "size":
            fields[name] = values.size(node.holding(value)) or None
        elif name in ("mode", "uid", "gid"):
            fields[name] = (_mode if name == "mode" else values.integer)(node.holding(value))
        elif option in ("ro", "rw"):
            fields["read_only"] = option == "ro"
        elif option in ("exec", "noexec"):
            fields["exec"] = option == "exec"
        elif option not in ("nosuid", "nodev"):
            raise Refused(f"The option {option!r:.40} is not supported.")
    return Table(node.holding(None), service.problems), fields


def _file(project: Table, kind: str, node: Node) -> tuple[Table, dict[str, Any]]:
    """Reads a use of a secret or a config, which Compose too makes a read-only bind."""
    node = node if isinstance(node.value, dict) else node.holding({"source": node})
    table = Table(node, project.problems)
    name, target = table.take("source", values.text), table.take("target", values.text)
    declared = (project.take(kind, values.entries) or {}).get(name or "")
    if name is None or declared is None:
        raise BadValue(f"The top-level `{kind}` has no {name!r:.80}.")
    definition = Table(declared, project.problems)
    source = definition.take("file", lambda file: join(file.scope.folder, values.text(file)))
    definition.take_all({"name": values.text, "labels": Node.plain})
    definition.close()
    if source is None:
        raise Refused(f"Only {kind} that come from a `file` are supported.")
    target = absolute(posixpath.join("/run/secrets" if kind == "secrets" else "/", target or name))
    return table, {"type": "bind", "source": source, "target": target, "read_only": True}


def read_mounts(service: Table, project: Table, access: Access) -> Iterator[ServiceMount]:
    for key, read in (
        ("volumes", partial(_volume, service)),
        ("tmpfs", partial(_tmpfs, service)),
        ("secrets", partial(_file, project, "secrets")),
        ("configs", partial(_file, project, "configs")),
    ):
        # A later file replaces a mount by using its target, so only the last is checked.
        by_target = {fields["target"]: (table, fields) for table, fields in service.each(key, read)}
        for table, fields in by_target.values():
            with service.problems.at(table.node.place):
                if fields["type"] == "bind":
                    source = fields["source"] = access.check(fields["source"])
                    if not (fields.get("create_host_path") or os.path.exists(source)):
                        raise BadValue(f"{source} does not exist.")
                if not (fields["type"] and fields["target"]):
                    table.close()
                elif mount := table.make(ServiceMount, fields):
                    yield mount
