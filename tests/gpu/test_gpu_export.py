"""An export on a GPU, with its tables there too, in host memory or on disk."""

import pytest
import torch
from transformers import AutoModelForCausalLM

import mome_launch
from megatron_mome.generation.decoder import Decoder
from mome_checkpoints.formats.export import export_model
from mome_launch.run.check import relative_error
from sources import random_source
from variants import BIGRAM_ROWS, VARIANTS

pytestmark = pytest.mark.gpu
TOKENS = torch.randint(330, (1, 38), generator=torch.manual_seed(1))
MODELS = {"mome": {}, "bigram_rows": BIGRAM_ROWS, "engram": VARIANTS["engram_convolution"]}
PLACES = pytest.mark.parametrize("place", ["device", "host", "disk"])


@pytest.fixture(scope="module", params=[("mome", None), ("bigram_rows", "int4"), ("engram", "int8")], ids=str)
def export(request, data, tmp_path_factory):
    """The folder, and the logits that it gives on a CPU."""
    kind, table_dtype = request.param
    folder = tmp_path_factory.mktemp("export")
    source = random_source(data, width=64, head_dim=16, **MODELS[kind])
    export_model(source, folder, torch.float32, 50_000, table_dtype=table_dtype)
    return folder, mome_launch.load_model(folder)(TOKENS).logits


def table_devices(model):
    return {module.weight.device.type for name, module in model.named_modules() if name.endswith("table")}


@PLACES
@pytest.mark.parametrize(("dtype", "limit"), [("fp32", 1e-3), ("bf16", 0.15)])
def test_our_model_scores_and_decodes_as_on_a_cpu(export, place, dtype, limit):
    folder, expected = export
    model = mome_launch.load_model(folder, device="cuda", dtype=dtype, table_place=place)
    assert table_devices(model) == {"cuda" if place == "device" else "cpu"}
    assert relative_error(model(TOKENS.cuda()).logits, expected) < limit

    decoder = Decoder(model, TOKENS.shape[1])
    sizes = [9, *[1] * 12, 5, *[1] * 12]  # Single tokens replay a graph, also after a longer part.
    logits = torch.stack([decoder.feed(part).clone() for part in TOKENS[0].cuda().split(sizes)])
    assert decoder._graph is not None
    assert relative_error(logits, expected[0, torch.tensor(sizes).cumsum(0) - 1]) < limit


@PLACES
@pytest.mark.parametrize("device_map", [None, "cuda", "auto"])
@torch.no_grad()
def test_transformers_leaves_the_tables_in_their_place(export, place, device_map):
    folder, expected = export
    model = AutoModelForCausalLM.from_pretrained(
        folder, trust_remote_code=True, table_place=place, device_map=device_map
    )
    if device_map is None:
        model.cuda()
    assert model.device.type == "cuda"
    assert table_devices(model) == {"cuda" if place == "device" else "cpu"}
    assert relative_error(model(TOKENS.cuda()).logits, expected) < 1e-3
    first = model.generate(TOKENS.cuda(), do_sample=False, max_new_tokens=3)[0, TOKENS.shape[1]]
    assert first.item() == expected[0, -1].argmax().item()
