"""Completes a `device_map` for the tensors that accelerate overlooks, which no stock causal model has."""

from typing import TYPE_CHECKING, Any

from torch import nn

if TYPE_CHECKING:
    from transformers import PreTrainedModel as _Base
else:
    _Base = object


class Offloading(_Base):
    """It comes before `PreTrainedModel` among a model's bases."""

    @classmethod
    def _load_pretrained_model(cls, model: Any, *args: Any, **kwargs: Any) -> Any:
        if is_for_an_adapter(kwargs):
            return super()._load_pretrained_model(model, *args, **kwargs)
        # transformers 4 passes the map by itself, and 5 among the settings of the load. Both dispatch by it afterwards.
        device_map = kwargs["device_map"] if "device_map" in kwargs else args[-1].device_map
        if device_map is not None:
            _complete(device_map, model)
        return super()._load_pretrained_model(model, *args, **kwargs)


def is_for_an_adapter(keywords: dict[str, Any]) -> bool:
    """Tell whether transformers 5 loads an adapter, for which it calls `_load_pretrained_model` with keywords only."""
    return "load_config" in keywords


def _complete(device_map: dict[str, Any], model: nn.Module) -> None:
    """Put on the device that computes every tensor that no hook would bring there.

    Those are the stored buffers that the map leaves out or sends to disk, and the parameters that it names singly.
    """
    computing = next((device for device in device_map.values() if device not in ("cpu", "disk")), "cpu")
    for name, _ in model.named_buffers():
        owners = [owner for owner in device_map if owner == "" or f"{name}.".startswith(f"{owner}.")]
        if not owners or device_map[max(owners, key=len)] == "disk":
            device_map[name] = computing
    for name, _ in model.named_parameters():
        if device_map.get(name) in ("cpu", "disk"):
            device_map[name] = computing
