"""The reference of the Python API: every name in `sandroom.__all__`, from its docstring."""

import inspect
import re
from functools import cache
from typing import Self

import msgspec

import sandroom
from reference.docstrings import check_names, parse
from reference.signatures import call_text, options_of, parameters_of, type_text
from sandroom.api.metering import StorageUsage, UsageRow
from sandroom.api.operations.images import Pruned
from sandroom.api.results import Output
from sandroom.api.volumes import KeptVolumesInfo

_INTRODUCTION = """\
This page lists what you can import from `sandroom`. Anything that it leaves out is internal, and \
can change in any version.

A room is one sandbox. Its wall is the mechanism that isolates it, such as a container. A door is \
something outside that you let it reach, such as a folder or a host. A name such as `limits.disk` \
means that field of the room's `Limits`."""

# Errors and async classes are not listed here, since they are found by their type and their name.
_SECTIONS = {
    "Rooms": "Room Process Session Watch Changes",
    "Options of a room": "Limits Network Secret Mount Function call_key McpTools Policy",
    "Isolates": "Isolate",
    "Images": "Image ImageInfo Pruned",
    "Stored snapshots": "Snapshot snapshots remove_snapshot export_snapshot import_snapshot",
    "Databases": "Database Connection Transaction Rows Interval",
    "Coding agents": "Agent AgentResult AgentEvent AgentUsage",
    "Compose stacks": "Compose ServiceInfo StackInfo Output KeptVolumesInfo",
    "Servers and other processes": "connect Client UsageRow StorageUsage share_rooms shutdown",
    "Audit log and approvals": "events Event closed_rooms ClosedRoom actions Action reconcile "
    "pending_calls PendingCall",
    "Results": "Result Denial Cell CellError CellEvent FileInfo FileEvent FileChange ProcessInfo "
    "RoomInfo Enforced Usage Versions",
}
# Public methods return these, though `sandroom` does not export them.
_ONLY_RETURNED = {
    kind.__name__: kind for kind in (KeptVolumesInfo, Output, Pruned, StorageUsage, UsageRow)
}
# The classes whose constructors are for users. Sandroom makes the instances of the others.
_CONSTRUCTED = {
    *("Room", "Isolate", "Image", "Database", "Agent", "Compose", "Client", "McpTools"),
    *("Limits", "Network", "Secret", "Mount", "Function", "Interval"),
}
# These have no underscore because other modules of Sandroom use them. They are no promise.
_INTERNAL = {
    "Cell": "order",
    "ClosedRoom": "time",
    "Compose": "project",
    "FileInfo": "is_closed_folder",
    "Limits": "resolve",
    "Mount": "mode",
    "Network": "rules ssh_rules extended request_budget byte_budget",
    "Policy": "merged folder file files function_files secret_files inert protect unprotect hide "
    "show command setup persist discard login_hint lacks_login",
    "SandroomError": "status default_hint",
    "Secret": "rules",
}
# Plainer words for what the annotations call by an internal or a long name.
_PLAIN_TYPES = {
    "PathLike[str]": "PathLike",
    "Denials": "Sequence[str] | Mapping[str, str]",
    "Project | ": "",
    "RoomOptions": "dict[str, Any]",
    "ImageConfig": "object",
    "Client | ClientSession": "mcp.Client | mcp.ClientSession",
}


@cache
def _public():
    return {name: getattr(sandroom, name) for name in sandroom.__all__} | _ONLY_RETURNED


def _is_public(cls, member):
    return not member.startswith("_") and member not in _INTERNAL.get(cls.__name__, "").split()


def _members(cls):
    """Returns the public methods and properties, less those of a base that has its own entry."""
    found = {}
    for base in cls.__mro__:
        has_own_entry = base is not cls and base.__name__ in _public()
        if base.__module__.startswith("sandroom.") and not has_own_entry:
            for name, member in vars(base).items():
                if isinstance(member, property) or inspect.isroutine(member):
                    found.setdefault(name, member)
    return {name: member for name, member in found.items() if _is_public(cls, name)}


