"""Lists the files of a build context that a COPY, an ADD or a bind mount takes. It blocks."""

import os
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from sandroom.api.images import absolute
from sandroom.images.dockerfile.context import Context, IgnoreRules, covers, has_wildcard, leads_to
from sandroom.sdk.image import files


def _matching(
    context: Context, folder: Path, pattern: Sequence[str], excluded: IgnoreRules
) -> list[files.OnDisk]:
    """Lists what the pattern covers in the folder, and the folders that lead there."""
    top = os.path.join(os.path.realpath(folder), "")

    def is_passed_over(path: str) -> bool:
        name = path.removeprefix(top)
        if not leads_to(pattern, name.split("/")) or context.is_ignored(path):
            return True
        return excluded(name) and not excluded.has_exceptions

    items = files.items_at(folder, is_ignored=is_passed_over)
    names: set[str] = set()
    for item in reversed(items):  # a folder's contents come before it
        if item.name in names or (
            covers(pattern, item.name.split("/")) and not excluded(item.name)
        ):
            names |= {item.name, str(PurePosixPath(item.name).parent)}
    return [item for item in items if item.name in names]


def with_parents(context: Context, source: str, excluded: IgnoreRules) -> list[files.Item]:
    """Lists a source of COPY --parents. Names keep their folders, from `/./` on if it has that."""
    top, has_pivot, rest = source.partition("/./")
    if not has_pivot:
        top, rest = ".", source
    if not has_wildcard(source) and not os.path.islink(context.root / absolute(source)[1:]):
        context.find(source)  # which raises if it is missing
    pattern = (absolute(rest)[1:] or "*").split("/")
    folders = filter(Path.is_dir, context.find(top))
    return [item for folder in folders for item in _matching(context, folder, pattern, excluded)]


def listed(
    context: Context, source: str, excluded: IgnoreRules, *, unpacks: bool = False
) -> tuple[list[files.Item], bool]:
    """Also returns whether the target has to be a folder."""
    items: list[files.Item] = []
    is_folder = False
    for path in context.find(source):
        if path.is_dir():
            if excluded.is_empty:  # as it mostly is, and matching each name takes time
                items += files.items_at(path, is_ignored=context.is_ignored)
            else:
                items += _matching(context, path, ["*"], excluded)
            is_folder = True
        elif excluded(path.name):
            continue
        elif unpacks and path.is_file() and files.is_archive(path):
            items.append(files.Unpacked(files.on_disk("", path)))
            is_folder = True
        else:
            items += files.items_at(path)
    return items, is_folder
