"""Reads the fields of a file that a person wrote. An error names the field."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

from gpudeck.model import quantities
from gpudeck.model.errors import InputError, quoted, suggestion

T = TypeVar("T")


class _PlacedError(InputError):
    pass


@contextmanager
def at(place: str) -> Iterator[None]:
    """Builds the path in `nodes[0].cards[1].memory: ...` as an error travels outwards."""
    try:
        yield
    except InputError as error:
        joint = "." if isinstance(error, _PlacedError) else ": "
        raise _PlacedError(f"{place}{joint}{error}") from None


def read(
    written: Mapping[str, Any], key: str, default: object, reader: Callable[..., T], **bounds: int
) -> T:
    """Reads the value of `key`, or else the default, with a reader such as `count` or `line`."""
    with at(key):
        return reader(written.get(key, default), **bounds)


def mapping(value: object, keys: tuple[str, ...] = ()) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InputError(f"expected a mapping{' with ' + ', '.join(keys) if keys else ''}")
    for key in value:
        if keys and key not in keys:
            raise InputError(f"unknown key {quoted(key)}; {suggestion(str(key), keys)}")
    return {str(key): item for key, item in value.items() if item is not None}


def entries(value: object) -> list[object]:
    if not isinstance(value, list):
        raise InputError("expected a list")
    return value


def line(value: object) -> str:
    if isinstance(value, dict | list) or not str(value).isprintable():
        raise InputError(f"expected one line of text, not {quoted(value)}")
    return str(value).lower() if isinstance(value, bool) else str(value)


def lines_by_key(value: object) -> dict[str, str]:
    return {key: line(item) for key, item in mapping(value).items()}


def count(value: object, *, most: int) -> int:
    if isinstance(value, str) and re.fullmatch("[0-9]{1,9}", value):
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, int) or not 0 <= value <= most:
        raise InputError(f"expected a whole number from 0 to {most:,}, not {quoted(value)}")
    return value


def size_mib(value: Any, *, most: int) -> int:
    size_bytes = quantities.parse(value)
    if size_bytes < quantities.MIB:
        raise InputError(f"{quoted(value)} is less than 1Mi; give a unit, as in 15360Mi or 16Gi")
    if (mib := quantities.to_mib(value)) > most:
        raise InputError(f"{quoted(value)} is more than {quantities.format_mib(most)}")
    return mib
