"""A local repository as a tar archive for an agent's room. The checkout itself is only read.

It holds the files as they are now, less those that git ignores, and the branch's recent history.
It holds nothing else of .git: the config, hooks and logs there can have tokens in them.
"""

import os
import shutil
import subprocess
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO
from urllib.parse import unquote, urlsplit

from sandroom.api.agents import RepositoryError
from sandroom.api.settings import printable
from sandroom.sdk.host_paths import StrPath, host_errors, host_path

_DEPTH = 100  # commits
_HISTORY = ("HEAD", "objects", "refs", "packed-refs", "shallow")
_CREDENTIAL_FILES = (
    ".git-credentials",
    ".netrc",
    ".env",
    ".env.*",
)  # left out unless they are tracked
_HINT = "Pass the folder of a repository, or its https:// URL."


def _git(folder: Path, *arguments: StrPath, may_fail: bool = False) -> str:
    # Inside a git hook, variables such as GIT_DIR would point git at another repository.
    env = {n: v for n, v in os.environ.items() if not n.startswith("GIT_") or "CONFIG" in n}
    env |= {"GIT_OPTIONAL_LOCKS": "0", "GIT_TERMINAL_PROMPT": "0", "LC_ALL": "C"}
    env["GIT_DEFAULT_REF_FORMAT"] = "files"  # the format that every version of git can read
    command = ["git", "-c", "core.fsmonitor=false", "-c", f"core.hooksPath={os.devnull}"]
    done = subprocess.run(
        [*command, *arguments], cwd=folder, env=env, stdin=subprocess.DEVNULL, capture_output=True
    )
    stderr = done.stderr.decode(errors="replace").strip()
    if done.returncode and not (may_fail and "not a git repository (or any" in stderr):
        raise RepositoryError(f"Cannot read {folder}: {printable(stderr[-600:])}", _HINT)
    return os.fsdecode(done.stdout)


def _files(folder: Path, *options: StrPath) -> Iterator[Path]:
    """Yields the files that git does not ignore, including those of submodules."""
    listing = ["ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    listing += [f"--exclude={name}" for name in _CREDENTIAL_FILES]
    for name in dict.fromkeys(_git(folder, *options, *listing).split("\0")[:-1]):
        path = folder / name
        if path.parent.resolve() != path.parent:  # a folder has become a symlink
            continue
        if path.is_symlink() or path.is_file():
            yield path
        elif (path / ".git").exists():
            yield from _files(path)


def _without_owner(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, "", ""
    return entry


def _folder_of(repo: StrPath) -> Path:
    if isinstance(repo, str) and repo.lower().startswith("file:"):
        repo = unquote(urlsplit(repo).path)
    folder = host_path(repo).expanduser().resolve()
    if repo == "" or not folder.is_dir():
        raise RepositoryError(f"There is no folder {os.fspath(repo)!r:.200}.", _HINT)
    if not shutil.which("git"):
        raise RepositoryError("Reading a local repository needs git.", "Install it, or pass a URL.")
    return folder


def _write(archive: tarfile.TarFile, folder: Path, ref: str | None, scratch: Path) -> None:
    rev_parse = _git(folder, "rev-parse", "--is-inside-work-tree", "--show-cdup", may_fail=True)
    in_work_tree, _, path_to_top = rev_parse.strip().partition("\n")
    if (
        path_to_top and in_work_tree == "true"
    ):  # `git apply` would pass over the diff's files in silence
        top = (folder / path_to_top).resolve()
        raise RepositoryError(
            f"{folder} is inside the repository at {top}.",
            "Pass that, and name the folder in the prompt.",
        )
    options: list[StrPath] = []
    if rev_parse:
        clone = ["clone", "-q", "--no-checkout", "--template=", "-oorigin", f"--depth={_DEPTH}"]
        _git(folder, *clone, folder.as_uri(), scratch)
        _git(scratch, "remote", "remove", "origin")
        if ref is not None:
            _git(scratch, "fetch", "-q", f"--depth={_DEPTH}", folder.as_uri(), ref)
        if ref is not None or in_work_tree != "true":
            folder = scratch  # the files come from a fresh checkout, not from the caller's
            _git(folder, "checkout", "-qf", "HEAD" if ref is None else "FETCH_HEAD")
        for path in (scratch / ".git" / name for name in _HISTORY):
            if path.exists():
                archive.add(path, f".git/{path.name}", filter=_without_owner)
    elif ref is not None:
        raise RepositoryError(f"{folder} is not a git repository.", "Leave ref out.")
    else:
        _git(scratch, "init", "-q", "--template=")
        options = ["--git-dir", scratch / ".git", "--work-tree", folder]
    for path in _files(folder, *options):
        archive.add(path, str(path.relative_to(folder)), recursive=False, filter=_without_owner)


def pack_checkout(repo: StrPath, ref: str | None, file: IO[bytes]) -> None:
    """Writes the archive to `file`, and blocks. With `ref`, it holds that commit's files."""
    with host_errors(), tempfile.TemporaryDirectory(prefix="sandroom-") as scratch:
        with tarfile.open(fileobj=file, mode="w", format=tarfile.GNU_FORMAT) as archive:
            _write(archive, _folder_of(repo), ref, Path(scratch).resolve())
        file.seek(0)