def _methods(cls):
    return {n: getattr(cls, n) for n, m in _members(cls).items() if not isinstance(m, property)}


def _attribute_types(cls):
    """Returns the annotation of each public attribute, or None if its constructor only sets it."""
    found = dict(inspect.get_annotations(cls))
    if "__init__" in vars(cls):
        for name in re.findall(r"self\.(\w+) = ", inspect.getsource(cls.__init__)):
            found.setdefault(name, None)
    return {name: kind for name, kind in found.items() if _is_public(cls, name)}


def _title(name):
    return name if inspect.isclass(_public()[name]) else f"sandroom.{name}"


def _anchor(title):
    return "#" + re.sub(r"[^\w-]", "", title.lower().replace(" ", "-"))


def _link_target(name):
    """Returns the heading of a name such as `Room`, `Room.exec` or `connect`, if it has one."""
    owner, _, member = name.partition(".")
    if owner not in _public():
        return None
    if member and not owner.startswith("Async") and member in _methods(_public()[owner]):
        return name
    return _title(owner)


def _linked(text):
    def link(match):
        target = _link_target(match[1])
        return f"[{match[0]}]({_anchor(target)})" if target else match[0]

    return re.sub(r"`([\w.]+)`", link, text)


def _type(annotation):
    text = type_text(annotation)
    for internal, plain in _PLAIN_TYPES.items():
        text = text.replace(internal, plain)
    return text


def _linked_type(text):
    words = re.findall(r'"[^"]*"|[\w.]+', text)  # a quoted literal names nothing
    known = [word for word in words if word in _public()]
    return f"[`{text}`]({_anchor(known[0])})" if known else f"`{text}`"


def _item(names, text, annotations):
    """Writes one item of a list. Several names show a type only if they all have it."""
    kinds = {annotations.get(name) and _type(annotations[name]) for name in names}
    kind = kinds.pop() if len(kinds) == 1 else None
    shown = ", ".join(f"**`{name}`**" for name in names)
    return f"- {shown}{f' ({_linked_type(kind)})' if kind else ''}: {_linked(text)}"


def _list(label, items):
    return [label, "\n".join(items)] if items else []


def _raises(doc):
    return _list("Raises:", [_linked(f"- `{e.names[0]}`: {e.text}") for e in doc.raises])


def _arguments(title, parameters, entries, *, expands_options=False):
    annotations = {name: p.annotation for name, p in parameters.items() if not options_of(p)}
    if annotations.get("client") is object:  # so that its module need not import the class
        annotations["client"] = "Client | None"
    required = set(parameters)
    for name, parameter in parameters.items():
        if expands_options and (options := options_of(parameter)):
            entries = entries + parse(options.__name__, options.__doc__).attributes
            annotations |= options.__annotations__
            required = required - {name} | set(options.__annotations__)
    check_names(title, entries, required)
    return _list("Arguments:", [_item(*entry, annotations) for entry in entries])


def _function(title, function, owner=""):
    doc, parameters = parse(title, function.__doc__), parameters_of(function)
    annotation = inspect.signature(function).return_annotation
    returns = owner if annotation is Self else _type(annotation)
    # A sync method has the signature of the async one that it wraps, but returns a sync handle.
    returns = returns.removeprefix("Async")
    yield f"```py\n{call_text(title, parameters, returns)}\n```"
    yield from map(_linked, doc.paragraphs)
    yield from _arguments(title, parameters, doc.args)
    yield from _raises(doc)


def _attributes(cls, doc):
    annotations = _attribute_types(cls)
    check_names(cls.__name__, doc.attributes, annotations, optional=vars(cls))
    items = [_item(*entry, annotations) for entry in doc.attributes]
    for name, member in _members(cls).items():
        if isinstance(member, property):
            text = " ".join(parse(f"{cls.__name__}.{name}", member.__doc__).paragraphs)
            items.append(_item([name], text, {name: member.fget.__annotations__["return"]}))
    return items


