"""`mome generate`."""

import time
from pathlib import Path
from typing import Annotated

import typer

from megatron_mome.generation.sampling import Sampling
from megatron_mome.settings.build import build_settings
from mome_launch.output import JsonFlag, print_json


def generate(
    model: Annotated[Path, typer.Argument(help="A run's folder, or one of its checkpoints.")],
    prompt: Annotated[str, typer.Argument(help="The start of a document.")] = "",
    max_tokens: Annotated[int, typer.Option(min=1, help="Most tokens to add.")] = Sampling.max_tokens,
    temperature: Annotated[float, typer.Option(min=0, help="0 takes the likeliest token.")] = Sampling.temperature,
    top_k: Annotated[int, typer.Option(min=0, help="Sample among this many tokens; 0 is all.")] = Sampling.top_k,
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1, help="Seed of the sampling.")] = Sampling.seed,
    device: Annotated[str, typer.Option(help="auto, cpu or cuda.")] = "auto",
    dtype: Annotated[str, typer.Option(help="auto (bf16 on a GPU, fp32 on a CPU), bf16 or fp32.")] = "auto",
    as_json: JsonFlag = False,
) -> None:
    """Continue a prompt with a trained model, up to the end of the document."""
    from mome_checkpoints.run_folder import find_checkpoint

    settings = build_settings({"run.device": device, "train.dtype": dtype})
    checkpoint = find_checkpoint(model.expanduser())
    from megatron_mome.backend import choose_backend
    from mome_launch.continuation import continue_text

    pieces = continue_text(checkpoint, prompt, Sampling(max_tokens, temperature, top_k, seed), choose_backend(settings))
    if as_json:
        started = time.perf_counter()
        new = list(pieces)
        speed = len(new) / (time.perf_counter() - started)
        print_json({"prompt": prompt, "text": "".join(new), "tokens": len(new), "tokens_per_s": speed})
        return
    print(prompt, end="", flush=True)
    for piece in pieces:
        print(piece, end="", flush=True)
    print()
