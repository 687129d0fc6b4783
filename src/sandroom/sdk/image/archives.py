"""Reads an OCI layout, or an archive of one or from `docker save`. Nothing is unpacked here."""

import functools
import gzip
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
from sandroom.images import oci
from sandroom.images.oci import Descriptor, Manifest
from sandroom.sdk.host_paths import host_errors
from sandroom.sdk.image.files import DAMAGED, on_disk
from sandroom.sdk.transport.uploads import Parcel, pieces

_NAMES = ("io.containerd.image.name", "org.opencontainers.image.ref.name")
_MAX_MEMBERS = 10_000
_COMPRESSED = (b"\x1f\x8b", b"\x28\xb5\x2f\xfd")


class _Saved(Struct, rename="pascal"):
    config: str
    layers: list[str] | None = None
    repo_tags: list[str] | None = None


class Found(NamedTuple):
    request: ImportImage
    parcels: list[Parcel]
    name: str  # its own, if it has one


class _Store:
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
        except (*DAMAGED, gzip.BadGzipFile):
            raise self.damaged("is damaged, or is not a tar archive") from None

    def _member(self, name: str) -> tarfile.TarInfo | None:
        """`docker save` links a layer that it holds twice."""
        assert self._members is not None
        found = self._members.get(posixpath.normpath(name))
        if found and (found.issym() or found.islnk()):
            start = posixpath.dirname(found.name) * found.issym()
            found = self._members.get(posixpath.normpath(posixpath.join(start, found.linkname)))
        return found if found and found.isreg() else None

    def size(self, name: str) -> int | None:
        """None if there is no such file."""
        if self._members is not None:
            return member.size if (member := self._member(name)) else None
        if "\0" in name or not (file := (self.path / name).resolve()).is_relative_to(
            self.path.resolve()
        ):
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

    def start(self, name: str, size: int = oci.MAX_DOCUMENT + 1) -> bytes:
        with self._open(name) as file:
            return file.read(size)

    def parcel(self, name: str, digest: str | None) -> Parcel:
        def read() -> Iterator[bytes]:
            with self._open(name) as file:
                yield from pieces(file)

        label = f"The layer {name!r:.90} of {self.path.name}"
        if (size := self.size(name)) is None:
            raise self.damaged(f"lacks {name!r:.200}")
        return Parcel(label, digest, size, read) if digest else Parcel.of(label, read)


def _blob(entry: Descriptor) -> str:
    return f"blobs/sha256/{oci.hex_of(entry.digest)}"


def _pick(store: _Store, names: list[list[str]], tag: str | None) -> list[int]:
    """The numbers of the entries that are the wanted image. They may differ by platform."""
    known = ", ".join(repr(each[0][:100]) for each in names[:20] if each) or "none"
    if tag is None and len({tuple(each) for each in names}) > 1:
        raise InvalidRequestError(
            f"{store.path.name} holds several images: {known}.", "Choose one with tag= or --tag."
        )
    endings = (f"/{tag}", f":{tag}", f"/{tag}:latest")
    chosen = [
        number
        for number, each in enumerate(names)
        if tag is None or any(f"/{name}".endswith(endings) for name in each)
    ]
    if len({tuple(names[number]) for number in chosen}) != 1:
        what = f"no single image {tag!r:.100}" if tag else "no image"
        raise InvalidRequestError(f"{store.path.name} holds {what}.", f"It has: {known}.")
    return chosen


def _from_layout(store: _Store, tag: str | None, architecture: str) -> Found:
    label = store.path.name
    entries = (
        oci.decode(store.start("index.json"), Manifest, f"The index of {label}").manifests or []
    )
    names = [
        [(e.annotations or {})[k] for k in _NAMES if k in (e.annotations or {})] for e in entries
    ]
    chosen = _pick(store, names, tag)
    manifest = Manifest(manifests=[entries[number] for number in chosen])
    for _ in range(oci.MAX_NESTING):
        if manifest.manifests is not None:
            entry = oci.choose(manifest.manifests, architecture, label)
            data = store.start(_blob(entry))
            manifest = oci.decode(data, Manifest, f"The manifest of {label}", entry.digest)
    entry, layers = oci.config_of(manifest, label), manifest.layers or []
    data = store.start(_blob(entry))
    config, digests = oci.read_config(data, entry.digest, len(layers), architecture, label)
    parcels = [store.parcel(_blob(layer), oci.hex_of(layer.digest)) for layer in layers]
    return _found(config, digests, parcels, names[chosen[0]])


def _from_saved(store: _Store, tag: str | None, architecture: str) -> Found:
    label = store.path.name
    saved = oci.decode(store.start("manifest.json"), list[_Saved], f"The manifest of {label}")
    image = saved[_pick(store, [each.repo_tags or [] for each in saved], tag)[0]]
    named, layers = re.search("[0-9a-f]{64}", image.config), image.layers or []
    data = store.start(image.config)
    config, digests = oci.read_config(data, named and named[0], len(layers), architecture, label)
    parcels = [
        store.parcel(name, None if store.start(name, 4).startswith(_COMPRESSED) else digest)
        for name, digest in zip(layers, digests, strict=True)
    ]
    return _found(config, digests, parcels, image.repo_tags or [])


def _found(
    config: ImageConfig, digests: list[str], parcels: list[Parcel], names: list[str]
) -> Found:
    layers = tuple(Layer(p.digest, digest) for p, digest in zip(parcels, digests, strict=True))
    # A bare tag, such as "v1", does not say what the image is.
    name = next((image_name(name) for name in names if ":" in name or "/" in name), "")
    name = re.sub(r"^[^/]+/library/(?=[^/]+$)", "", name)  # as a FROM line would have it
    return Found(ImportImage(layers=layers, config=config), parcels, name)


def _read(path: Path, tag: str | None, architecture: str, _version: object = None) -> Found:
    store = _Store(path)
    if store.size("index.json") is not None:
        return _from_layout(store, tag, architecture)
    if store.size("manifest.json") is not None:
        return _from_saved(store, tag, architecture)
    raise store.damaged("is not an image: it has no index.json or manifest.json")


_read_unless_known = functools.lru_cache(maxsize=32)(_read)


def read_image(path: Path, tag: str | None, architecture: str) -> Found:
    """Blocks. Listing a compressed archive means reading all of it, so that is done once."""
    with host_errors():
        if path.is_dir():
            return _read(path, tag, architecture)
        return _read_unless_known(path, tag, architecture, on_disk("", path))
