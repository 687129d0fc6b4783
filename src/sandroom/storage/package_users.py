"""Which tenants use each folder in `layers/`. An empty file beside the folder stands for each."""

from pathlib import Path

from sandroom.storage import cache

_OWNER_OF_HOME = "local"  # the tenant of a program that embeds Sandroom


def _mark(layer: Path, tenant: str) -> Path:
    return layer.with_name(f"{layer.name}.user-{cache.digest(tenant)}")


def add(layer: Path, tenant: str) -> None:
    if not (mark := _mark(layer, tenant)).exists():
        mark.touch()


def release(folder: Path, tenant: str) -> list[Path]:
    """Takes the tenant off the layers that others use too. Gives those that are its alone.

    A layer with no known user belongs to the owner of the home.
    """
    paths, own = list(folder.iterdir()), []
    marks: dict[Path, set[Path]] = {path: set() for path in paths if not path.suffix}
    for path in paths:
        if path.suffix.startswith(".user-"):
            marks.get(path.with_suffix(""), set()).add(path)
    for layer, found in marks.items():
        if found - {_mark(layer, tenant)}:
            _mark(layer, tenant).unlink(missing_ok=True)
        elif found or tenant == _OWNER_OF_HOME:
            own.append(layer)
    return own


def remove(layer: Path, tenant: str) -> None:
    _mark(layer, tenant).unlink(missing_ok=True)
