"""`mome generate`."""

from functools import partial
from typing import Annotated

import typer

from megatron_mome.generation.sampling import Sampling
from mome_launch.commands.options import Device, Dtype, Model, Plugins, TablePlaceOption
from mome_launch.inference.generate import generate_text
from mome_launch.reports.output import JsonFlag, print_json


def generate(
    model: Model,
    prompt: Annotated[str, typer.Argument(help="The start of a document, or with --chat a message.")] = "",
    chat: Annotated[bool, typer.Option("--chat", help="Answer the prompt, in the model's chat template.")] = False,
    max_tokens: Annotated[int, typer.Option(min=1, help="Most tokens to add.")] = Sampling.max_tokens,
    temperature: Annotated[float, typer.Option(min=0, help="0 takes the likeliest token.")] = Sampling.temperature,
    top_k: Annotated[int, typer.Option(min=0, help="Sample among this many tokens; 0 is all.")] = Sampling.top_k,
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1, help="Seed of the sampling.")] = Sampling.seed,
    device: Device = "auto",
    dtype: Dtype = "auto",
    table_place: TablePlaceOption = "device",
    plugins: Plugins = None,
    as_json: JsonFlag = False,
) -> None:
    """Continue a prompt with a trained model, up to the end of the document."""
    sampling = Sampling(max_tokens=max_tokens, temperature=temperature, top_k=top_k, seed=seed)
    run = partial(
        generate_text, model, prompt, sampling, chat=chat, device=device, dtype=dtype, table_place=table_place
    )
    if as_json:
        print_json(run())
    else:
        run(on_text=partial(print, end="", flush=True))
        print()
