"""What every section of the settings is made of."""

from dataclasses import field
from typing import Any


class SettingsError(Exception):
    """A setting cannot be used. The message names the key, the value and a way out."""


def setting(default: Any, meaning: str, least: float = 0, most: float | None = None) -> Any:
    """A field. `least` and `most` bound a number."""
    return field(default=default, metadata={"meaning": meaning, "least": least, "most": most})
