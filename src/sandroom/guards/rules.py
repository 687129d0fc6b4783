"""Says which paths of a project are protected from a room, and which are hidden. Does no I/O.

`wrap`, `--out` and reviews all decide here. Paths are relative to the project, with `/`.
"""

import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate

# Programs read these when the user only opens or enters a folder, and run what they name.
_EDITORS = """
    .vscode .idea .zed .fleet .theia .helix .vim *.code-workspace *.sublime-project *.ipr *.iws
    .devcontainer .devcontainer.json .gitpod.yml .exrc .vimrc .nvimrc .lvimrc .nvim.lua .lazy.lua
    .neoconf.json .dir-locals.el .dir-locals-2.el .kateproject
"""
_SHELLS = """
    .envrc .envrc.* .direnv/*.rc .direnv/bin .autoenv* .rvmrc .rtx.toml .mise mise.toml mise.*.toml
    .mise.toml .mise.*.toml mise/config*.toml mise/conf.d .config/mise .config/mise*.toml
    .profile .bashrc .bash_profile .bash_login .bash_logout .bash_aliases .zshrc .zshenv .zprofile
    .zlogin .config/fish .config/autostart .config/systemd .ssh
"""
_AGENTS = """
    .claude .claude.json .mcp.json .cursor .codex .gemini .qwen .opencode opencode.json
    opencode.jsonc .agents .windsurf .roo .kilocode .kiro .amazonq .continue .junie .trae .augment
    .factory .amp .pi .crush.json crush.json .aider.conf.yml .clinerules/hooks .github/hooks
    .github/copilot .github/mcp.json
"""
_HOOK_MANAGERS = """
    .husky .huskyrc* .githooks .git-hooks .pre-commit-config.y*ml prek.toml hk.pkl .overcommit.yml
    lefthook*.y*ml lefthook*.toml lefthook*.json* .lefthook* .config/lefthook* .lintstagedrc*
    lint-staged.config.* .simple-git-hooks.* .gitconfig .hg/hgrc .sl/config .jj/repo/config.toml
"""
AUTO_RUN = (_EDITORS + _SHELLS + _AGENTS + _HOOK_MANAGERS).split()
ENV_FILES = (".env", ".env.*", ".env-*", ".env_*", ".env~", "*.env", ".flaskenv", ".dev.vars")
# The parts of a git folder that run programs, or send git to other ones that do.
GIT_PARTS = ("hooks", "config", "config.worktree", "commondir", "rebase-merge/git-rebase-todo")
# Git takes any folder that has either pair of names for a git folder.
GIT_FOLDER_MARKS = ({"objects", "refs"}, {"HEAD", "commondir"})
# Packages ship such files by accident, and a package manager must be able to replace them.
DEPENDENCY_FOLDERS = frozenset({"node_modules", "site-packages"})

_EXAMPLE = re.compile(r"(^|[._-])(example|sample|template|tmpl|tpl|dist|defaults?|schema)([._-]|$)")
_SET_ASIDE = re.compile(r".*\.untrusted-[0-9a-f]{6}", re.DOTALL)
_GIT_PART_NAMES = [part.split("/") for part in GIT_PARTS]


def normalize_name(name: str) -> str:
    """Normalises a name. Some file systems ignore letter case, and trailing dots and spaces."""
    return name.casefold().rstrip(". ") or name


def normalize_path(path: str) -> str:
    return "/".join(map(normalize_name, path.split("/")))


def is_example(name: str) -> bool:
    return bool(_EXAMPLE.search(normalize_name(name)))


def aside_name(name: str, label: str = "untrusted") -> str:
    """A name to set a file aside under. No program looks for it, and it is never too long."""
    return f"{os.fsdecode(os.fsencode(name)[:200])}.{label}-{os.urandom(3).hex()}"


def is_set_aside(name: str) -> bool:
    return bool(_SET_ASIDE.fullmatch(name))


