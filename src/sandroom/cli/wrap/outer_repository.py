"""Works out what git needs from outside the project: its folders, and the rest of the work tree."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from sandroom.api.settings import Settings
from sandroom.api.specs import MAX_MOUNTS
from sandroom.guards.git_folders import (
    Repository,
    belongs_to_work_tree,
    enclosing_repository,
    tracked_files,
)
from sandroom.guards.rules import Rules, is_example


@dataclass
class OuterRepository:
    """The parts of the project's repository that lie outside the project."""

    git_folders: list[Path] = field(default_factory=list)
    # If the project is a subfolder, git would take the files that it cannot see for deleted.
    work_tree: Path | None = None
    untracked: list[Path] = field(default_factory=list)  # in the rest of the work tree
    env_files: list[Path] = field(default_factory=list)  # the tracked ones there
    refusal: str | None = None  # why git gets none of it


def _scan_work_tree(outer: OuterRepository, repository: Repository, project: Path) -> None:
    """Lists the untracked paths and env files in the rest of the work tree, to be hidden."""
    top, tracked, rules = repository.work_tree, tracked_files(repository), Rules()
    folders = {str(folder) for folder in project.relative_to(top).parents}
    for name in {name.rpartition("/")[0] for name in tracked}:
        while name and name not in folders:
            folders.add(name)
            name = name.rpartition("/")[0]
    skipped = {str(project), str(top / ".git"), str(repository.common)}
    pending = [""]
    while pending:
        prefix = pending.pop()
        for entry in list(os.scandir(os.path.join(top, prefix))):
            name = prefix + entry.name
            if entry.path in skipped or entry.is_symlink():
                continue
            if name in folders and entry.is_dir():
                pending.append(f"{name}/")
            elif name not in tracked or entry.is_dir():
                outer.untracked.append(Path(entry.path))
            elif rules.hidden.may_end_with(entry.name) and not is_example(entry.name):
                outer.env_files.append(Path(entry.path))
    # Each mask is a mount, and these folders are many. One holds nothing new if its sources show.
    with_own_code = {path.parent for path in outer.untracked if path.suffix == ".py"}
    outer.untracked = [
        path
        for path in outer.untracked
        if path.name != "__pycache__" or path.parent in with_own_code
    ]


def _refusal(repository: Repository, hide: list[str]) -> str | None:
    """Why the room must not be shown this repository, if there is a reason."""
    private = (Path.home().resolve(), Path(Settings.from_environment().home).resolve())
    if any(path.is_relative_to(folder) for path in private for folder in repository):
        return "it holds your home folder or SANDROOM_HOME"
    if any(folder.stat().st_uid != repository.work_tree.stat().st_uid for folder in repository):
        return "it belongs to another user"
    if not belongs_to_work_tree(repository):
        return (
            "it may serve another work tree; if it is this project's, run `git worktree repair`, "
            "or set its core.worktree"
        )
    if {str(repository.common), str(repository.work_tree / ".git")}.intersection(hide):
        return "--hide names it"
    return None


def outer_repository(project: Path, hide: list[str]) -> OuterRepository:
    """`hide` holds the paths of `--hide`, which can name the repository itself."""
    repository, outer = enclosing_repository(project), OuterRepository()
    if not repository or all(folder.is_relative_to(project) for folder in repository):
        return outer
    if project.is_relative_to(repository.common):
        return outer
    try:
        reason = _refusal(repository, hide)
        if not reason and repository.work_tree != project:
            outer.work_tree = repository.work_tree
            _scan_work_tree(outer, repository, project)
    except OSError as error:
        reason = f"{error.filename} cannot be read"
    if len(outer.untracked) > MAX_MOUNTS // 2:
        reason = f"it has too many untracked paths to hide; try --project {repository.work_tree}"
    if reason:
        return OuterRepository(refusal=f"git cannot see {repository.common}, because {reason}")
    if not repository.common.is_relative_to(project):
        outer.git_folders.append(repository.common)
    return outer
