"""How Dockerfiles and .dockerignore files are read."""

import fnmatch
import shlex
import stat
import subprocess
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sandroom import InvalidRequestError
from sandroom.images.dockerfile import modes, syntax, words
from sandroom.images.dockerfile.context import IgnoreRules


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("$A-${A}x$UNSET", "a.b.c-a.b.cx"),
        (r"""'$A' "$A \" \x" \$A $ $-""", r"""$A a.b.c " \x $A $ $-"""),
        ("${EMPTY:-d} ${EMPTY-d} ${UNSET-${A}}", "d  a.b.c"),
        ("${EMPTY:+p} ${EMPTY+p} ${A:+'}'}", " p }"),
        ("${A#*.} ${A##*.} ${A%.*} ${A%%.*} ${A#x}", "b.c c a.b a a.b.c"),
        ("${A/./-} ${A//./}", "a-b.c abc"),
    ],
)
def test_substitution(text, value):
    assert words.expand(text, {"A": "a.b.c", "EMPTY": ""}) == value


def test_the_escape_directive():
    file = syntax.parse(b"# Escape = `\nFROM host\nENV A=c:\\ `\n  B=`$", "Dockerfile")
    stated = words.split(file.stages[0][1].text, file.escape)
    assert [words.expand(word, {}, file.escape) for word in stated] == ["A=c:\\", "B=$"]


@given(st.text("ab \t'\"\\", max_size=20))
def test_words_are_split_and_unquoted_as_a_shell_would(text):
    with suppress(ValueError):  # shlex refuses an open quote
        expected = shlex.split(text)
        assert [words.expand(word, {}) for word in words.split(text)] == expected


@given(st.text("ab", max_size=8), st.text("ab*?", max_size=5))
def test_trimming_agrees_with_fnmatch(value, pattern):
    ends = [end for end in range(len(value) + 1) if fnmatch.fnmatchcase(value[:end], pattern)] or [
        0
    ]
    found = words.expand(f"${{V#{pattern}}} ${{V##{pattern}}}", {"V": value})
    assert found == f"{value[ends[0] :]} {value[ends[-1] :]}"


@pytest.mark.parametrize(
    ("lines", "documents"),
    [
        ("RUN cat << 'E' >a\nx\nE", ["x\n"]),
        ("RUN cat <<- \\E\n\tx\n\tE", ["x\n"]),
        ("RUN echo $(( (1 + 1) << bits )) '<< E' <<< E", []),
        ("ENV FOLDER=c:\\\\", []),
    ],
)
def test_where_an_instruction_ends(lines, documents):
    _, first, last = syntax.parse(f"FROM a\n{lines}\nUSER b".encode(), "Dockerfile").stages[0]
    assert [document.text for document in first.heredocs] == documents and last.name == "user"


ACTIONS = st.tuples(st.sampled_from("+-="), st.sampled_from("ugo") | st.text("rwxXst", max_size=3))
CLAUSES = st.tuples(st.text("ugoa", max_size=2), ACTIONS.map("".join)).map("".join)


@settings(max_examples=50, deadline=None)
@given(st.integers(0, 0o777), st.lists(CLAUSES, min_size=1, max_size=3).map(",".join))
def test_symbolic_modes_agree_with_chmod(tmp_path_factory, mode, text):
    (file := tmp_path_factory.getbasetemp() / "chmod").touch()
    file.chmod(mode)
    subprocess.run(["chmod", "--", text, file], check=True, umask=0)
    assert modes.is_symbolic(text)
    assert modes.changed(stat.S_IFREG | mode, text) == file.stat().st_mode
    file.unlink()


PIECES = "FROM RUN COPY ENV ARG SHELL --from= --x <<E <<-'E' E \\ # [ ] \" ' $ ${A :- } / a"
PIECES += " --mount= target=, << (( ))"


@given(st.lists(st.sampled_from([*PIECES.split(), *"  \n\n\t\x0b", "\r\n"]), max_size=40))
def test_any_text_is_read_or_refused(pieces):
    text = "FROM host\nRUN " + "".join(pieces)
    with suppress(InvalidRequestError, words.Malformed):
        for instruction in syntax.parse(text.encode(), "Dockerfile").stages[0]:
            assert instruction.name in text.split("\n")[instruction.line - 1].lower()
            words.expand(instruction.text, {"A": "a"})


@pytest.mark.parametrize(
    ("rules", "ignored", "kept"),
    [
        ("*.md\n!README.md", "a.md a.md/b", "README.md sub/a.md"),
        ("*/temp?", "a/temp1 a/temp1/b", "temp1 a/b/temp1"),
        ("**/cache\n**.pyc", "cache a/b/cache/c a/b.pyc", "cached"),
        ("./a/../b/\n[^x]y\nc/**", "b/c zy c/d/e", "a xy c"),
        ("*\n!src\nsrc/*.tmp", "a src/a.tmp", "src/a.py"),
    ],
)
def test_dockerignore(rules, ignored, kept):
    assert list(filter(IgnoreRules(rules), f"{ignored} {kept}".split())) == ignored.split()
