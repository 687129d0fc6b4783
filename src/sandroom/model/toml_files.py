"""The TOML files that users write: any letter case, and no unknown key."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from msgspec import Struct

from sandroom.model.errors import InvalidRequestError, SandroomError, host_file_error, suggestion
from sandroom.model.limits import Limits
from sandroom.model.specs import Network, checked

MAX_SIZE = 1 << 20
S = TypeVar("S", bound=Struct)


def known_keys(table: dict[str, Any], known: Iterable[str], where: str) -> dict[str, Any]:
    result = {}
    for key, value in table.items():
        if key.lower() not in known:
            raise InvalidRequestError(f"Unknown key {key!r} in {where}.", suggestion(key, known))
        if key.lower() in result:
            raise InvalidRequestError(f"{where} has {key.lower()!r} twice.", "Keep one.")
        result[key.lower()] = value
    return result


def read_table(table: dict[str, Any], kind: type[S], where: str) -> S:
    fields = known_keys(table, kind.__struct_fields__, where)
    # Specs check themselves, with better hints than a conversion keeps.
    return kind(**fields) if kind in (Limits, Network) else checked(where, fields, kind)


def read_text(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_SIZE + 1)
    except OSError as error:
        raise host_file_error(error) from None
    except UnicodeError:
        raise InvalidRequestError(f"{path.name} is not UTF-8.", "Save it as UTF-8.") from None
    if len(text) > MAX_SIZE:
        raise InvalidRequestError(f"{path.name} is larger than 1 MiB.")
    return text


@contextmanager
def reading_toml(path: Path) -> Iterator[dict[str, Any]]:
    """An error that is raised meanwhile gets the file's name."""
    import tomllib

    text = read_text(path)
    try:
        yield tomllib.loads(text)
    except SandroomError as error:
        raise InvalidRequestError(f"{path}: {error.message}", error.hint) from None
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"{path} is not valid TOML: {error}.") from None
