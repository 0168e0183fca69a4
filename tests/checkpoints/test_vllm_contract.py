"""What vLLM's Transformers backend asks of an export, without vLLM. `examples/check_vllm.py` checks the real one.

`Server` treats the model as vLLM 0.32 does, in each way that has a bearing on our code.
"""

import ast
import inspect
import sys
import textwrap
import tomllib
from pathlib import Path
from pkgutil import resolve_name
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from accelerate import init_empty_weights
from safetensors.torch import load_file
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from megatron_mome.model import hf_vllm
from megatron_mome.model.built_in import EngramIndexer
from megatron_mome.model.hf import MomeConfig, MomeModel
from megatron_mome.model.quantise import Quantiser
from megatron_mome.vllm_plugin.runners import refuse_unchecked_runner
from mome_checkpoints.formats.export import export_model
from runs import slow_cases
from sources import random_source
from variants import BANKS, QWEN3, VARIANTS

CASES = VARIANTS | BANKS
CASES["windows_engram"] = VARIANTS["engram"] | {"windows": "SL"}
CASES["more_history_than_heads"] = VARIANTS["engram"] | {"indexer": EngramIndexer(orders=7, rows_per_head=20)}
CASES["qwen3_engram"] = QWEN3 | VARIANTS["engram"]
BY_TOKEN = ["windows", "grouped", "token_router", "random_router", "value", "ple", "llama_stem", "qwen3_experts"]
BY_HISTORY = ["experts_bigram_rows", "bigram", "qwen3_engram", "more_history_than_heads"]
REQUESTS = torch.randint(330, (3, 40), generator=torch.manual_seed(0))
REQUESTS[2, :17] = REQUESTS[0, :17]


class TheirLinear(torch.nn.Module):
    """It is no `nn.Linear`, and has other names for its sizes."""

    def __init__(self, linear):
        super().__init__()
        self.output_size, self.input_size = linear.weight.shape
        self.weight, self.bias = linear.weight, linear.bias

    def forward(self, x):
        return F.linear(x, self.weight, self.bias)


class Server:
    def __init__(self, monkeypatch):
        self.engine = SimpleNamespace(
            model_config=SimpleNamespace(max_model_len=40, enable_prompt_embeds=False),
            parallel_config=SimpleNamespace(tensor_parallel_size=1, pipeline_parallel_size=1),
        )
        monkeypatch.setitem(sys.modules, "vllm.config", SimpleNamespace(get_current_vllm_config=lambda: self.engine))
        monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, "vllm", self.attend)
        self.cache = {}  # keys and values [2, kv_heads, positions, head_dim], by request and layer

    def load(self, folder, plugin=False):
        self.config = config = MomeConfig.from_pretrained(folder, attn_implementation="vllm")
        config.has_vllm_plugin = plugin
        with init_empty_weights(include_buffers=False):
            self.model = MomeModel(config)
        for module in list(self.model.modules()):
            for name, child in module.named_children():
                if isinstance(child, torch.nn.Linear):
                    setattr(module, name, TheirLinear(child))
        for module in self.model.modules():
            for name, parameter in module.named_parameters(recurse=False):
                setattr(module, name, torch.nn.Parameter(torch.empty(parameter.shape)))
        weights = {key.removeprefix("model."): each for key, each in load_file(folder / "model.safetensors").items()}
        self.head = weights.pop("lm_head.weight", self.model.get_input_embeddings().weight)
        self.model.load_state_dict(weights)

    @torch.no_grad()
    def step(self, spans):
        """Return the logits of some of each request's positions, given as ranges by request."""
        self.spans = spans
        tokens = torch.cat([REQUESTS[request, span] for request, span in spans.items()])[None]
        positions = torch.tensor([[position for span in spans.values() for position in span]])
        outputs = self.model(
            input_ids=tokens, inputs_embeds=None, use_cache=False, position_ids=positions, return_dict=False
        )
        logits, cap = F.linear(outputs[0][0], self.head), self.config.final_logit_softcapping
        return cap * (logits / cap).tanh() if cap else logits

    def attend(self, module, q, k, v, mask):
        layer, config = module.layer_idx, self.config
        slides = getattr(config, "layer_types", [])[layer : layer + 1] == ["sliding_attention"]
        sizes, attended = [len(span) for span in self.spans.values()], []
        parts = zip(self.spans.items(), q[0].split(sizes, 1), torch.cat([k, v]).split(sizes, 2), strict=True)
        for (request, span), queries, new in parts:
            held = self.cache.get((request, layer), new)[:, :, : span.start]
            keys, values = self.cache[request, layer] = torch.cat([held, new], 2)
            gaps = torch.tensor(span)[:, None] - torch.arange(span.stop)
            visible = (gaps >= 0) & (gaps < (config.sliding_window if slides else span.stop))
            attended.append(F.scaled_dot_product_attention(queries, keys, values, visible, enable_gqa=True))
        return torch.cat(attended, 1).transpose(0, 1).flatten(1), None

    def share_prefix(self, giver, taker):
        self.cache |= {(taker, layer): held for (request, layer), held in self.cache.items() if request == giver}


