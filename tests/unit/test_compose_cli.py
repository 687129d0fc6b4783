"""The parts of `sandroom compose` that start no room."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandroom import InvalidRequestError, Network, Secret
from sandroom.api.results import Output
from sandroom.cli.compose.logs import Lines, shown
from sandroom.cli.compose.project import ProjectFlags, digest_of, with_services

FILE = """
name: shop-${STAGE:-dev}
services:
  web: {image: host, depends_on: [api], volumes: ["./site:/site"], environment: [WORD]}
  api: {image: host, depends_on: [db]}
  db: {image: host}
  debug: {image: host, profiles: [tools]}
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (site := tmp_path / "project/site").mkdir(parents=True)
    (site / "page").write_text("one")
    (site.parent / "compose.yaml").write_text(FILE)
    (site.parent / ".env").write_text("STAGE=test\nWORD=plum")
    monkeypatch.chdir(site)
    for name in ("STAGE", "WORD"):
        monkeypatch.delenv(name, raising=False)
    return site.parent


def flags(**stated):
    unset = {"files": (), "name": None, "folder": None, "env_files": (), "profiles": ()}
    return ProjectFlags(**unset | stated)


@given(st.lists(st.tuples(st.sampled_from(["stdout", "stderr"]), st.text("ab\n", max_size=5))))
def test_lines_do_not_depend_on_how_the_output_was_split(pieces):
    letters = {"stdout": str.lower, "stderr": str.upper}
    lines, got = Lines(), []
    for stream, text in pieces:
        got += lines.feed(Output([(stream, letters[stream](text).encode())], 0, False))
    got += lines.flush()
    for stream, case in letters.items():
        whole = case("".join(text for name, text in pieces if name == stream))
        own = [line.decode() for line in got if line and case(line.decode()) == line.decode()]
        assert own == whole.split()


def test_a_line_with_no_end_is_not_held_for_ever():
    assert Lines().feed(Output([("stdout", b"x" * 70_000)], 0, False)) == [b"x" * 70_000]


def test_a_line_keeps_its_colours_and_no_other_control():
    assert shown(b"\x1b[31mred\r") == "\x1b[31mred\x1b[0m"
    assert shown(b"\x1b[2K\rdb  | \xff") == "\\x1b[2K\\rdb  | \ufffd"


def test_the_file_is_found_above_and_named_as_docker_does(folder, tmp_path, monkeypatch):
    assert flags().project_name() == ("shop-test", str(folder))
    assert flags().read().name == "shop-test"
    (other := tmp_path / "other.env").write_text("STAGE=live")
    project = flags(env_files=[str(other)], profiles=["tools"]).read()
    assert (project.name, "debug" in project.services) == ("shop-live", True)
    assert "WORD" not in project.services["web"].environment  # .env is not read as well
    with pytest.raises(InvalidRequestError, match="no file"):
        flags(env_files=["absent.env"]).project_name()
    monkeypatch.setenv("STAGE", "mine")
    assert flags().project_name().name == flags().read(pass_env=["STAGE"]).name == "shop-mine"
    assert flags(name="given", files=["absent.yaml"]).project_name() == ("given", "")


def test_a_named_service_brings_its_dependencies(folder):
    project = flags().read()
    assert list(with_services(project, ["api"]).services) == ["api", "db"]
    assert with_services(project, []) == project
    with pytest.raises(InvalidRequestError, match="web"):
        with_services(project, ["wbe"])


def test_the_digest_follows_the_file_the_flags_and_copied_binds(folder):
    project, copy = flags().read(), {"copy_binds": True}
    first, first_copy = digest_of(project, {}), digest_of(project, copy)
    others = [{"wall": "gvisor"}, {"network": Network(allow=["example.com"])}, copy]
    assert first == digest_of(flags(name=project.name).read(), {})
    assert first not in [digest_of(project, options) for options in others]
    assert first != digest_of(flags(profiles=["tools"]).read(), {})
    (folder / "site/page").write_text("another")
    assert digest_of(project, {}) == first and digest_of(project, copy) != first_copy
    secrets = ({"secrets": {"KEY": Secret(value, ["example.com"])}} for value in ("one", "two"))
    assert len({digest_of(project, options) for options in secrets}) == 1
