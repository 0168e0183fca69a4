"""What `mome generate` does. Importing this module does not import torch."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from megatron_mome.generation.sampling import Sampling
from megatron_mome.model.table_options import TablePlace
from mome_launch.inference.devices import backend_for


def generate_text(
    model: str | Path,
    prompt: str = "",
    sampling: Sampling | None = None,
    *,
    chat: bool = False,
    device: str = "auto",
    dtype: str = "auto",
    table_place: TablePlace = "device",
    on_text: Callable[[str], None] = lambda text: None,
) -> dict[str, Any]:
    """Continue `prompt` up to the end of its document. `on_text` gets the prompt, and then each new token's text.

    With `chat`, the prompt is a user's message in the model's chat template, and `on_text` gets only the answer.
    """
    backend = backend_for(device, dtype)
    from mome_launch.inference.chat import answer
    from mome_launch.inference.models import load_any
    from mome_launch.run.continuation import continue_text

    respond = answer if chat else continue_text
    coming = respond(load_any(str(model), backend, table_place), prompt, sampling or Sampling())
    if not chat:
        on_text(prompt)
    started = time.perf_counter()
    pieces = []
    for piece in coming:
        on_text(piece)
        pieces.append(piece)
    seconds = time.perf_counter() - started
    return {"prompt": prompt, "text": "".join(pieces), "tokens": len(pieces), "tokens_per_s": len(pieces) / seconds}
