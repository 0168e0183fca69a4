"""Every backbone and memory learns, and grouped rows get and keep their map."""

import json

import numpy as np
import pytest
import torch

from megatron_mome.analysis import grouping
from megatron_mome.settings.fields import SettingsError
from mome_checkpoints.errors import CheckpointError
from mome_launch.commands.groups import groups
from runs import open_session, slow_cases, stored_tensors, train

LEARNERS = [
    {"model__backbone": "llama", "model__kv_heads": 1, "memory__router": "value"},
    {"model__backbone": "llama", "memory__kind": "stem"},
    {"model__backbone": "qwen3", "model__tied": True},
    {"memory__rows": "grouped"},
    {"memory__router": "token"},
    {"memory__router": "random"},
    {"memory__injection": "hidden"},
    {"memory__kind": "value"},
    {"memory__kind": "bigram"},
    {"memory__kind": "ple"},
    {"memory__kind": "engram", "memory__row_width": 8, "memory__convolution": True},
    {"memory__kind": "ngram", "model__copy_window": 32, "train__softmax_groups": 4},
]


@pytest.fixture(scope="module")
def text(make_data):
    return make_data(40_000)


@pytest.fixture(scope="module")
def group_map(text, tmp_path_factory):
    folder = tmp_path_factory.mktemp("groups")
    train(text, folder / "reference", train__steps=3)
    groups(str(folder / "reference"), text, folder / "map.json")
    return folder / "map.json"


@pytest.mark.parametrize("changes", [LEARNERS[0], *slow_cases(*LEARNERS[1:])], ids=str)
def test_each_variant_learns_real_text_and_uses_its_memory(text, group_map, tmp_path, changes):
    session = open_session(
        text, tmp_path, train__steps=30, train__micro_rows=11, memory__groups=str(group_map), **changes
    )
    weights = session.trainer.weights()
    initial, before = {name: shard.tensor.clone() for name, shard in weights.items()}, session.validate().score.bpb
    list(session.steps(30))
    after = session.validate().score.bpb
    assert after < 0.8 * before
    unmoved = {name.split(".")[-1] for name in weights if torch.equal(weights[name].tensor, initial[name])}
    assert unmoved <= {*session.trainer.constants, "fixed_router"}
    for name in session.trainer.tables:
        weights[name].tensor.copy_(initial[name])
    assert session.validate().score.bpb > after


def test_frequent_tokens_take_their_nearest_neighbours_first(monkeypatch):
    angles = torch.tensor([0.0, 0.1, 0.3, 1.0, 1.3, 1.35, 3.0])
    embedding = torch.stack([angles.cos(), angles.sin()], 1) * torch.arange(1.0, 8)[:, None]
    counts = np.array([5, 1, 9, 5, 0, 0, 2])
    for block in (1, 3, 512):
        monkeypatch.setattr(grouping, "_OPENERS_AT_ONCE", block)
        assert grouping.group_tokens(embedding, counts, 2) == [[2, 1], [0, 3], [6, 5], [4]]
        assert grouping.group_tokens(embedding, counts, 3) == [[2, 1, 0], [3, 4, 5], [6]]


def test_a_run_keeps_its_map_and_refuses_another(text, data, group_map, tmp_path):
    grouped = {"memory__rows": "grouped", "train__steps": 2}
    content = json.loads(group_map.read_text())
    train(text, tmp_path / "run", memory__groups=str(group_map), run__stop_after=1, **grouped)
    train(text, tmp_path / "run", **grouped)
    stored = stored_tensors(tmp_path / "run")["groups"]
    assert all((stored[slot["token_ids"]] == slot["slot_id"]).all() for slot in content["slots"])

    first, second = content["slots"][:2]
    first["slot_id"], second["slot_id"] = 1, 0
    (tmp_path / "other.json").write_text(json.dumps(content))
    with pytest.raises(SettingsError, match="not the map"):
        train(text, tmp_path / "run", memory__groups=str(tmp_path / "other.json"), **grouped)
    with pytest.raises(SettingsError, match="mome groups"):
        train(text, tmp_path / "new", **grouped)
    with pytest.raises(CheckpointError, match="groups of 2"):
        train(text, tmp_path / "new", memory__groups=str(group_map), memory__group_size=4, **grouped)
    with pytest.raises(CheckpointError, match="another tokenizer"):
        train(data, tmp_path / "new", memory__groups=str(group_map), **grouped)
