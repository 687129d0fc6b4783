"""Which tenants use each folder in `layers/`. An empty file beside the folder stands for each."""

from pathlib import Path

from sandroom.storage import cache

_OWNER_OF_HOME = "local"  # the tenant of a program that embeds Sandroom


def _marker(layer: Path, tenant: str) -> Path:
    return layer.with_name(f"{layer.name}.user-{cache.digest(tenant)}")


def add(layer: Path, tenant: str) -> None:
    if not (marker := _marker(layer, tenant)).exists():
        marker.touch()


def is_system_layer(layer: Path) -> bool:
    """Whether it only makes the host's /usr writable. It then holds nothing of a tenant's."""
    return layer.name.startswith("apt-")


def used_by(folder: Path, tenant: str) -> list[Path]:
    markers = folder.glob(f"*.user-{cache.digest(tenant)}")
    layers = (marker.with_suffix("") for marker in markers)
    return [layer for layer in layers if layer.exists() and not is_system_layer(layer)]


def release(folder: Path, tenant: str) -> list[Path]:
    """Removes the tenant from the layers that others use too. Returns those that only it uses.

    A layer with no known user belongs to the owner of the home.
    """
    paths = list(folder.iterdir())
    own = []
    markers: dict[Path, set[Path]] = {path: set() for path in paths if not path.suffix}
    for path in paths:
        if path.suffix.startswith(".user-"):
            markers.get(path.with_suffix(""), set()).add(path)
    for layer, found in markers.items():
        if found - {_marker(layer, tenant)}:
            _marker(layer, tenant).unlink(missing_ok=True)
        elif found or tenant == _OWNER_OF_HOME:
            own.append(layer)
    return own


def remove(layer: Path, tenant: str) -> None:
    _marker(layer, tenant).unlink(missing_ok=True)
