"""Makes one tree of a project's files, and of those that they include and extend."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from sandroom.sdk.compose import nodes, values
from sandroom.sdk.compose.access import Access, join
from sandroom.sdk.compose.merging import in_long_form, merge, without_tags
from sandroom.sdk.compose.nodes import Node, Parsed, Scope
from sandroom.sdk.compose.problems import BadValue, Place, Problems, Refused
from sandroom.sdk.compose.values import Table
from sandroom.sdk.compose.variables import Variables, read_env_file

_MAX_CHAIN = 32  # of files that include each other, or of services that extend each other
_FILE_COST = 4096
_RESOURCES = ("services", "networks", "volumes", "secrets", "configs")


class Document(NamedTuple):
    file: str  # as errors name it
    parsed: Parsed


def local_path(node: Node) -> str:
    """Reads a path on the caller's machine, without checking that it may be used."""
    path = values.text(node)
    if "://" in path or path.startswith("git@"):
        raise Refused("Nothing is fetched from a URL. Use a local copy.")
    return join(node.scope.folder, path)


def _local_paths(node: Node) -> list[str]:
    return [local_path(item) for item in (node.value if isinstance(node.value, list) else [node])]


def _with_services(tree: Node, services: dict[str, Node]) -> Node:
    if not services:
        return tree
    return tree.holding(tree.value | {"services": tree.value["services"].holding(services)})


def _services(tree: Node) -> dict[str, Node]:
    found = tree.get("services")
    return found.value if found and isinstance(found.value, dict) else {}


class Loader:
    def __init__(self, folder: str, access: Access, problems: Problems) -> None:
        self.access, self.problems = access, problems
        self.files: dict[str, None] = {}  # that were read, or would be if they existed
        self._folder = folder
        self._including: list[list[str]] = []
        self._extended: dict[tuple[str, Variables], dict[str, Node]] = {}

    def name_of(self, path: str) -> str:
        return os.path.relpath(path, self._folder)

    def documents(self, path: str, access: Access | None = None) -> list[Document]:
        self.problems.spend(_FILE_COST)
        self.files[path] = None
        text, name = (access or self.access).read(path), self.name_of(path)
        return [Document(name, parsed) for parsed in nodes.parse(text, name, self.problems)]

    def read_env(
        self, path: str, variables: Variables, into: dict[str, str], access: Access | None = None
    ) -> None:
        self.problems.spend(_FILE_COST)
        self.files[path] = None
        text = (access or self.access).read(path)
        read_env_file(text, self.name_of(path), variables, into, self.problems)

    def scope(
        self,
        folder: str,
        outer: Variables,
        env_files: Sequence[str] = (),
        access: Access | None = None,
    ) -> Scope:
        """Adds the variables of env files, by default the folder's .env, beneath `outer`.

        `access` is for `env_files` that the caller has named, which may be anywhere.
        """
        found: dict[str, str] = {}
        self.files[default := join(folder, ".env")] = None
        if not env_files and os.path.isfile(default):
            env_files, access = [default], None
        for path in env_files:
            with self.problems.at(Place(self.name_of(path))):
                self.read_env(path, outer, found, access)
        return Scope(folder, Variables(outer.given, {**found, **outer.from_files}))

    def load(self, documents: Sequence[Document], scope: Scope) -> Node:
        merged = Node({}, Place(documents[0].file if documents else ""), scope)
        for document in documents:
            tree = self._with_includes(self._tree(document, scope))
            services = _services(tree)
            tree = _with_services(tree, {n: self._service(services, n, ()) for n in services})
            merged = without_tags(merge(merged, tree, self.problems), self.problems)
        for service in _services(merged).values():
            if (build := service.get("build")) and isinstance(build.value, dict):
                context = build.get("context") or build.child("context", ".")._replace(scope=scope)
                build.value["context"] = context
        return merged

    def _tree(self, document: Document, scope: Scope) -> Node:
        tree = nodes.expand(document.parsed, Place(document.file), scope, self.problems)
        if not isinstance(tree.value, dict):
            self.problems.add(tree.place, "A compose file is a mapping, with the key `services`.")
            self.problems.raise_any()
        services = {name: in_long_form(s, self.problems) for name, s in _services(tree).items()}
        return _with_services(tree, services)

    def _with_includes(self, tree: Node) -> Node:
        included = tree.holding({})
        for other in Table(tree, self.problems).each("include", self._include):
            included = merge(included, other, self.problems)
        own = tree.holding({key: node for key, node in tree.value.items() if key != "include"})
        return merge(included, own, self.problems)

    def _include(self, node: Node) -> Node:
        if not isinstance(node.value, dict):
            node = node.holding({"path": node})
        table = Table(node, self.problems)
        paths = table.take("path", _local_paths)
        folder = table.take("project_directory", local_path)
        env_files = table.take("env_file", _local_paths) or []
        table.close()
        if not paths:
            raise BadValue("It needs the path of a local file.")
        if paths in self._including or len(self._including) > _MAX_CHAIN:
            raise BadValue(f"{self.name_of(paths[0])} includes itself, or is nested too deeply.")
        documents = [document for path in paths for document in self.documents(path)]
        scope = self.scope(folder or os.path.dirname(paths[0]), node.scope.variables, env_files)
        self._including.append(paths)
        tree = self.load(documents, scope)
        self._including.pop()
        rest = Table(tree, self.problems)
        rest.take_all(dict.fromkeys((*_RESOURCES, "name", "version"), Node.plain))
        rest.close()
        return tree.holding({key: tree.value[key] for key in _RESOURCES if key in tree.value})

    def _services_in(self, path: str, variables: Variables) -> dict[str, Node]:
        if (path, variables) not in self._extended:
            scope = Scope(os.path.dirname(path), variables)
            merged = Node({}, Place(self.name_of(path)), scope)
            for document in self.documents(path):
                merged = merge(merged, self._tree(document, scope), self.problems)
            self._extended[path, variables] = _services(merged)
        return self._extended[path, variables]

    def _service(self, services: dict[str, Node], name: str, chain: tuple[Place, ...]) -> Node:
        """Gives a service, laid over the one that it extends."""
        service = services[name]
        if not (extends := service.get("extends")):
            return service
        own = service.holding({k: node for k, node in service.value.items() if k != "extends"})
        table = Table(extends, self.problems)
        other, path = table.take("service", values.text), table.take("file", local_path)
        table.close()
        with self.problems.at(extends.place):
            if extends.place in chain or len(chain) > _MAX_CHAIN:
                raise BadValue("The service extends itself, or is nested too deeply.")
            if path:
                services = self._services_in(path, extends.scope.variables)
            if other is None or other not in services:
                raise BadValue(f"There is no service {other!r:.80} to extend.")
            base = self._service(services, other, (*chain, extends.place))
            base = without_tags(base, self.problems)._replace(place=own.place, tag=own.tag)
            return merge(base, own._replace(tag=""), self.problems, ("services", name))
        return own
