"""The TOML files that users write: any letter case, and no unknown key."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar, get_args

import msgspec
from msgspec import Struct, inspect

from sandroom.api.errors import InvalidRequestError, SandroomError, host_file_error, suggestion
from sandroom.api.limits import Limits
from sandroom.api.specs import Network, checked

MAX_SIZE = 1 << 20
S = TypeVar("S", bound=Struct)
_TYPE_NAMES = {
    str: "string",
    int: "integer",
    float: "float",
    bool: "boolean",
    list: "array",
    dict: "table",
}
_WANTED = {
    inspect.StrType: "a string",
    inspect.IntType: "an integer",
    inspect.FloatType: "a number",
    inspect.BoolType: "a boolean (true or false)",
    inspect.DictType: "a table",
    inspect.StructType: "a table",
}


def known_keys(table: dict[str, Any], known: Iterable[str], where: str) -> dict[str, Any]:
    result = {}
    for key, value in table.items():
        if key.lower() not in known:
            raise InvalidRequestError(f"Unknown key {key!r} in {where}.", suggestion(key, known))
        if key.lower() in result:
            raise InvalidRequestError(f"{where} has {key.lower()!r} twice.", "Keep one.")
        result[key.lower()] = value
    return result


def _describe(kind: inspect.Type) -> str:
    """A type in TOML's words."""
    match kind:
        case inspect.UnionType(types=types):
            return " or ".join(_describe(t) for t in types if not isinstance(t, inspect.NoneType))
        case inspect.LiteralType(values=values):
            return " or ".join(f"the {_TYPE_NAMES[type(value)]} {value!r}" for value in values)
        case inspect.CollectionType(item_type=item):
            return f"an array in which each item is {_describe(item)}"
        case inspect.IntType(ge=int(minimum), le=int(maximum)):
            return f"an integer from {minimum} to {maximum}"
        case inspect.FloatType(gt=0):
            return "a positive number"
        case inspect.FloatType(ge=int() | float() as minimum, le=int() | float() as maximum):
            return f"a number from {minimum:g} to {maximum:g}"
        case inspect.StrType(max_length=int(maximum)):
            return f"a string of at most {maximum} characters"
        case inspect.StrType(pattern=r"\S"):
            return "a string that is not blank"
    return _WANTED.get(type(kind), "a valid value")


def _show(value: object) -> str:
    shown = str(value).lower() if isinstance(value, bool) else repr(value)
    name = _TYPE_NAMES.get(type(value), "date or time")
    # A table could hold a secret that was put in the wrong place.
    if "{" in shown or type(value) not in _TYPE_NAMES:
        return "an array of tables" if isinstance(value, list) else f"a {name}"
    return f"the {name} {shown:.60}"


def _check_type(key: str, value: object, kind: Any, where: str) -> None:
    try:
        msgspec.convert(value, kind)
    except msgspec.ValidationError:
        wanted = inspect.type_info(kind)
        if isinstance(wanted, inspect.DictType) and isinstance(value, dict):
            for name, item in value.items():
                _check_type(f"{key}.{name}", item, get_args(kind)[1], where)
        raise InvalidRequestError(
            f"The key {key!r} in {where} must be {_describe(wanted)}, not {_show(value)}."
        ) from None


def read_table(table: dict[str, Any], kind: type[S], where: str) -> S:
    fields = known_keys(table, kind.__struct_fields__, where)
    for field in msgspec.structs.fields(kind):
        if kind is Limits and type(fields.get(field.name)) is float:
            continue  # Limits takes 1e9 or inf for a size too
        if field.name in fields:
            _check_type(field.name, fields[field.name], field.type, where)
        elif field.required:
            wanted = _describe(inspect.type_info(field.type))
            raise InvalidRequestError(f"The key {field.name!r} is missing in {where}: {wanted}.")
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