def git_folder_depth(
    names: Sequence[str], is_wanted: Callable[[int], object], unnamed: Collection[int] = ()
) -> int | None:
    """Finds the innermost git folder of a path that `is_wanted`, as its number of names.

    That is a `.git`, a folder at one of the `unnamed` depths, or `worktrees/NAME` or `modules/PATH`
    in a git folder. A room chooses the path, so it is read only once, from its end.
    """
    wanted: dict[int, int | None] = {}  # the first wanted depth, from each one down
    found: dict[int, int | None] = {}  # the answer, if there is a git folder at that depth
    for depth in reversed(range(len(names))):
        if is_wanted(depth):
            wanted[depth] = found[depth] = depth
        else:
            wanted[depth] = wanted.get(depth + 1)
            below = {"modules": wanted, "worktrees": found}.get(names[depth], {})
            found[depth] = below.get(depth + 2)
        if found[depth] is not None and (depth in unnamed or names[depth - 1 : depth] == [".git"]):
            return found[depth]
    return None


def git_part(path: str, unnamed: Collection[int] = ()) -> str | None:
    """The one of GIT_PARTS that the path is, or is in. `unnamed` is as for `git_folder_depth`."""
    names = normalize_path(path).split("/")
    if not (unnamed or ".git" in names) or names[-1].endswith(".sample"):
        return None

    def part_size(at: int) -> int:
        return next((len(p) for p in _GIT_PART_NAMES if names[at : at + len(p)] == p), 0)

    depth = git_folder_depth(names, part_size, unnamed)
    return None if depth is None else "/".join(path.split("/")[: depth + part_size(depth)])


def _expression(name: str) -> str:
    return re.escape(normalize_name(name)).replace(r"\*", "[^/]*").replace(r"\?", "[^/]")


class _Pattern:
    """A path whose names may hold `*` and `?`. A name of `**` stands for any number of folders."""

    def __init__(self, text: str) -> None:
        self.names = [name for name in text.split("/") if name not in ("", ".")]

    @cached_property
    def _expressions(self) -> list[re.Pattern[str] | None]:
        """A regular expression for each name, or None for `**`."""
        return [
            None if name == "**" else re.compile(_expression(name), re.DOTALL)
            for name in self.names
        ]

    def _advance(self, positions: set[int], name: str) -> set[int]:
        steps, reached = self._expressions, set()
        for position in positions:
            while position < len(steps) and steps[position] is None:
                reached |= {position, position + 1}
                position += 1
            if position < len(steps) and (step := steps[position]) and step.fullmatch(name):
                reached.add(position + 1)
        return reached

    def remaining(self, names: Sequence[str]) -> Iterator[set[int]]:
        """At each depth from 0, how many of the pattern's names can be left. 0 is a match."""
        for positions in accumulate(names, self._advance, initial={0}):
            yield {len(self.names) - position for position in positions}


def _remaining(patterns: Iterable[_Pattern], names: Sequence[str]) -> list[set[int]]:
    """Like `_Pattern.remaining`, for any of the patterns."""
    found: list[set[int]] = [set() for _ in range(len(names) + 1)]
    for pattern in patterns:
        for counts, more in zip(found, pattern.remaining(names), strict=True):
            counts |= more
    return found


def _any_of(names: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(_expression, names)) or "(?!)", re.DOTALL)