@pytest.fixture
def server(monkeypatch):
    return Server(monkeypatch)


@pytest.fixture
def export(data, tmp_path):
    def write(name, table_dtype=None, **changes):
        source = random_source(data, **CASES[name] | changes)
        export_model(source, tmp_path, torch.float32, 10**9, table_dtype=table_dtype)
        return source.model

    return write


def assert_serves(server, model):
    """Requests share steps, come in chunks, decode, and one starts from another's cache."""
    expected = model(REQUESTS).logits
    steps = [
        {0: range(20), 1: range(1)},
        {1: range(1, 2), 0: range(20, 39)},
        {2: range(17, 18), 0: range(39, 40), 1: range(2, 40)},
        {2: range(18, 40)},
    ]
    for spans in steps:
        if 2 in spans and (2, 0) not in server.cache:
            server.share_prefix(0, 2)
        wanted = torch.cat([expected[request, span] for request, span in spans.items()])
        torch.testing.assert_close(server.step(spans), wanted, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["mome", *slow_cases("llama_mome", "qwen3_mome", *BY_TOKEN)])
def test_rows_by_token_need_no_plugin(server, export, tmp_path, name):
    model = export(name)
    server.load(tmp_path)
    assert_serves(server, model)


@pytest.mark.parametrize("name", ["windows_engram", *slow_cases(*BY_HISTORY)])
def test_rows_by_earlier_tokens_are_served_only_with_the_plugin(server, export, tmp_path, name):
    model = export(name)
    with pytest.raises(ValueError, match=f"memory.rows={model.config.indexer.name}.* needs the plug-in"):
        server.load(tmp_path)
    server.load(tmp_path, plugin=True)
    assert_serves(server, model)


def test_a_quantised_table_keeps_its_bytes(server, export, tmp_path):
    model = export("mome", table_dtype="int4")
    for table in model.tables().values():
        quantiser = Quantiser.of("int4", table.weight.shape[-1])
        table.weight.copy_(quantiser.dequantise(quantiser.quantise(table.weight)))
    server.load(tmp_path)
    assert_serves(server, model)


@pytest.mark.parametrize(
    ("name", "reason"),
    [("content_bank", "a bank"), ("engram_convolution", "Engram with a convolution"), ("llama_copy_head", "copy head")],
)
def test_what_needs_earlier_states_is_refused_by_name(server, export, tmp_path, name, reason):
    export(name)
    with pytest.raises(ValueError, match=f"cannot run .*{reason}"):
        server.load(tmp_path, plugin=True)


def test_a_plugins_backbone_is_refused_by_name(server, export, tmp_path, monkeypatch):
    export("mome")
    monkeypatch.delattr(hf_vllm.built_in, "Nanochat")  # It is now as foreign as a plug-in's.
    with pytest.raises(ValueError, match="the backbone nanochat"):
        server.load(tmp_path)


def test_two_lengths_of_window_are_refused_where_the_longer_would_matter(server, export, tmp_path):
    model = export("windows", max_positions=80)
    server.engine.model_config.max_model_len = 80
    with pytest.raises(ValueError, match=r"sees 41 tokens.*--max-model-len 41"):
        server.load(tmp_path)
    server.engine.model_config.max_model_len = 41
    server.load(tmp_path)
    assert_serves(server, model)


@pytest.mark.parametrize("option", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_a_split_over_devices_is_refused(server, export, tmp_path, option):
    export("mome")
    setattr(server.engine.parallel_config, option, 2)
    with pytest.raises(ValueError, match=option.replace("_", "-")):
        server.load(tmp_path)


@pytest.mark.parametrize(("device", "runner"), [("cpu", "V2"), ("cuda", "V1"), ("cuda", "V2")])
def test_an_unchecked_runner_is_refused_until_its_user_has_checked_it(device, runner):
    engine = SimpleNamespace(use_v2_model_runner=runner == "V2", additional_config={})
    engine.device_config = SimpleNamespace(device_type=device)
    with pytest.raises(ValueError, match=f"{runner} model runner on {device}"):
        refuse_unchecked_runner(engine)
    engine.additional_config["mome_runner_checked"] = True
    refuse_unchecked_runner(engine)


def test_vllm_can_find_the_attention_and_the_plugin():
    assert MomeModel.is_backend_compatible()
    # vLLM reads the source, for one call of a local name that holds an entry of ALL_ATTENTION_FUNCTIONS.
    nodes = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(hf_vllm.PagedAttention.forward)))))
    (lookup,) = (n for n in nodes if isinstance(n, ast.Assign) and "ALL_ATTENTION_FUNCTIONS[" in ast.unparse(n.value))
    (call,) = (n for n in nodes if isinstance(n, ast.Call) and ast.unparse(n.func) == lookup.targets[0].id)
    assert not call.keywords

    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    (entry,) = project["entry-points"]["vllm.general_plugins"].values()
    assert callable(resolve_name(entry))
