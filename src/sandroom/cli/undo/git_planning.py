"""How undo treats git's own files, which git rewrites all the time without changing their meaning.

Refs are compared by value, and an index by what it stages. Objects are only ever added. What
belongs to the repository's other work trees is left as it is.
"""

import os
import re
import stat
from pathlib import Path

from msgspec.structs import replace

from sandroom.cli.undo.entries import OUTSIDE, Entry, is_folder, same
from sandroom.cli.undo.plans import LATER, Plan
from sandroom.guards.git_files import Role, index_digest, packed_refs, split_git_path

_SHARED = re.compile(
    r"(objects|lfs|logs/refs|refs(?!/(bisect|worktree|rewritten))|reftable|worktrees|info|rr-cache"
    r"|hooks|config|packed-refs|shallow)(/.*)?",
    re.DOTALL,
)
_WORK_TREE = re.compile(r"((?:.*/)?\.git/(?:modules/.+/)?)worktrees/[^/]+/gitdir", re.DOTALL)
_REMOTES = "refs/remotes/"  # they say what a server has, so only the missing ones are put back
_LARGEST = 256 << 20  # of a file that is parsed


class GitPlanner:
    """Adds the changes to git's files to a plan. Call `add` for each path, and then `finish`."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._views = plan.before, plan.after, plan.now
        self._with_refs: set[str] = set()
        self._loose: dict[str, set[str]] = {}  # the names of each git folder's loose refs
        self._missing: list[str] = []  # objects that were lost after the step
        self._others: list[re.Pattern[str]] = []
        self._leave_other_work_trees()

    def _read(self, entry: Entry | None) -> bytes:
        is_parsed = entry and stat.S_ISREG(entry.mode) and entry.size <= _LARGEST
        return self._plan.store.read(entry) if is_parsed else b""

    def _texts(self, path: str) -> set[str]:
        return {os.fsdecode(self._read(files.get(path)).strip()) for files in self._views} - {""}

    def _branches(self, folder: str) -> set[str]:
        """The branches that a work tree has had checked out, or was rebasing."""
        names = ("HEAD", "rebase-merge/head-name", "rebase-apply/head-name")
        return {text.removeprefix("ref: ") for name in names for text in self._texts(folder + name)}

    def _leave_other_work_trees(self) -> None:
        """Another agent, or the user, may have been at work in one of them meanwhile."""
        plan, places = self._plan, self._plan.places
        paths = {path for files in self._views for path in files if path.endswith("/gitdir")}
        own: dict[str, set[str]] = {}  # the git folders of work trees, by their common folder
        others: dict[str, set[str]] = {}
        for match in filter(None, map(_WORK_TREE.fullmatch, paths)):
            common, folder = match[1], match[0].removesuffix("gitdir")
            # The room can have changed the file, so its first version counts.
            text = self._read(next(files[match[0]] for files in self._views if match[0] in files))
            pointer = Path(os.path.normpath(places.on_host(folder) / os.fsdecode(text.strip())))
            if common == f"{OUTSIDE}/" and places.project.is_relative_to(pointer.parent):
                own.setdefault(common, set()).add(folder)
                others.setdefault(common, set()).add(common)
                continue
            is_inside = any(places.name_of(pointer) in files for files in self._views)
            # One that the command made in the room's own /tmp has gone with the room.
            if not is_inside and (match[0] in plan.before or os.path.lexists(pointer)):
                others.setdefault(common, set()).add(folder)
        for common, folders in others.items():
            branches = {name for folder in folders for name in self._branches(folder)}
            branches -= {n for folder in own.get(common, [common]) for n in self._branches(folder)}
            parts = [f"(logs/)?{re.escape(name)}" for name in branches]
            parts += [f"{re.escape(f[len(common) : -1])}(/.*)?" for f in folders if f != common]
            if common in folders:  # the main work tree's files lie among the shared ones
                parts.append(f"(?!(?:{_SHARED.pattern})$).*")
            self._others.append(re.compile(f"{re.escape(common)}({'|'.join(parts)})", re.DOTALL))
            tables = f"{common}reftable/tables.list"
            if not same(plan.before.get(tables), plan.after.get(tables)):
                plan.conflict(tables, "also holds the refs of other work trees")

    def _is_others(self, path: str) -> bool:
        return any(pattern.fullmatch(path) for pattern in self._others)

    def _is_same_index(self, first: Entry | None, second: Entry | None) -> bool:
        if same(first, second):
            return True
        texts = self._read(first), self._read(second)
        if any(entry and not text for entry, text in zip((first, second), texts, strict=True)):
            return False
        return index_digest(texts[0]) == index_digest(texts[1])

    def add(self, path: str) -> None:
        plan = self._plan
        before, after, now = entries = [files.get(path) for files in self._views]
        if same(before, after) and same(after, now) and "refs" not in path:
            return
        folder, role = split_git_path(path)
        is_new_repository = f"{folder}HEAD" not in plan.before
        if is_new_repository and f"{folder}HEAD" not in plan.after and not (before or after):
            return  # the repository was made afterwards, or was ignored
        if role == Role.REF and not is_new_repository and not all(map(_is_no_file, entries)):
            self._loose.setdefault(folder, set()).add(path[len(folder) :])
            if not same(before, after):
                self._with_refs.add(folder)
        if self._is_others(path):
            return
        if any(map(is_folder, entries)) or not role:
            plan.revert(path, is_minor=all(map(_is_no_file, entries)))
        elif role == Role.INDEX:
            if is_new_repository and not before and self._is_same_index(after, now):
                plan.put(path, None)
            elif not (self._is_same_index(before, after) or self._is_same_index(before, now)):
                plan.put(path, before, None if self._is_same_index(after, now) else LATER)
        elif is_new_repository and not before:
            is_spare = role in (Role.NOTE, Role.OBJECT)
            plan.put(path, None, None if is_spare or same(after, now) else LATER)
        elif role == Role.REF or path == f"{folder}packed-refs":
            if not same(before, after):
                self._with_refs.add(folder)
        elif role == Role.OBJECT:
            if before and after and not now:
                self._missing.append(path)
            elif before and not same(before, after) and same(after, now):
                plan.put(path, before)
        elif role == Role.LOCK:
            if not before and same(after, now):  # the command's git was killed
                plan.put(path, None)
        elif role == Role.NOTE:
            if same(after, now) and not (now and path.startswith(f"{folder}logs/{_REMOTES}")):
                is_cut = before and "/logs/" in path and (not after or after.size < before.size)
                plan.revert(path, is_minor=not is_cut)
        else:
            plan.revert(path)

    def _values(self, folder: str) -> list[dict[str, bytes]]:
        """The refs before the step, after it, and now."""
        views = []
        for files in self._views:
            packed = packed_refs(self._read(files.get(f"{folder}packed-refs")))
            values = {os.fsdecode(name): value for name, value in packed.items()}
            for name in self._loose.get(folder, ()):
                if not _is_no_file(entry := files.get(folder + name)):
                    values[name] = self._read(entry).strip()
            views.append(values)
        return views

    def _plan_refs(self, folder: str) -> None:
        plan, (before, after, now) = self._plan, self._values(folder)
        wanted = dict(now)
        for name in before.keys() | after.keys():
            path, value = folder + name, before.get(name)
            is_remote = name.startswith(_REMOTES) and name in now
            if value in (after.get(name), now.get(name)) or is_remote or not _is_ref(name):
                continue
            if self._is_others(path) or plan.is_excluded(path):
                continue
            if now.get(name) != after.get(name):
                plan.conflict(path, LATER)
            wanted.pop(name, None)
            wanted |= {} if value is None else {name: value}
            plan.refs.append(path)
        self._write_refs(folder, before, wanted)
        head = f"{folder}HEAD"
        branch = os.fsdecode(self._read(plan.after.get(head)).strip()).removeprefix("ref: ")
        has_switched = not same(plan.after.get(head), plan.now.get(head))
        if has_switched and folder + branch in plan.refs:
            plan.put(head, plan.before[head], LATER)

    def _write_refs(self, folder: str, before: dict[str, bytes], wanted: dict[str, bytes]) -> None:
        """Plans the files that give the refs these values, as they were stored if that can be."""
        plan, path = self._plan, f"{folder}packed-refs"
        is_as_left = same(plan.after.get(path), plan.now.get(path)) and not plan.is_excluded(path)
        entry = (plan.before if is_as_left else plan.now).get(path)
        packed = {os.fsdecode(n): value for n, value in packed_refs(self._read(entry)).items()}
        if entry and (unwanted := {os.fsencode(name) for name in packed.keys() - wanted.keys()}):
            records = re.findall(rb".+\n?(?:\^.*\n?)?", self._read(entry))
            kept = [r for r in records if r.split(b"\n")[0].partition(b" ")[2] not in unwanted]
            entry = self._file(entry, b"".join(kept))
        plan.put(path, entry)
        for name in filter(_is_ref, wanted.keys() | self._loose.get(folder, set())):
            loose, value = plan.now.get(folder + name), wanted.get(name)
            old = plan.before.get(folder + name)
            if value == (packed.get(name) if _is_no_file(loose) else self._read(loose).strip()):
                continue
            if value is None and _is_no_file(loose):
                continue
            if value is None or (value == packed.get(name) and not old):
                plan.put(folder + name, None)
            elif old and not is_folder(old) and value == before.get(name):
                plan.put(folder + name, old)
            else:
                plan.put(folder + name, self._file(plan.before[f"{folder}HEAD"], value + b"\n"))

    def _file(self, like: Entry, data: bytes) -> Entry:
        mode = stat.S_IFREG | like.mode & 0o666
        return replace(like, mode=mode, size=len(data), content=self._plan.store.add(data))

    def finish(self) -> None:
        plan = self._plan
        for folder in self._with_refs:
            self._plan_refs(folder)
        changed = [path for path in plan.changes if split_git_path(path)[1]]
        for path in (*changed, *plan.refs):
            if f"{path}.lock" in plan.now and f"{path}.lock" not in plan.changes:
                plan.obstacle(path, "is locked by git")
        if changed:  # a later `git gc` may have pruned what the old refs and index need
            for path in self._missing:
                plan.put(path, plan.before[path])


def _is_ref(name: str) -> bool:
    """A name from packed-refs becomes a path, and the room can have written it."""
    names = name.split("/")
    return names[0] == "refs" and "\0" not in name and all(n and n[0] != "." for n in names)


def _is_no_file(entry: Entry | None) -> bool:
    return not entry or is_folder(entry)