class PathSet:
    """Sandroom's defaults at any depth, with what the user added and took out.

    A pattern covers all that is below it, and the one that names the deeper path wins.
    """

    def __init__(self, defaults: Sequence[str], added: Sequence[str], removed: Sequence[str]):
        self._defaults = [_Pattern(text) for text in defaults]
        self._default_sizes = {len(pattern.names) for pattern in self._defaults}
        self._default_texts = defaults
        self._added = [_Pattern(text) for text in added]
        self._removed = [_Pattern(text) for text in removed]
        self._default_names = _any_of(pattern.names[-1] for pattern in self._defaults)
        self._added_names = _any_of(pattern.names[-1] for pattern in self._added if pattern.names)

    @cached_property
    def _default_paths(self) -> re.Pattern[str]:
        return _any_of(self._default_texts)

    @property
    def last_names(self) -> list[str]:
        return [pattern.names[-1] for pattern in (*self._defaults, *self._added) if pattern.names]

    def may_end_with(self, name: str) -> bool:
        """Whether a pattern could end in this name. It lets a walk skip most names quickly."""
        name = normalize_name(name)
        return bool(self._default_names.fullmatch(name) or self._added_names.fullmatch(name))

    def _is_default(self, names: Sequence[str], depth: int) -> bool:
        """Whether the path of the first `depth` names ends in one of the defaults."""
        ends = ("/".join(names[max(depth - size, 0) : depth]) for size in self._default_sizes)
        return not is_set_aside(names[depth - 1]) and any(map(self._default_paths.fullmatch, ends))

    def is_removed(self, path: str) -> bool:
        """Whether the user took out this path, or a folder above it."""
        names = normalize_path(path).split("/")
        return any(0 in counts for counts in _remaining(self._removed, names))

    def has_exception_below(self, path: str) -> bool:
        """Whether the user may have taken out something inside this folder."""
        return any(_remaining(self._removed, normalize_path(path).split("/"))[-1])

    def part(self, path: str, *, defaults: bool = True) -> str | None:
        """The outermost folder above the path that is in the set, or else the path itself if it is.

        Without `defaults`, only the user's own patterns count.
        """
        spelled = path.split("/")
        names = [normalize_name(name) for name in spelled]
        added, removed = _remaining(self._added, names), _remaining(self._removed, names)
        is_in, defaults = 0 in added[0], defaults and 0 not in removed[0]
        for depth, name in enumerate(names, 1):
            defaults = defaults and name not in DEPENDENCY_FOLDERS
            if 0 in removed[depth]:
                is_in = defaults = False
            elif 0 in added[depth]:
                is_in = not is_set_aside(name)
            elif defaults and self._default_names.fullmatch(name):
                is_in = is_in or self._is_default(names, depth)
            if is_in and not any(removed[depth]):
                return "/".join(spelled[:depth])
        return path if is_in else None


class NameSieve:
    """Picks the names that these patterns may match, many times faster than matching them.

    A pattern with wildcards is judged by its fixed start or end, so the sieve misses no match.
    """

    def __init__(self, patterns: Iterable[str]) -> None:
        parts = [re.split(r"[*?]", normalize_name(pattern)) for pattern in patterns]
        self._whole = frozenset(part[0] for part in parts if len(part) == 1)
        self._starts = tuple(part[0] for part in parts if len(part) > 1 and part[0])
        self._ends = tuple(part[-1] for part in parts if len(part) > 1 and not part[0])

    def pick(self, names: Iterable[str]) -> set[str]:
        whole, starts, ends = self._whole, self._starts, self._ends
        return {
            name
            for name in names
            if (plain := normalize_name(name)) in whole
            or plain.startswith(starts)
            or plain.endswith(ends)
        }


class Rules:
    """The defaults, with the patterns of `--protect`, `--unprotect`, `--hide` and `--show`."""

    def __init__(
        self,
        protect: Sequence[str] = (),
        unprotect: Sequence[str] = (),
        hide: Sequence[str] = (),
        show: Sequence[str] = (),
    ) -> None:
        self.protect, self.unprotect = list(protect), list(unprotect)
        self.hide, self.show = list(hide), list(show)
        self.protected = PathSet(AUTO_RUN, protect, unprotect)
        self.hidden = PathSet(ENV_FILES, hide, show)

    def protected_part(self, path: str, *, is_link: bool = False) -> str | None:
        """For a file or symlink that a room wrote: what must not arrive under its own name.

        That is the path, or a folder above it. Git's parts are known here only by their names.
        """
        if part := self.protected.part(path):
            return part
        if self.protected.is_removed(path):
            return None
        name = path.rpartition("/")[2]
        if normalize_name(name) == ".git" or (is_link and leads_to_auto_run(name)):
            return path
        return git_part(path)


_AUTO_RUN_PARENTS = frozenset(name for path in AUTO_RUN for name in path.split("/")[:-1]) - {"repo"}


def leads_to_auto_run(name: str) -> bool:
    """Whether a symlink of this name, such as `.github`, could bring a protected path with it."""
    return normalize_name(name) in _AUTO_RUN_PARENTS
