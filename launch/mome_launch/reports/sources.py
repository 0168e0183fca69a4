"""What `plan` and `train` say of each source of a mixture."""

from typing import Any


def describe_source(use: dict[str, Any]) -> str:
    read = f"{use['tokens']:,} tokens by the last step, {use['epochs']:.3g} epochs"
    return f"{use['name']}: {use['share']:.1%} of a batch; {read}"
