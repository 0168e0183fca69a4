"""A run that starts from a model takes its shape from it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any


def inherited_shape(values: Mapping[str, Any]) -> dict[str, Any]:
    """The shape settings of `run.init_from`. Once the run has a checkpoint they come from that, so it can move."""
    from megatron_mome.architecture import shape_settings
    from megatron_mome.model.config import ModelConfig
    from mome_checkpoints.run_folder import RunFolder

    checkpoint = RunFolder(Path(values["run.dir"]).expanduser()).latest()
    if checkpoint and checkpoint.settings()["run.init_from"]:
        return shape_settings(ModelConfig(**checkpoint.provenance.model))
    if checkpoint or not values.get("run.init_from"):
        return {}
    from mome_checkpoints.open_model import open_model

    return shape_settings(open_model(values["run.init_from"]).config)
