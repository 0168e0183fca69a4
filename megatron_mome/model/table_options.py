"""How a stored model's tables can be held. It imports no torch, so that a wrong choice is refused at once."""

from typing import Any, Literal, get_args

TableDtype = Literal["int8", "int4"]
# With the other weights; in host memory, even if they are on a GPU; or in the export's files, which are mapped.
TablePlace = Literal["device", "host", "disk"]


def require_choice(name: str, value: object, choices: Any, error: type[Exception] = ValueError) -> None:
    """Raise `error` unless `value` is among the `choices`, which are a Literal."""
    if value not in get_args(choices):
        raise error(f"{name} must be one of {', '.join(get_args(choices))}, not {value!r}.")
