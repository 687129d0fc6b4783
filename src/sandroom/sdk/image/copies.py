"""Translates what brings files into a stage of a Dockerfile: COPY, ADD and RUN's mounts."""

import posixpath
import re
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any

from sandroom.api import images as model
from sandroom.api.images import AnyStep
from sandroom.api.specs import Network
from sandroom.images.dockerfile import modes, syntax, words
from sandroom.images.dockerfile.context import Context, IgnoreRules
from sandroom.images.dockerfile.mounts import RunMount, parse_mount
from sandroom.images.dockerfile.syntax import Instruction
from sandroom.images.dockerfile.words import Malformed
from sandroom.sdk.image import context_files, downloads, files
from sandroom.sdk.image.session import BuildSession


def _with_mode(item: files.Item, symbolic: str) -> files.Item:
    if isinstance(item, files.Unpacked):
        raise Malformed("--chmod takes an octal mode for an archive", "Write --chmod=755.")
    return item._replace(mode=modes.changed(item.mode, symbolic))


@dataclass
class Copies:
    """One instruction, with the state of its stage at that line."""

    instruction: Instruction
    label: str
    cwd: str
    variables: Mapping[str, str]
    escape: str
    session: BuildSession
    context: Context
    network: Network
    find_image: Callable[[str], Awaitable[str]]  # from a stage's or an image's name to its id

    def _expand(self, text: str) -> str:
        return words.expand(text, self.variables, self.escape)

    async def _upload(self, items: list[files.Item]) -> str:
        label = f"A source of line {self.instruction.line}"
        blob = await self.session.link.offload(files.pack, label, items)
        self.session.offer([blob])
        return blob.digest

    async def mounts(self, user: str) -> list[model.AnyMount]:
        """Gives what a RUN has only while it runs."""
        mounts: list[model.AnyMount] = []
        for text in filter(None, self.instruction.flags.get("mount", "").split("\n")):
            if not (mount := parse_mount(text, self._expand)):
                continue
            target = model.absolute(posixpath.join(self.cwd, mount.target))
            if target == "/":
                raise Malformed("nothing can be mounted at /", "Pick another target.")
            if mount.type == "cache":
                name, owner = mount.id or target, mount.owner or user
                mounts.append(model.Cache(id=name, target=target, owner=owner, mode=mount.mode))
            else:
                mounts.append(await self._mount(mount, target))
        if len(mounts) > model.MAX_RUN_MOUNTS:
            raise Malformed(f"a RUN has at most {model.MAX_RUN_MOUNTS} mounts", "Bind a folder.")
        return mounts

    async def _mount(self, mount: RunMount, target: str) -> model.AnyCopy:
        if mount.image:
            image = await self.find_image(mount.image)
            return model.CopyFrom(image=image, sources=(mount.source,), target=target)
        items: list[files.Item] = [files.empty_folder(mount.mode)]
        if mount.type == "bind":
            items, is_folder = await self.session.link.offload(
                context_files.listed, self.context, mount.source, IgnoreRules("")
            )
            if not (items or is_folder):
                raise self.context.not_found(mount.source)
            target += "/" if is_folder else ""
        return model.Copy(upload=await self._upload(items), target=target)

    async def steps(self) -> list[AnyStep]:
        """Gives no step if nothing matches, which is how a Dockerfile copies an optional file."""
        arguments = self.instruction.as_list or syntax.split_arguments(
            self.instruction.text, self.escape
        )
        *sources, target = arguments
        if not sources:
            raise Malformed(f"{self.instruction.name.upper()} needs a source and a target")
        flags = {name: self._expand(value) for name, value in self.instruction.flags.items()}
        placement: dict[str, Any] = {
            "label": self.label,
            "target": posixpath.join(self.cwd, self._path(target)),
            "owner": flags.get("chown") or None,
        }
        has_parents = flags.get("parents") == "true"
        if (
            self.instruction.name == "copy"
            and flags.keys() & {"chown", "chmod"}
            and not has_parents
        ):
            placement["updates_folders"] = True
        if re.fullmatch("0?[0-7]{1,4}", flags.get("chmod", "")):
            placement["mode"] = int(flags.pop("chmod"), 8)
        if "chmod" in flags and ("from" in flags or not modes.is_symbolic(flags["chmod"])):
            cause = "--chmod takes an octal mode, or without --from one such as u+x"
            raise Malformed(cause, "Write --chmod=755.")
        if "from" in flags:
            if has_parents or "exclude" in flags:
                cause = "--parents and --exclude are not supported with --from"
                raise Malformed(cause, "Use RUN --mount=from=STAGE,target=PATH and cp.")
            paths = tuple(self._path(source) for source in sources)
            image = await self.find_image(flags["from"])
            return [model.CopyFrom(image=image, sources=paths, **placement)]
        urls = [s for s in sources if downloads.is_remote(self._path(s))]
        if urls and self.instruction.name == "copy":
            raise Malformed("COPY takes no URL", "Use ADD.")
        if "checksum" in flags and (len(sources) > 1 or not urls):
            raise Malformed("--checksum needs a single source, which is a URL")
        remote = set(urls)
        local = [source for source in sources if source not in remote]
        items, is_folder = await self.session.link.offload(self._list_sources, local, flags)
        if is_folder or (urls and len(sources) > 1):
            placement["target"] += "/"
        steps = [await self._download(url, flags, placement) for url in urls]
        if items or is_folder:
            steps.append(model.Copy(upload=await self._upload(items), **placement))
        return steps

    async def _download(
        self, word: str, flags: dict[str, str], placement: dict[str, Any]
    ) -> AnyStep:
        if flags.get("unpack") == "true":
            raise Malformed("--unpack is not supported for a URL", "Unpack it with RUN.")
        url, checksum = self._path(word), flags.get("checksum", "")
        found = downloads.download(url, checksum, self.network, placement["label"])
        image = await self.session.build(model.HOST, [found.step])
        mode = placement.get("mode", downloads.MODE)
        if "chmod" in flags:
            mode = modes.changed(mode, flags["chmod"])
        stated: dict[str, Any] = placement | {"owner": placement["owner"] or "0", "mode": mode}
        return model.CopyFrom(image=image.id, sources=(found.source,), **stated)

    def _path(self, word: str) -> str:
        if self.instruction.as_list is None:
            return self._expand(word)
        return words.expand_document(word, self.variables)

    def _list_sources(
        self, sources: list[str], flags: dict[str, str]
    ) -> tuple[list[files.Item], bool]:
        """Lists the sources of a COPY or ADD, and returns whether the target has to be a folder."""
        context, documents = self.context, {d.name: d for d in self.instruction.heredocs}
        excluded = IgnoreRules(flags.get("exclude", ""))
        unpacks = self.instruction.name == "add" and flags.get("unpack") != "false"
        items: list[files.Item] = []
        is_folder = False
        for source in sources:
            if document := documents.get(syntax.heredoc_name(source) or ""):
                text = document.text
                if document.expands:
                    text = words.expand_document(text, self.variables)
                items.append(files.Inline(document.name, text.encode()))
            elif flags.get("parents") == "true":
                path = self._path(source)
                items += context_files.with_parents(context, path, excluded)
                is_folder = True
            else:
                path = self._path(source)
                found, has_folder = context_files.listed(context, path, excluded, unpacks=unpacks)
                items += found
                is_folder |= has_folder
        if "chmod" in flags:
            items = [_with_mode(item, flags["chmod"]) for item in items]
        return items, is_folder
