"""What it costs to decode with an export's tables on disk or in host memory."""

from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch

from megatron_mome.model.table_options import TablePlace
from megatron_mome.settings.fields import SettingsError
from mome_checkpoints.open_model import open_model
from mome_launch.bench.timing import results_on, take_turns
from mome_launch.inference.devices import backend_for
from mome_launch.inference.models import OwnModel

_TOKENS = 64


def time_table_places(export: str | Path, *, rounds: int = 5) -> dict[str, Any]:
    """Decode the same random tokens in every round, so that the pages of a table on disk are warm."""
    source, backend = open_model(str(export)), backend_for()
    if source.config.memory is None:
        raise SettingsError(f"{export} has no memory, and so no table to place.")
    places: list[TablePlace] = ["disk", "device"] if backend.device.type == "cpu" else ["disk", "host", "device"]
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(source.config.vocab_size, (_TOKENS,), generator=generator).to(backend.device)

    # All models are held at once, to take turns. Each is charged what it added to the bare process.
    bare_process = _private_bytes()
    actions, private_bytes = {}, {}
    for place in places:
        before = _private_bytes()
        actions[place] = partial(_decode, OwnModel(source, backend, place), tokens)
        actions[place]()
        private_bytes[place] = bare_process + _private_bytes() - before

    seconds = take_turns(actions, rounds, backend.device, warm_up=0)
    rows = [
        {
            "place": place,
            "private_bytes": private_bytes[place],
            "tokens_per_s": _TOKENS / seconds[place],
            "speedup": seconds["device"] / seconds[place],
        }
        for place in places
    ]
    return results_on(backend.device, rows)


def _decode(model: OwnModel, tokens: torch.Tensor) -> None:
    decoder = model.decoder(len(tokens))
    for token in tokens.split(1):
        decoder.feed(token)


def _private_bytes() -> int:
    """Return the process's resident memory that no file backs, which Linux calls RssAnon."""
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared
