"""Only walls/ may branch on a wall's name. Other code asks for the wall's `Capabilities`.

Naming a wall in order to get one, as in `Room(wall="gvisor")`, is no branch.
"""

import ast
from collections.abc import Iterable
from pathlib import Path

import pytest

from sandroom.walls.catalog import WALLS

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "src/sandroom"
# The keys of this table are the names of benchmark rows, and two rows are named after walls.
BENCHMARK_ROWS = "src/sandroom/verify/bench/rows/__init__.py", "ROWS"
LOOKUP_METHODS = ("get", "pop", "startswith", "endswith")
COLLECTIONS = ast.Tuple | ast.List | ast.Set


def identifier(node: ast.AST) -> str | None:
    """Returns "X" for both `X` and `module.X`."""
    return getattr(node, "id", None) or getattr(node, "attr", None)


def is_wall_name(node: ast.AST | None) -> bool:
    return isinstance(node, ast.Constant) and node.value in WALLS


def has_wall_name(node: ast.AST | None, constants: Iterable[str] = ()) -> bool:
    """Whether it is a wall's name, a collection with one in it, or a constant bound to either."""
    if isinstance(node, COLLECTIONS):
        return any(has_wall_name(item, constants) for item in node.elts)
    if isinstance(node, ast.Call) and identifier(node.func) in ("set", "frozenset", "tuple"):
        return any(has_wall_name(argument, constants) for argument in node.args)
    return is_wall_name(node) or identifier(node) in constants


def assignments(tree: ast.Module) -> dict[str | None, ast.expr | None]:
    """Returns the value of each name that is assigned at the top of the module."""
    values = {}
    for node in tree.body:
        if isinstance(node, ast.Assign):
            values |= {identifier(target): node.value for target in node.targets}
        elif isinstance(node, ast.AnnAssign):
            values[identifier(node.target)] = node.value
    return values


def wall_constants(tree: ast.Module) -> set[str]:
    return {name for name, value in assignments(tree).items() if name and has_wall_name(value)}


def branches_on_wall(node: ast.AST, constants: set[str]) -> bool:
    match node:
        case ast.Compare(left, _, comparators):
            operands = [left, *comparators]
        case ast.MatchValue(operand) | ast.Subscript(slice=operand):
            operands = [operand]
        case ast.Dict(keys):
            operands = keys
        case ast.Call(ast.Attribute(attr=method), [operand, *_]) if method in LOOKUP_METHODS:
            operands = [operand]
        case ast.Call(ast.Name("dict"), _, keywords):
            return any(keyword.arg in WALLS for keyword in keywords)
        case ast.Tuple(items) | ast.List(items) | ast.Set(items):
            # A list of nothing but walls is half of a membership test, wherever it is passed to.
            return bool(items) and all(map(is_wall_name, items))
        case _:
            return False
    return any(has_wall_name(operand, constants) for operand in operands)


def parse_those_with(words: Iterable[str], sources: dict[str, str]) -> dict[str, ast.Module]:
    """Parsing takes most of the time, and a file with none of the words cannot branch on one."""
    return {
        path: ast.parse(text)
        for path, text in sources.items()
        if any(word in text for word in words)
    }


def find_branches(sources: dict[str, str]) -> list[str]:
    """Takes the text of each file by its path, and returns "path:line" for each branch."""
    trees = parse_those_with(WALLS, sources)
    own_constants = {path: wall_constants(tree) for path, tree in trees.items()}
    importable = {name for names in own_constants.values() for name in names if name[0].isupper()}
    found = set()
    for path, tree in (trees | parse_those_with(importable, sources)).items():
        constants = own_constants.get(path, set()) | importable
        exempt = assignments(tree)[BENCHMARK_ROWS[1]] if path == BENCHMARK_ROWS[0] else None
        for node in ast.walk(tree):
            if node is not exempt and branches_on_wall(node, constants):
                found.add(f"{path}:{node.lineno}")
    return sorted(found)


def test_nothing_outside_walls_branches_on_a_walls_name():
    files = [*PACKAGE.rglob("*.py"), *(ROOT / "guest/python").rglob("*.py")]
    left_out = {PACKAGE / "walls", PACKAGE / "_guest"}  # the second is a copy of guest/
    sources = {
        file.relative_to(ROOT).as_posix(): file.read_text()
        for file in files
        if left_out.isdisjoint(file.parents)
    }
    assert BENCHMARK_ROWS[0] in sources
    assert find_branches(sources) == [], "Use a field of sandroom.walls.capabilities.Capabilities."


@pytest.mark.parametrize(
    "code",
    [
        "wall == 'NAME'",
        "'NAME' != room.enforced.wall",
        "wall in ('NAME', other)",
        "wall not in frozenset({'NAME', other})",
        "'NAME' in walls",
        "wall.startswith('NAME')",
        "match wall:\n case 'NAME' | 'other': pass",
        "{'NAME': start, 'other': stop}[wall]",
        "dict(NAME=start)[wall]",
        "reports['NAME']",
        "reports.get('NAME')",
        "applies_to(('NAME',))",
        "_wanted: str = 'NAME'\nwall == _wanted",
        "SOME = ('NAME', 'other')\nwall in SOME",
        "wall == names.IMPORTED",
        "ROWS = {'NAME': start}",
    ],
)
def test_the_check_catches_each_form(code):
    for name in WALLS:
        sources = {"a.py": code.replace("NAME", name), "names.py": f"IMPORTED = '{name}'"}
        assert find_branches(sources) == [f"a.py:{len(code.splitlines())}"]


@pytest.mark.parametrize(
    "code",
    [
        "Room(wall='gvisor')",
        "options.setdefault('wall', 'isolate')",
        "options = {'wall': 'microvm'}",
        "command = ['sandroom', '--wall', 'container']",
        "capabilities(wall).own_kernel == True",
    ],
)
def test_the_check_allows_asking_for_a_wall(code):
    assert find_branches({"a.py": code}) == []
