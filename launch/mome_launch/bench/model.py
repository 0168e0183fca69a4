"""Whole training steps and decoded tokens, for several recipes side by side."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from megatron_mome.architecture import model_config
from megatron_mome.backend import choose_backend
from megatron_mome.generation.decoder import Decoder
from megatron_mome.model.init import initialise
from megatron_mome.model.size import flops_per_token
from megatron_mome.model.transformer import unallocated
from megatron_mome.settings.layout import check_layout
from megatron_mome.settings.schema import Settings
from mome_data.dataset import Dataset
from mome_launch.hardware import device_name, peak_flops
from mome_launch.preflight import Start
from mome_launch.run import join
from mome_launch.session import Session

# Enough to compile, and to leave the zeros that some weights start from, on which a GPU runs faster.
_WARM_UP = 3
_SCHEDULE_STEPS = 1000
_PROMPT_TOKENS, _DECODED_TOKENS = 128, 64


def time_training(recipes: Mapping[str, Settings], dataset: Dataset, steps: int) -> dict[str, Any]:
    """The real loop on one process, with data loading, planning and the optimizer."""
    world, backend = join(next(iter(recipes.values())))
    sessions = {}
    for name, settings in recipes.items():
        check_layout(settings, 1)
        settings = replace(settings, train=replace(settings.train, steps=max(_SCHEDULE_STEPS, _WARM_UP + steps + 1)))
        sessions[name] = Session(settings, dataset, Start(None, resumes=False), world, choose_backend(settings))
    loops = {name: session.steps(session.settings.train.steps) for name, session in sessions.items()}
    seconds = _take_turns({name: partial(next, loop) for name, loop in loops.items()}, steps, backend.device)
    rows: list[dict[str, Any]] = []
    for name, session in sessions.items():
        trainer = session.trainer
        speed = session.settings.train.batch_rows * dataset.seq_len / seconds[name]
        mfu = speed * flops_per_token(trainer.config) / peak_flops(trainer.backend)
        rows.append({"recipe": name, "step_ms": 1000 * seconds[name], "tokens_per_s": speed, "mfu": mfu})
    for row in rows:
        row["cost"] = rows[0]["tokens_per_s"] / row["tokens_per_s"] - 1
    return {"device": device_name(backend.device), "torch": torch.__version__, "results": rows}


def time_decoding(recipes: Mapping[str, Settings], dataset: Dataset, rounds: int) -> dict[str, Any]:
    """One sequence of real text, fed a token at a time to random weights."""
    backend = choose_backend(next(iter(recipes.values())))
    length = _PROMPT_TOKENS + _DECODED_TOKENS * (_WARM_UP + rounds)
    text = dataset.train.rows(torch.arange(length // dataset.seq_len + 1).numpy() % len(dataset.train))
    tokens = backend.upload(text.flatten().clip(0)[:length]).long()

    def decoding(settings: Settings) -> Callable[[], object]:
        config = model_config(settings, dataset.vocab_size, dataset.seq_len)
        model = unallocated(config, backend.kernels.ops)
        model.allocate(backend.device, backend.dtype)
        for name, parameter in model.state_dict().items():
            if name == "groups":
                parameter.copy_(torch.arange(config.vocab_size) // config.group_size)
            else:
                initialise(parameter, name, config)
        decoder = Decoder(model, length)
        decoder.feed(tokens[:_PROMPT_TOKENS])
        runs = iter(tokens[_PROMPT_TOKENS:].split(_DECODED_TOKENS))
        return lambda: [decoder.feed(token) for token in next(runs).split(1)]

    seconds = _take_turns({name: decoding(settings) for name, settings in recipes.items()}, rounds, backend.device)
    first = next(iter(seconds.values()))
    rows = [
        {"recipe": name, "token_ms": 1000 * spent / _DECODED_TOKENS, "cost": spent / first - 1}
        for name, spent in seconds.items()
    ]
    return {"device": device_name(backend.device), "torch": torch.__version__, "results": rows}


def _take_turns(actions: Mapping[str, Callable[[], object]], rounds: int, device: torch.device) -> dict[str, float]:
    """Median seconds of each. They alternate, so that a card's drifting clock slows all alike."""
    seconds: dict[str, list[float]] = {name: [] for name in actions}
    for _ in range(_WARM_UP + rounds):
        for name, action in actions.items():
            started = time.perf_counter()
            action()
            torch.get_device_module(device).synchronize()
            seconds[name].append(time.perf_counter() - started)
    return {name: statistics.median(spent[_WARM_UP:]) for name, spent in seconds.items()}
