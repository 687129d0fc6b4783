"""Which paths are protected and hidden. No room is started."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandroom.guards.git_files import Role, split_git_path
from sandroom.guards.rules import Rules, git_part, is_example


@pytest.mark.parametrize(
    ("path", "part"),
    [
        (".vscode/tasks.json", ".vscode"),
        ("a/b/.VSCode./tasks.json", "a/b/.VSCode."),
        ("app.code-workspace", "app.code-workspace"),
        ("a\n/.envrc", "a\n/.envrc"),
        (".claude/settings.local.json", ".claude"),
        (".config/mise/config.toml", ".config/mise"),
        (".github/hooks/x.json", ".github/hooks"),
        (".git/hooks/pre-commit", ".git/hooks"),
        ("a/.GIT/modules/b/c/config", "a/.GIT/modules/b/c/config"),
        ("sub/.git", "sub/.git"),
        (".git/hooks/pre-commit.sample", None),
        (".git/refs/heads/config", None),
        (".github/workflows/ci.yml", None),
        (".envrc.untrusted-0a1b2c", None),
        ("node_modules/a/.vscode/settings.json", None),
        ("src/hooks/config", None),
    ],
)
def test_defaults(path, part):
    assert Rules().protected_part(path) == part


@pytest.mark.parametrize(
    ("protect", "unprotect", "path", "part"),
    [
        ([], [".vscode"], ".vscode/tasks.json", None),
        ([], [".vscode"], "a/.vscode/tasks.json", "a/.vscode"),
        ([], ["**/.vscode"], "a/.vscode/tasks.json", None),
        ([], [".vscode/settings.json"], ".vscode/settings.json", None),
        ([], [".vscode/settings.json"], ".vscode/tasks.json", ".vscode/tasks.json"),
        ([], [".git/hooks"], ".git/hooks/pre-commit", None),
        (["Makefile"], ["."], ".envrc", None),
        (["Makefile"], ["."], "Makefile", "Makefile"),
        (["src"], ["src/made"], "src/made/a", None),
        (["src"], ["src/made"], "src/own/a", "src/own"),
        (["app/[id]"], [], "app/[id]/page", "app/[id]"),
        (["**/*.sh"], [], "a/b.sh", "a/b.sh"),
    ],
)
def test_flags(protect, unprotect, path, part):
    assert Rules(protect, unprotect).protected_part(path) == part


def test_env_files_and_their_examples():
    names = [".env", ".ENV.local", "a/prod.env", ".env.example", "sample.env", "env.py", ".envrc"]
    assert [name for name in names if Rules().hidden.part(name)] == names[:5]
    assert list(filter(is_example, names)) == names[3:5]


NAMES = st.lists(st.text("ab.[\\ \n*", min_size=1, max_size=3).filter(lambda n: n.strip(".")))


@given(NAMES, NAMES)
def test_the_flag_that_is_named_allows_the_path(above, below):
    path = "/".join([*above, ".claude", *below])
    part = Rules().protected_part(path)
    assert part == "/".join([*above, ".claude"])
    assert Rules(unprotect=[part]).protected_part(path) is None


def test_a_deep_nest_of_submodules_is_decided():
    folder = ".git/" + "modules/" * 400
    assert Rules().protected_part(f"{folder}a/hooks/x") == f"{folder}a/hooks"
    assert Rules().protected_part(f"{folder}a/HEAD") is None


@pytest.mark.parametrize(
    ("path", "unnamed", "part"),
    [
        (".git/worktrees/a/modules/b/c/hooks/x", (), ".git/worktrees/a/modules/b/c/hooks"),
        (".git/worktrees/a/b/config", (), None),
        (".git/modules/config", (), None),
        (".git/rebase-merge/git-rebase-todo", (), ".git/rebase-merge/git-rebase-todo"),
        ("hooks/x", {0}, "hooks"),
        ("a/modules/b/config", {1}, "a/modules/b/config"),
        ("a/b/config", {1}, None),
    ],
)
def test_the_parts_of_a_git_folder(path, unnamed, part):
    assert git_part(path, unnamed) == part


@pytest.mark.parametrize("step", [".git/modules/", ".git/worktrees/", "bin/"])
def test_a_deep_path_that_almost_matches_is_read_once(step):
    """At this depth, a rule that starts again at each folder would run for minutes."""
    folder = step * 6_000
    rules = Rules(["**/a/**/b"], ["**/c"])
    assert rules.protected_part(f"{folder}x/y") is None
    assert rules.protected_part(f"{folder}.envrc") == f"{folder}.envrc"
    assert split_git_path(f"{folder}x/y") == ("", None)
    assert split_git_path(f"{folder}.git/refs/x") == (f"{folder}.git/", Role.REF)
