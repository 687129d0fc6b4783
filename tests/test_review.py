import pytest
from support import Terminal, cli, git


@pytest.fixture
def project(tmp_path, monkeypatch):
    home = tmp_path / "home"
    folder = home / "project"
    folder.mkdir(parents=True)
    (home / "canary").write_text("private")
    (home / ".gitconfig").write_text("[user]\nname = Test\nemail = test@example.com\n")
    (folder / "file").write_text("one\n")
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.chdir(folder)
    git(folder, "init", "-q")
    return folder


@pytest.mark.parametrize(("answer", "content"), [("y", "two\n"), ("n", "one\n")])
def test_review_asks_first(project, answer, content):
    script = r"test -t 0 && echo two > file; printf '\033[2J' > sly; touch .git/hooks/x"
    with Terminal("wrap", "--review", "--", "sh", "-c", script) as terminal:
        terminal.expect("[y/N]")
        assert "+two" in terminal.seen and "\x1b[2J" not in terminal.seen
        assert (project / "file").read_text() == "one\n"
        terminal.type(answer + "\n")
        assert terminal.wait() == 1
    assert (project / "file").read_text() == content and not (project / ".git/hooks/x").exists()


def test_review_without_a_terminal_keeps_a_patch(project):
    done = cli("wrap", "--review", "sh", "-c", "echo two > file", start_new_session=True)
    assert (project / "file").read_text() == "one\n"
    git(
        project,
        "apply",
        next(word for word in done.stderr.replace(",", " ").split() if word.endswith(".patch")),
    )
    assert (project / "file").read_text() == "two\n"
