"""Reads an OCI layout, or an archive of one or from `docker save`. Nothing is unpacked here."""

import functools
import posixpath
import re
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple

from msgspec import Struct

from sandroom.api.errors import ImageError, InvalidRequestError
from sandroom.api.images import ImageConfig, image_name
from sandroom.api.operations.images import ImportImage, Layer
from sandroom.images import compression, oci
from sandroom.images.oci import Descriptor, Manifest
from sandroom.sdk.host_paths import host_errors
from sandroom.sdk.image.files import DAMAGED, on_disk
from sandroom.sdk.transport.uploads import Blob, pieces

_NAME_ANNOTATIONS = ("io.containerd.image.name", "org.opencontainers.image.ref.name")
_MAX_MEMBERS = 10_000


class _DockerSaveEntry(Struct, rename="pascal"):
    """One image in the manifest.json that `docker save` writes."""

    config: str
    layers: list[str] | None = None
    repo_tags: list[str] | None = None


class ArchivedImage(NamedTuple):
    request: ImportImage
    blobs: list[Blob]
    name: str  # the name that the archive gives the image, or ""


class _Source:
    """The files of a folder or of an archive, by name."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._members: dict[str, tarfile.TarInfo] | None = None
        if not path.is_dir():
            with self._reading(), tarfile.open(path) as archive:
                self._members = {}
                for count, member in enumerate(archive):
                    if count > _MAX_MEMBERS or member.size < 0:
                        raise tarfile.ReadError
                    self._members[posixpath.normpath(member.name)] = member

    def damaged(self, cause: str) -> ImageError:
        return ImageError(
            f"{self.path.name} {cause}.",
            "Pass an OCI layout's folder, or a tar archive from `docker save` or skopeo.",
        )

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except DAMAGED:
            raise self.damaged("is damaged, or is not a tar archive") from None

    def _member(self, name: str) -> tarfile.TarInfo | None:
        """Finds a regular file.

        It follows one link, which `docker save` uses for a repeated layer.
        """
        assert self._members is not None
        found = self._members.get(posixpath.normpath(name))
        if found and (found.issym() or found.islnk()):
            folder = posixpath.dirname(found.name) if found.issym() else ""
            found = self._members.get(posixpath.normpath(posixpath.join(folder, found.linkname)))
        return found if found and found.isreg() else None

    def size(self, name: str) -> int | None:
        """Returns the size of a file, or None if there is no such file."""
        if self._members is not None:
            return member.size if (member := self._member(name)) else None
        file = None if "\0" in name else (self.path / name).resolve()
        if not file or not file.is_relative_to(self.path.resolve()):
            raise self.damaged(f"has an entry that points outside its root: {name!r:.200}")
        return file.stat().st_size if file.is_file() else None

    @contextmanager
    def _open(self, name: str) -> Iterator[IO[bytes]]:
        if self.size(name) is None:
            raise self.damaged(f"lacks {name!r:.200}")
        if self._members is None:
            with (self.path / name).open("rb") as file:
                yield file
            return
        with self._reading(), tarfile.open(self.path) as archive:
            content = archive.extractfile(self._member(name) or name)
            assert content
            yield content

    def read_start(self, name: str, size: int = oci.MAX_DOCUMENT + 1) -> bytes:
        with self._open(name) as file:
            return file.read(size)

    def blob(self, name: str, digest: str | None) -> Blob:
        def read() -> Iterator[bytes]:
            with self._open(name) as file:
                yield from pieces(file)

        label = f"The layer {name!r:.90} of {self.path.name}"
        if (size := self.size(name)) is None:
            raise self.damaged(f"lacks {name!r:.200}")
        return Blob(label, digest, size, read) if digest else Blob.of(label, read)


def _blob_path(entry: Descriptor) -> str:
    return f"blobs/sha256/{oci.hex_of(entry.digest)}"


def _names_of(entry: Descriptor) -> list[str]:
    annotations = entry.annotations or {}
    return [annotations[key] for key in _NAME_ANNOTATIONS if key in annotations]


def _pick(source: _Source, names: list[list[str]], tag: str | None) -> list[int]:
    """Returns the indexes of the entries for the wanted image. There may be one per platform."""
    known = ", ".join(repr(each[0][:100]) for each in names[:20] if each) or "none"
    if tag is None and len({tuple(each) for each in names}) > 1:
        raise InvalidRequestError(
            f"{source.path.name} holds several images: {known}.", "Choose one with tag= or --tag."
        )
    endings = (f"/{tag}", f":{tag}", f"/{tag}:latest")
    chosen = [
        number
        for number, each in enumerate(names)
        if tag is None or any(f"/{name}".endswith(endings) for name in each)
    ]
    if len({tuple(names[number]) for number in chosen}) != 1:
        what = f"no single image {tag!r:.100}" if tag else "no image"
        raise InvalidRequestError(f"{source.path.name} holds {what}.", f"It has: {known}.")
    return chosen


def _listed_images(source: _Source) -> list[Descriptor]:
    what = f"The index of {source.path.name}"
    index = oci.decode(source.read_start("index.json"), Manifest, what)
    return [entry for entry in index.manifests or () if not entry.is_attestation]


def _from_layout(
    source: _Source, entries: list[Descriptor], tag: str | None, architecture: str
) -> ArchivedImage:
    label = source.path.name
    if tag is None and len({entry.digest for entry in entries}) == 1:
        entries = entries[:1]  # it is one image, which is listed for each of its tags
    names = [_names_of(entry) for entry in entries]
    chosen = _pick(source, names, tag)
    manifest = Manifest(manifests=[entries[number] for number in chosen])
    for _ in range(oci.MAX_NESTING):
        if manifest.manifests is not None:
            entry = oci.choose(manifest.manifests, architecture, label)
            data = source.read_start(_blob_path(entry))
            manifest = oci.decode(data, Manifest, f"The manifest of {label}", entry.digest)
    entry, layers = oci.config_of(manifest, label), manifest.layers or []
    data = source.read_start(_blob_path(entry))
    config, digests = oci.read_config(data, entry.digest, len(layers), architecture, label)
    blobs = [source.blob(_blob_path(layer), oci.hex_of(layer.digest)) for layer in layers]
    return _archived_image(config, digests, blobs, names[chosen[0]])


def _from_docker_save(source: _Source, tag: str | None, architecture: str) -> ArchivedImage:
    label = source.path.name
    saved = oci.decode(
        source.read_start("manifest.json"), list[_DockerSaveEntry], f"The manifest of {label}"
    )
    image = saved[_pick(source, [each.repo_tags or [] for each in saved], tag)[0]]
    layers = image.layers or []
    in_file_name = re.search("[0-9a-f]{64}", image.config)
    config_digest = in_file_name[0] if in_file_name else None
    data = source.read_start(image.config)
    config, digests = oci.read_config(data, config_digest, len(layers), architecture, label)
    blobs = []
    for name, digest in zip(layers, digests, strict=True):
        # The config has the digests of uncompressed layers, so a compressed one must be hashed.
        is_compressed = compression.is_compressed(source.read_start(name, 4))
        blobs.append(source.blob(name, None if is_compressed else digest))
    return _archived_image(config, digests, blobs, image.repo_tags or [])


def _archived_image(
    config: ImageConfig, digests: list[str], blobs: list[Blob], names: list[str]
) -> ArchivedImage:
    layers = tuple(Layer(p.digest, digest) for p, digest in zip(blobs, digests, strict=True))
    # A bare tag, such as "v1", does not say what the image is.
    name = next((image_name(name) for name in names if ":" in name or "/" in name), "")
    name = re.sub(r"^[^/]+/library/(?=[^/]+$)", "", name)  # as a FROM line would have it
    return ArchivedImage(ImportImage(layers=layers, config=config), blobs, name)


def _read(path: Path, tag: str | None, architecture: str, _version: object = None) -> ArchivedImage:
    """Reads either format. `_version` only serves as part of the key in `_read_cached`."""
    source = _Source(path)
    is_from_docker = source.size("manifest.json") is not None
    if source.size("index.json") is not None:
        entries = _listed_images(source)
        if entries or not is_from_docker:  # Docker 25.0 leaves an image with no tag out of it
            return _from_layout(source, entries, tag, architecture)
    if is_from_docker:
        return _from_docker_save(source, tag, architecture)
    raise source.damaged("is not an image: it has no index.json or manifest.json")


_read_cached = functools.lru_cache(maxsize=32)(_read)


def read_image(path: Path, tag: str | None, architecture: str) -> ArchivedImage:
    """Reads an image's metadata, and blocks.

    The result for an archive is cached, because listing a compressed one means reading all of it.
    """
    with host_errors():
        if path.is_dir():
            return _read(path, tag, architecture)
        return _read_cached(path, tag, architecture, on_disk("", path))
