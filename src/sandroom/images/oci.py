"""Reads OCI's and Docker's platforms, manifests and configurations. No I/O."""

import hashlib
import platform
import re
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

from sandroom.api.errors import ImageError
from sandroom.api.images import MAX_BASE_LAYERS, HealthCheck, ImageConfig, Text

T = TypeVar("T")
MAX_DOCUMENT = 4 << 20
MAX_NESTING = 4
MANIFEST_TYPES = (
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
)
_ARCHITECTURE_ALIASES = {"x86_64": "amd64", "x86-64": "amd64", "aarch64": "arm64"}
_BASELINE_LEVELS = {"amd64": (1,), "arm64": (8,)}  # the variant that no variant stands for
Sha256 = Annotated[str, Meta(pattern=r"^sha256:[0-9a-f]{64}\Z")]


def _architecture(name: str) -> str:
    return _ARCHITECTURE_ALIASES.get(name.lower(), name.lower())


def this_architecture() -> str:
    return _architecture(platform.machine())


def is_native(wanted: str, architecture: str) -> bool:
    """Whether a platform, written as for Docker's --platform, is Linux on this architecture."""
    parts = [_architecture(part) for part in wanted.split("/")]
    return parts[:2] in (["linux"], [architecture], ["linux", architecture])


def hex_of(digest: str) -> str:
    return digest.removeprefix("sha256:")


class Platform(Struct):
    os: str = "linux"
    architecture: str = ""
    variant: str | None = None

    def __str__(self) -> str:
        return f"{self.os:.20}/{self.architecture:.20}"

    def runs_on(self, architecture: str) -> bool:
        return self.os == "linux" and _architecture(self.architecture) in ("", architecture)

    @property
    def level(self) -> tuple[int, ...]:
        """How new a processor it needs: (8, 2) for arm64/v8.2."""
        numbers = tuple(map(int, re.findall("[0-9]{1,4}", (self.variant or "")[:20])))
        return numbers or _BASELINE_LEVELS.get(_architecture(self.architecture), ())


class Descriptor(Struct):
    digest: Sha256
    size: Annotated[int, Meta(ge=0)]
    platform: Platform | None = None
    annotations: dict[str, str] | None = None

    @property
    def is_attestation(self) -> bool:
        """BuildKit and containerd list an image's provenance and signatures as other images."""
        annotations = self.annotations or {}
        is_from_buildkit = annotations.get("vnd.docker.reference.type") == "attestation-manifest"
        return is_from_buildkit or "io.containerd.manifest.subject" in annotations


class Manifest(Struct):
    """An image's manifest, or an index, which has `manifests` instead."""

    manifests: list[Descriptor] | None = None
    config: Descriptor | None = None
    layers: list[Descriptor] | None = None


_Int64 = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]


def _folded(fields: dict[str, Any]) -> dict[str, Any]:
    """Go reads a name in any case, so Docker runs an image that has `cmd` or `workingDir`."""
    return {name.lower(): value for name, value in fields.items() if value is not None}


def _folded_name(field: str) -> str:
    return field.replace("_", "")


class _HealthConfig(Struct, rename=_folded_name):
    """Docker's addition to the configuration. Its times are nanoseconds."""

    test: tuple[Text, ...] | None = None
    interval: _Int64 | None = None
    timeout: _Int64 | None = None
    start_period: _Int64 | None = None
    start_interval: _Int64 | None = None
    retries: _Int64 | None = None

    def converted(self) -> HealthCheck | None:
        names = ("interval", "timeout", "start_period", "start_interval")
        times = {name: max(getattr(self, name) or 0, 0) / 1e9 for name in names}
        retries = max(self.retries or 0, 0)
        return HealthCheck(test=self.test, retries=retries, **times) if self.test else None


class _RunConfig(Struct, rename=_folded_name):
    env: list[Text] | None = None
    user: Text | None = None
    working_dir: Text | None = None
    shell: tuple[Text, ...] | None = None
    entrypoint: tuple[Text, ...] | None = None
    cmd: tuple[Text, ...] | None = None
    on_build: tuple[Text, ...] | None = None
    healthcheck: _HealthConfig | None = None
    stop_signal: Text | None = None


class _RootFs(Struct):
    diff_ids: list[Sha256] | None = None


class _Configuration(Platform, kw_only=True):
    rootfs: _RootFs
    config: dict[str, Any] | None = None


def _damaged(what: str, error: Exception) -> ImageError:
    return ImageError(f"{what} is damaged, or not an image's: {str(error)[:200]}.")


def decode(data: bytes, kind: type[T], what: str, digest: str | None = None) -> T:
    """Decodes a JSON document, after checking its size and, if given, its digest."""
    if len(data) > MAX_DOCUMENT:
        raise ImageError(f"{what} is larger than 4 MiB.")
    if digest and hashlib.sha256(data).hexdigest() != hex_of(digest):
        raise ImageError(f"{what} is damaged: its hash does not match.")
    try:
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise _damaged(what, error) from None


def _wrong_platform(label: str, found: list[Platform], architecture: str) -> ImageError:
    names = ", ".join(sorted({str(p) for p in found if p.os != "unknown"})[:20]) or "no platform"
    return ImageError(
        f"{label} is for {names!r}, and rooms here are linux/{architecture}.",
        "Get the image for that platform.",
    )


def choose(entries: list[Descriptor], architecture: str, label: str) -> Descriptor:
    """Returns the entry of an index that runs on the most processors of this architecture.

    One that states no platform is the last choice.
    """
    images = [entry for entry in entries if not entry.is_attestation]
    native = [entry for entry in images if entry.platform and entry.platform.runs_on(architecture)]
    if native:
        return min(native, key=lambda entry: entry.platform.level if entry.platform else ())
    for entry in images:
        if not entry.platform:
            return entry
    raise _wrong_platform(label, [e.platform for e in entries if e.platform], architecture)


def config_of(manifest: Manifest, label: str) -> Descriptor:
    if not manifest.config:
        raise ImageError(f"{label} has no manifest in OCI's format, or in Docker's second one.")
    return manifest.config


def read_config(
    data: bytes, digest: str | None, layers: int, architecture: str, label: str
) -> tuple[ImageConfig, list[str]]:
    """Returns an image's configuration, and the SHA-256 of each uncompressed layer."""
    found = decode(data, _Configuration, f"The configuration of {label}", digest)
    if not found.runs_on(architecture):
        raise _wrong_platform(label, [found], architecture)
    digests = found.rootfs.diff_ids or []
    if len(digests) != layers:
        raise ImageError(f"{label} is damaged: it lists {layers} layers, and {len(digests)}.")
    if layers > MAX_BASE_LAYERS:
        raise ImageError(f"{label} has over {MAX_BASE_LAYERS} layers.", "Merge some of them.")
    fields = _folded(found.config or {})
    if isinstance(fields.get("healthcheck"), dict):
        fields["healthcheck"] = _folded(fields["healthcheck"])
    try:
        stated = msgspec.convert(fields, _RunConfig)
    except msgspec.ValidationError as error:
        raise _damaged(f"The configuration of {label}", error) from None
    variables = (text.partition("=") for text in stated.env or ())
    config = ImageConfig(
        env={name: value for name, equals, value in variables if name and equals},
        user=stated.user or "",
        workdir=stated.working_dir or "",
        shell=stated.shell or (),
        entrypoint=stated.entrypoint or (),
        cmd=stated.cmd or (),
        on_build=stated.on_build or (),
        healthcheck=stated.healthcheck.converted() if stated.healthcheck else None,
        stop_signal=stated.stop_signal or "",
    )
    return config, [hex_of(digest) for digest in digests]
