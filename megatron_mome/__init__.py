"""Pretrain language models with large lookup memories."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from megatron_mome.layer import MoME

__all__ = ["MoME"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that reading settings does not load torch.
    if name == "MoME":
        from megatron_mome.layer import MoME

        return MoME
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
