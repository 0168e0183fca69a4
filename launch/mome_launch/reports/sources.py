"""What `plan` and `train` say of each source of a mixture."""

from typing import Any


def describe_source(use: dict[str, Any]) -> str:
    return f"{use['name']}: {use['share']:.1%} of a batch; {use['tokens']:,} tokens, {use['epochs']:.3g} epochs"
