"""What every section of the settings is made of."""

from dataclasses import field
from typing import Any, TypeVar

Number = TypeVar("Number", int, float)


class SettingsError(Exception):
    """A setting cannot be used. The message names the key, the value and a way out."""


def setting(default: Any, meaning: str, least: float = 0, most: float | None = None) -> Any:
    """A field. `least` and `most` bound a number."""
    return field(default=default, metadata={"meaning": meaning, "least": least, "most": most})


def divisors(number: int) -> list[int]:
    return [count for count in range(1, number + 1) if number % count == 0]


def numbers_in(key: str, text: str, kind: type[Number]) -> list[Number]:
    """Of a setting that holds a list."""
    try:
        return [kind(word) for word in text.strip("[] ").replace(",", " ").split()]
    except ValueError:
        raise SettingsError(f"{key}={text!r} must be numbers with commas between them, such as 1,15.") from None
