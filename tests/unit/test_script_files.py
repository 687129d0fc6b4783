"""What `sandroom run` takes from beside a script, and from its metadata."""

import json
import random
import re

import pytest

from sandroom.api.errors import InvalidRequestError
from sandroom.cli.running.imports import Imports
from sandroom.cli.running.requirements import check_python, read_metadata, read_requirements


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def imports(folder, name, source, hidden=()):
    return Imports(folder / name, source.encode(), hidden.__contains__)


def test_python_takes_what_it_imports_and_no_more(tmp_path):
    taken = {
        "helper.py": "import main, helper\ndef f():\n    from spaced.deep import x",
        "spaced/deep.py": "def broken(:",
        "pack/__init__.py": "from . import one",
        "pack/one.py": "from .inner.two import *",
        "pack/inner/two.py": "from ..three import x\nfrom ....far import y",
        "pack/three.py": "",
        "stars/a.py": "",
        "late.py": "",
    }
    write(tmp_path, taken | dict.fromkeys(["main.py", "unused.py", "pack/unused.py", ".env"], ""))
    source = "import helper, pack, os\nfrom stars import *\n# import unused\n__import__('late')"
    found = imports(tmp_path, "main.py", source)
    assert found.files == {name: text.encode() for name, text in taken.items()}
    assert not found.withheld and not found.needs_packages
    assert imports(tmp_path, "main.py", "import six").needs_packages
    assert not imports(tmp_path, "main.py", "try: import six\nexcept Exception: 0").needs_packages


def test_javascript_takes_what_it_imports_and_no_more(tmp_path):
    taken = {
        "a.ts": "export * from './lib'",
        "lib/index.ts": "import {\n b,\n} from '../b.js'\nimport '../a'",
        "b.ts": "await import(`./c.mjs`); require ('./d')",
        "c.mjs": "",
        "d.js": "",
    }
    write(tmp_path, taken | {"unused.ts": ""})
    found = imports(
        tmp_path, "main.ts", 'import a from "./a"\n// import "./unused"\nimport "unused"'
    )
    assert set(found.files) == set(taken) and not found.withheld


def test_what_may_be_secret_is_withheld(tmp_path):
    folder = tmp_path / "app"
    names = [
        ".env",
        ".config/a.js",
        "key.pem",
        "token.json",
        "credentials.js",
        "../out.js",
        "own.js",
    ]
    write(folder, dict.fromkeys([*names, "secrets.py", "../far/a.py", "../far/a.js"], "canary"))
    (folder / "link.js").symlink_to(".env")
    (folder / "far").symlink_to(tmp_path / "far")
    names += ["link.js", "far/a.js"]
    found = imports(folder, "a.js", "".join(f"require('./{n}');" for n in names), ["own.js"])
    assert not found.files and found.withheld == set(names)
    found = imports(folder, "a.py", f"import secrets, far.a; __import__('{tmp_path}/far/a')")
    assert not found.files and found.withheld == {"secrets.py", "far/a.py"}


def block(*lines):
    return "\n".join(["# /// script", *(f"# {line}" for line in lines), "# ///", ""]).encode()


def test_metadata_gives_packages_and_a_version():
    lines = [
        "requires-python = '>=3.11,<3.13'",
        "dependencies = [",
        " 'a[b]>=1; os_name==\"posix\"',",
    ]
    metadata = read_metadata("a.py", block(*lines, "", "]", "[tool.ruff]", "x = 1"))
    assert metadata.dependencies == ['a[b]>=1; os_name=="posix"']
    check_python("a.py", metadata, "3.12.1")
    with pytest.raises(InvalidRequestError, match=r"requires Python >=3.11,<3.13, .* has 3.13.0"):
        check_python("a.py", metadata, "3.13.0")


ELSEWHERE = ["-i http://127.0.0.1:1", "--find-links .", "-e .", ".", "/etc", "~/a", "a.whl"]
ELSEWHERE += ["a @ file:///etc", "a @ ../a", "git+http://127.0.0.1:1/a", "a===b/../../c.zip"]


@pytest.mark.parametrize("text", ELSEWHERE)
def test_no_file_chooses_where_a_package_comes_from(tmp_path, text):
    with pytest.raises(InvalidRequestError, match="own indexes"):
        read_metadata("a.py", block(f"dependencies = {json.dumps([text])}"))
    write(tmp_path, {"r.txt": f"six\n{text}"})
    with pytest.raises(InvalidRequestError, match=r"(?s)line 2.*own indexes"):
        read_requirements(tmp_path / "r.txt")


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (block("[[tool.uv.index]]", "url = 'http://127.0.0.1:1'"), "chooses an index"),
        (block("dependencies = 'six'"), "array"),
        (block("dependencies = ['six six']"), "not a requirement"),
        (block("dependences = []"), "unknown field"),
        (block("requires-python = '3.11'"), "such as '>=3.11'"),
        (block("a ="), "not valid"),
        (block() + b"x = 1\n" + block(), "two"),
        (b"# /// script\nx = 1", "to close"),
    ],
)
def test_mistakes_in_metadata_are_named(source, words):
    with pytest.raises(InvalidRequestError, match=words):
        read_metadata("a.py", source)


def test_a_block_is_found_as_the_peps_own_expression_finds_it():
    reference = re.compile(r"(?m)^# /// script$\s(?P<content>(^#(| .*)$\s)+)^# ///$")
    chance = random.Random(723)
    for _ in range(300):
        around = [chance.choices(["", "x = 1", "#", "# words"], k=3) for _ in range(2)]
        inner = chance.choices(["# ///", "#", "# a", "#  /// script"], k=3)
        lines = ["# /// script", "# tool.a.b = '''", *inner, "# '''", "# ///"]
        source = "\n".join([*around[0], *lines, *around[1]])
        content = reference.search(source)["content"].splitlines()
        expected = "".join(f"{line[2:]}\n" for line in content[1:-1])
        assert read_metadata("a.py", source.encode()).tool["a"]["b"] == expected


def test_a_requirements_file(tmp_path):
    text = "\ufeff# pins\r\nsix == 1.16 \\\r\n  ; os_name=='posix' # why\r\n\r\n"
    text += "-r dev-requirements.txt"
    write(tmp_path, {"requirements.txt": text, "dev-requirements.txt": "-rrequirements.txt\nb"})
    assert read_requirements(tmp_path / "requirements.txt") == [
        "six == 1.16   ; os_name=='posix'",
        "b",
    ]


@pytest.mark.parametrize("line", ["-r .env", "-r keys.txt", "-r ../requirements.txt", "a --hash=x"])
def test_a_list_of_packages_brings_in_no_other_file_and_drops_no_hash(tmp_path, line):
    write(tmp_path, dict.fromkeys(["app/.env", "app/keys.txt", "requirements.txt"], "canary"))
    write(tmp_path, {"app/requirements.txt": line})
    with pytest.raises(InvalidRequestError, match=r"not a requirements file|hashes"):
        read_requirements(tmp_path / "app/requirements.txt")
