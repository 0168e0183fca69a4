"""Opens the data that a run's settings name. It needs no torch."""

from pathlib import Path

from megatron_mome.settings.data import PYTHON_TEXT
from megatron_mome.settings.fields import SettingsError
from megatron_mome.settings.schema import Settings
from mome_checkpoints.run_folder import RunFolder
from mome_data.dataset import Dataset

_PYTHON_TEXT_SIZE = {"vocab_size": 2048, "seq_len": 128, "max_bytes": 5_000_000}


def open_data(settings: Settings, run: RunFolder) -> Dataset:
    path = settings.data.path
    if not path:
        raise SettingsError(
            f"data.path is not set. Add --data.path with a folder from `mome prepare`, or with {PYTHON_TEXT}."
        )
    if path != PYTHON_TEXT:
        return Dataset(Path(path).expanduser())
    from mome_data.python_text import prepare_python_text

    prepare_python_text(run.path / "data", **_PYTHON_TEXT_SIZE)
    return Dataset(run.path / "data")