def _class(cls, shown):
    """Describes a class. `shown` has the title under which each method has been described."""
    name = cls.__name__
    doc = parse(name, cls.__doc__)
    is_struct = issubclass(cls, msgspec.Struct)
    parameters = parameters_of(cls) if name in _CONSTRUCTED else {}
    if parameters:
        yield f"```py\n{call_text(name, parameters)}\n```"
    yield from map(_linked, doc.paragraphs)
    if name in _ONLY_RETURNED:
        yield "Methods return this type, but you cannot import it from `sandroom`."
    if not is_struct:
        yield from _arguments(name, parameters, doc.args, expands_options=True)
    yield from _raises(doc)
    yield from _list("Fields:" if is_struct else "Attributes:", _attributes(cls, doc))
    methods = _methods(cls)
    if shared := [shown[method] for method in methods.values() if method in shown]:
        names = ", ".join(f"`{title}`" for title in shared)
        yield _linked(f"It has these methods too, with the same arguments: {names}.")
    for member, method in methods.items():
        if method not in shown:
            shown[method] = title = f"{name}.{member}"
            yield f"#### `{title}`"
            yield from _function(title, method, owner=name)


def _async_class(cls):
    """Describes only how an async class differs from its sync twin."""
    twin = _public()[cls.__name__.removeprefix("Async")]
    yield from map(_linked, parse(cls.__name__, cls.__doc__).paragraphs)
    notes = []
    for name, member in _members(cls).items():
        if not _is_public(twin, name):
            continue
        method = member if isinstance(member, property) else getattr(cls, name)
        summary = parse(f"{cls.__name__}.{name}", method.__doc__).paragraphs[0]
        if name not in _members(twin):
            notes.append(f"- **`await {name}()`**: {summary}")
        elif inspect.isasyncgenfunction(method):
            notes.append(f"- **`{name}`** is read with `async for`.")
        elif inspect.isfunction(method) and not inspect.iscoroutinefunction(method):
            notes.append(f"- **`{name}`** returns a handle to open with `async with` or `await`.")
    same = _linked(f"It has the methods and attributes of `{twin.__name__}`. Await each method.")
    yield from _list(f"{same} These differ:", notes) or [same]


def _error(cls):
    doc = parse(cls.__name__, cls.__doc__)
    yield from map(_linked, doc.paragraphs)
    bases = " and ".join(f"`{base.__name__}`" for base in cls.__bases__)
    code = f" Its `code` is `{cls.code}`." if hasattr(cls, "code") else ""
    yield _linked(f"It is a subclass of {bases}.") + code
    yield from _list("Attributes:", _attributes(cls, doc))


def paragraphs():
    public, shown = _public(), {}
    yield "# Python API"
    yield _linked(_INTRODUCTION)
    sections = {heading: names.split() for heading, names in _SECTIONS.items()}
    sections["Async classes"] = [name for name in public if name.startswith("Async")]
    errors = [name for name, each in public.items() if Exception in getattr(each, "__mro__", ())]
    sections["Errors"] = sorted(errors, key=lambda name: name != "SandroomError")
    if unplaced := public.keys() - {name for names in sections.values() for name in names}:
        raise LookupError(f"Add {sorted(unplaced)} to _SECTIONS in {__file__}.")
    yield "\n".join(f"- [{heading}]({_anchor(heading)})" for heading in sections)
    for heading, names in sections.items():
        yield f"## {heading}"
        for name in names:
            yield f"### `{_title(name)}`"
            if name in errors:
                yield from _error(public[name])
            elif name.startswith("Async"):
                yield from _async_class(public[name])
            elif inspect.isclass(public[name]):
                yield from _class(public[name], shown)
            else:
                yield from _function(_title(name), public[name])
