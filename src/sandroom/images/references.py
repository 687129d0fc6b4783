"""Reads the names of images in registries, by Docker's rules. No I/O."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from sandroom.api.errors import InvalidRequestError
from sandroom.api.rules import normalise_host, split_authority

DOCKER_HUB = "registry-1.docker.io"  # the host that serves its API
HUB_ALIASES = ("index.docker.io", "docker.io")  # which mean the same as naming no registry
_OFFICIAL = "library/"  # where Docker keeps the images that it curates
_MAX_REPOSITORY = 255
_PART = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_NAME_TAG_DIGEST = re.compile(
    rf"({_PART}(?:/{_PART})*)(?::(\w[\w.-]{{0,127}}))?(?:@(sha256:[0-9a-f]{{64}}))?", re.ASCII
)
_DOCKER_IMAGE_ID = re.compile(r"(?:sha256:)?[0-9a-f]{64}")


class Reference(NamedTuple):
    registry: str  # HOST[:PORT], or empty if it names none
    repository: str
    version: str  # a tag or a digest

    def __str__(self) -> str:
        mark = "@" if self.is_pinned else ":"
        return f"{self.registry}/{self.repository}{mark}{self.version}".lstrip("/")

    @property
    def is_pinned(self) -> bool:
        return ":" in self.version

    @property
    def uses_default_registry(self) -> bool:
        return self.registry in ("", *HUB_ALIASES)

    @property
    def hub_repository(self) -> str:
        return self.repository if "/" in self.repository else _OFFICIAL + self.repository


def parse_reference(text: str) -> Reference:
    registry, slash, rest = text.partition("/")
    if not (slash and (re.search("[.:]", registry) or registry.lower() == "localhost")):
        registry, rest = "", text
    try:
        if len(text) > 768 or not (match := _NAME_TAG_DIGEST.fullmatch(rest)):
            raise ValueError
        if len(match[1]) > _MAX_REPOSITORY or _DOCKER_IMAGE_ID.fullmatch(text):
            raise ValueError
        if registry:
            host, port = split_authority(registry)
            normalise_host(host)  # these two raise ValueError if their part is malformed
            int(port or 0)
    except ValueError:
        shown = text.rpartition("@")[2] if "@" in registry else text  # never show a login
        raise InvalidRequestError(
            f"{shown!r:.120} is not an image reference.",
            "Write [REGISTRY/]NAME[:TAG][@sha256:DIGEST], with a name in lower case and no login.",
        ) from None
    return Reference(registry.lower(), match[1], match[3] or match[2] or "latest")


def is_official(name: str) -> bool:
    """Whether it names one of the images that Docker curates, which no stranger can publish."""
    try:
        reference = parse_reference(name)
    except InvalidRequestError:
        return False
    is_on_hub = reference.uses_default_registry or reference.registry == DOCKER_HUB
    return is_on_hub and reference.hub_repository.startswith(_OFFICIAL)


def _moved(reference: Reference, place: str, variable: str) -> Reference:
    """Gives a reference of Docker Hub's at the HOST[:PORT][/PREFIX] that a variable names."""
    place = re.sub(r"^https?://", "", place).strip("/")
    try:
        moved = parse_reference(f"{place}/{reference.hub_repository}")
    except InvalidRequestError:
        moved = None
    if not (moved and moved.registry):
        raise InvalidRequestError(
            f"{variable} names {place.rpartition('@')[2]!r:.120}, which is not a host.",
            "Write HOST[:PORT][/PREFIX], with no login.",
        )
    registry = DOCKER_HUB if moved.registry in HUB_ALIASES else moved.registry
    return Reference(registry, moved.repository, reference.version)


def full_reference(text: str, default_registry: str) -> Reference:
    """Says where an image is pulled from. A `default_registry` takes the place of Docker Hub.

    The result names the host that serves it, and so means the same when it is read again.
    """
    reference = parse_reference(text)
    if reference.uses_default_registry:
        return _moved(reference, default_registry or DOCKER_HUB, "SANDROOM_REGISTRY")
    if reference.registry == DOCKER_HUB:
        return reference._replace(repository=reference.hub_repository)
    return reference


def at_mirrors(reference: Reference, mirrors: str) -> list[Reference]:
    """Gives a full reference at each mirror of a list. As in Docker, only Docker Hub has any."""
    places = mirrors.replace(",", " ").split() if reference.registry == DOCKER_HUB else []
    return [_moved(reference, place, "SANDROOM_REGISTRY_MIRRORS") for place in places]


def _on_hub(name: str) -> Reference | None:
    """Reads a stored image's name as Docker would. None if it is no name of Docker Hub's."""
    try:
        reference = parse_reference(name)
    except InvalidRequestError:
        return None
    if not reference.uses_default_registry:
        return None
    return Reference("", reference.hub_repository, reference.version)


def other_spellings(name: str) -> list[str]:
    """Lists the other names that Docker takes for the same image, shortest first."""
    if not (reference := _on_hub(name)):
        return []
    paths = [str(reference)]
    if reference.repository.startswith(_OFFICIAL) and reference.repository.count("/") == 1:
        paths.insert(0, paths[0].removeprefix(_OFFICIAL))
    spellings = (prefix + path for prefix in ("", "docker.io/") for path in paths)
    others = (spelling for spelling in spellings if spelling not in (name, f"{name}:latest"))
    return [other for other in others if _on_hub(other) == reference]  # `a.b/c` names a registry


def _is_one_slip_apart(first: str, second: str) -> bool:
    """Whether they are equal but for one character, or for two neighbours that are swapped."""
    pairs = zip(first, second, strict=False)
    same = next((n for n, (a, b) in enumerate(pairs) if a != b), min(len(first), len(second)))
    first, second = first[same:], second[same:]
    is_swapped = first[:2] == second[:2][::-1] and first[2:] == second[2:]
    return is_swapped or first[1:] in (second, second[1:]) or first == second[1:]


def probably_meant(name: str, own_names: Iterable[str]) -> str | None:
    """Finds the name of one's own that `name` misspells, or has with another tag.

    It matters only where a pull could give a stranger's image. Anyone can register an account on
    Docker Hub, but not publish an official image or match a digest.
    """
    wanted = _on_hub(name)
    if not wanted or parse_reference(name).registry:
        return None
    if wanted.is_pinned or wanted.repository.startswith(_OFFICIAL):
        return None
    for own_name in own_names:
        own = _on_hub(own_name.lower())
        if own and _is_one_slip_apart(wanted.repository, own.repository):
            return own_name
    return None
