"""Asserts what transformers does with exports' tables. As a script, it cannot import this project."""

import sys
import tempfile
from pathlib import Path

import torch
import transformers
from transformers import AutoModelForCausalLM


def tables(model):
    return [module.weight for name, module in model.named_modules() if name.endswith(".table")]


def is_mapped(tensor):
    """Return whether the tensor's memory is a part of a safetensors file."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(address, 16) for address in line.split()[0].split("-"))
        if start <= tensor.data_ptr() < end:
            return line.endswith(".safetensors")
    return False


def load(folder, kind, **options):
    model, report = kind.from_pretrained(folder, output_loading_info=True, **options)
    assert not report["missing_keys"] and not [key for key in report["unexpected_keys"] if "table" in key]
    return model


def assert_logits(model, tokens, expected, limit=1e-5):
    assert (model(tokens).logits - expected).norm() < limit * expected.norm()


@torch.no_grad()
def check(causal, folder, place, tokens, expected):
    model = load(folder, causal, table_place=place)
    stored = [table.clone() for table in tables(model)]
    assert_logits(model, tokens, expected)
    if place != "device":
        assert {is_mapped(table) for table in tables(model)} == {place == "disk"}
        headless = load(folder, type(model.base_model), table_place=place, device_map="auto").to("meta")
        assert all(map(torch.equal, tables(headless), stored))

    with tempfile.TemporaryDirectory() as saved:
        model.save_pretrained(saved)
        again = load(saved, causal, table_place=place)
        if place == "disk":
            again.save_pretrained(saved)  # over the files that it reads
        assert_logits(again, tokens, expected)
        assert_logits(load(saved, causal), tokens, expected)

    for halved in (model.to(torch.bfloat16), load(folder, causal, table_place=place, dtype=torch.bfloat16)):
        assert all(map(torch.equal, tables(halved), stored))
        assert [table.dtype for table in tables(halved)] == [table.dtype for table in stored]
        assert_logits(halved, tokens, expected, limit=0.2)
    return stored[0].dtype


def check_all(cases):
    # Exports have the same code, and finding it takes longer than all the rest.
    causal = type(load(cases[0][0], AutoModelForCausalLM, trust_remote_code=True, table_place="disk"))
    for folder, place, dtype, tokens, expected in cases:
        assert check(causal, folder, place, tokens, expected) == dtype


if __name__ == "__main__":
    for package in ("megatron_mome", "mome_kernels", "mome_data", "mome_checkpoints", "mome_launch", "megatron"):
        sys.modules[package] = None
    check_all(torch.load(sys.argv[1]))
    print(transformers.__version__)
