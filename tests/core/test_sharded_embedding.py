"""`ShardedEmbedding` in one process, without torch.distributed."""

import copy
import io
import math
import re
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

from megatron_mome import ShardedEmbedding, clip_grad_norm_
from mome_launch.run.check import relative_error
from own_loop import MAX_NORM, STEPS, Loop, assert_equals_stock, sharded_model, stock_model
from pages import python_blocks

on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
IDS = torch.tensor([[3, 1], [3, 40]])


def all_rows(table):
    with torch.no_grad():
        return table(torch.arange(table.num_embeddings))


def take_step(table, ids=IDS):
    table(ids).square().sum().backward()
    return table.step()


@on_each_device
@pytest.mark.parametrize(
    "options", [{}, {"place": "host"}, {"reentrant": True}, {"reentrant": False}], ids=lambda options: str(options)
)
def test_it_trains_as_a_stock_embedding_does(device, options):
    loop = Loop(sharded_model(**options).to(device)).run(range(STEPS))
    assert min(loop.norms) < MAX_NORM < max(loop.norms)
    assert_equals_stock(loop)


@pytest.mark.slow
def test_rows_that_are_long_idle_equal_stock_adamw_at_its_defaults():
    stock, table = nn.Embedding(100, 4).double(), ShardedEmbedding(100, 4)
    start = stock.weight.detach().clone()
    table.load_state_dict(stock.state_dict())
    optimizer = torch.optim.AdamW(stock.parameters())
    for ids in torch.randint(100, (250, 1)):
        take_step(table, ids)
        stock(ids).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert relative_error(all_rows(table) - start, stock.weight - start) < 5e-5


@on_each_device
def test_autocast_and_a_cast_leave_the_stored_rows_in_fp32(device):
    model = sharded_model().to(device)
    before = all_rows(model.table)
    with torch.autocast(device, torch.bfloat16):
        assert torch.equal(all_rows(model.table), before)
    assert torch.equal(all_rows(model.bfloat16().table), before.bfloat16())
    assert torch.equal(all_rows(model.float().table), before)
    assert_equals_stock(Loop(model.bfloat16()).run(range(STEPS)), limit=0.1)


@on_each_device
@pytest.mark.parametrize("options", [{}, {"optimizer": "rowwise", "place": "host"}], ids=str)
def test_evaluating_saving_and_resuming_change_no_bit(device, options):
    unbroken = Loop(sharded_model(**options).to(device)).run(range(STEPS))

    first = Loop(sharded_model(**options).to(device)).run(range(3))
    with torch.inference_mode():
        first.outputs()
    first.model(torch.arange(9, device=device))  # An evaluation that forgot no_grad.
    first.run(range(3, 5))
    file = io.BytesIO()
    torch.save([each.state_dict() for each in (first.model, *first.optimizers, *first.schedulers)], file)

    resumed = Loop(sharded_model(**options).to(device))
    states = torch.load(io.BytesIO(file.getvalue()))
    for each, state in zip((resumed.model, *resumed.optimizers, *resumed.schedulers), states, strict=True):
        each.load_state_dict(state)
    assert torch.equal(resumed.run(range(5, STEPS)).outputs(), unbroken.outputs())


def test_a_first_use_in_inference_mode_or_after_the_meta_device():
    torch.manual_seed(0)
    plain = ShardedEmbedding(5000, 4, std=0.5)
    torch.manual_seed(0)
    with torch.device("meta"):
        table = ShardedEmbedding(5000, 4, std=0.5)
    with pytest.raises(RuntimeError, match="to_empty"):
        table(IDS)
    with torch.inference_mode():
        start = all_rows(table.to_empty(device="cpu"))
    assert torch.equal(start, all_rows(plain)) and start.std().item() == pytest.approx(0.5, rel=0.05)
    assert not torch.equal(start, all_rows(ShardedEmbedding(5000, 4, std=0.5)))
    assert take_step(table)
    table.reset_parameters()
    assert torch.equal(all_rows(table), start)


def test_many_micro_batches_take_no_more_memory_than_their_rows():
    table, at_once = ShardedEmbedding(50, 4, eps=1), ShardedEmbedding(50, 4, eps=1)
    at_once.load_state_dict(table.state_dict())
    batches = torch.randint(50, (40, 30))
    for ids in batches:
        table(ids).square().sum().backward()
    assert sum(len(part.rows) for part in table.shard()._gradient._parts) <= 2 * 50
    assert clip_grad_norm_(table, math.inf) == pytest.approx(
        torch.zeros(50, 4).index_add_(0, batches.flatten(), 2 * at_once(batches.flatten()).detach()).norm().item()
    )
    table.step()
    take_step(at_once, batches)
    torch.testing.assert_close(all_rows(table), all_rows(at_once))


@pytest.mark.slow
def test_a_compiled_model_trains_it():
    model = sharded_model()
    model.compile(backend="aot_eager")
    assert_equals_stock(Loop(model).run(range(STEPS)))


def test_a_deep_copy_has_rows_of_its_own():
    table = ShardedEmbedding(50, 4)
    table(IDS).mul_(2).sum().backward()  # The result may be changed in place.
    table.step()
    twin, before = copy.deepcopy(table), all_rows(table)
    take_step(twin)
    assert torch.equal(all_rows(table), before)
    take_step(table)
    assert torch.equal(all_rows(table), all_rows(twin))


def test_steps_that_leave_the_table_as_it_is():
    model = sharded_model()
    table, before = model.table, all_rows(model.table)
    assert not table.step()

    table(IDS).sum().backward()
    table.zero_grad()
    assert not table.step()

    (table(IDS).sum() * math.inf).backward()
    with pytest.warns(UserWarning, match="not finite"):
        assert not table.step()

    model(IDS[0]).sum().backward()
    model.last.bias.grad[0] = math.inf
    assert clip_grad_norm_(model, 1.0).isinf()
    with pytest.warns(UserWarning, match="not finite"):
        assert not table.step()

    assert not table.requires_grad_(False)(IDS).requires_grad
    assert torch.equal(all_rows(table), before)
    assert take_step(table.requires_grad_()) and all_rows(table).isfinite().all()


def test_a_forgotten_step_is_noticed():
    model = sharded_model()
    optimizer = torch.optim.SGD(model.parameters())
    with warnings.catch_warnings(action="error"):
        model(IDS[0]).sum().backward()
        optimizer.step()
    with pytest.warns(UserWarning, match=r"SGD has taken two steps.*step\(\)"):
        optimizer.step()
    clip_grad_norm_(model, 1.0)
    with pytest.raises(RuntimeError, match="clipped but not used"):
        model(IDS[0])


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_rows_never_part_from_their_history_unnoticed(tmp_path):
    table = ShardedEmbedding(50, 4)
    kept = table.state_dict()
    take_step(table)
    with pytest.raises(ValueError, match=r"Call state_dict\(\) anew"):
        ShardedEmbedding(50, 4).load_state_dict(kept)

    dcp.save(table.state_dict(), checkpoint_id=tmp_path)
    other = ShardedEmbedding(50, 4)
    dcp.load(state := other.state_dict(), checkpoint_id=tmp_path)
    with pytest.raises(RuntimeError, match="Pass it to load_state_dict"):
        other(IDS)
    other.load_state_dict(state)
    assert torch.equal(all_rows(other), all_rows(table))


@pytest.mark.parametrize(
    "options",
    [
        {"num_embeddings": 0},
        {"embedding_dim": 0},
        {"lr": -1},
        {"betas": (0.9, 1.0)},
        {"eps": math.nan},
        {"optimizer": "sgd"},
        {"place": "disk"},
        {"std": -1},
    ],
    ids=str,
)
def test_a_bad_argument_is_named(options):
    [(name, value)] = options.items()
    with pytest.raises(ValueError, match=re.escape(f"{name}={value!r} must")):
        ShardedEmbedding(**{"num_embeddings": 5, "embedding_dim": 4} | options)


def test_other_refusals():
    table = ShardedEmbedding(50, 4)
    for stray in (-1, 50, 2**32):
        with pytest.raises(IndexError, match=f"The id {stray} is out of range"):
            table(torch.tensor([1, stray]))
    with pytest.raises(TypeError, match="ids must be"):
        table(IDS.float())
    with torch.autocast("cpu", torch.float16), pytest.raises(RuntimeError, match="GradScaler"):
        table(IDS)
    with pytest.raises(TypeError, match="takes the model itself"):
        clip_grad_norm_(stock_model().parameters(), 1.0)
    with pytest.raises(ValueError, match=r"shape \(51, 4\), but this table's has \(50, 4\)"):
        table.load_state_dict(ShardedEmbedding(51, 4).state_dict())
    with pytest.raises(ValueError, match="`optimizer` that trained it"):
        table.load_state_dict(ShardedEmbedding(50, 4, optimizer="rowwise").state_dict())
    with pytest.raises(ValueError, match="format version 2, past this release's 1"):
        table.set_extra_state(table.get_extra_state() | {"version": 2})
    with pytest.raises(ValueError, match="place='device'"):
        ShardedEmbedding(50, 4, betas=(0.9, 0.9), place="host")
    on_host = ShardedEmbedding(50, 4, place="host")
    take_step(on_host)
    on_host.optimizer.param_groups[0]["eps"] = 1e-12
    with pytest.raises(ValueError, match="eps above 0 that never changes"):
        take_step(on_host)
    table(IDS).sum().backward()
    with pytest.raises(RuntimeError, match="moved or cast"):
        table.bfloat16()(IDS)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_the_code_in_the_docs_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for code in python_blocks("docs/extending.md", "A table in your own loop"):
        exec(code, names)
    assert names["table"].state_dict()["_extra_state"]["updates"] == 10


@pytest.mark.parametrize("optimizer", ["adamw", "rowwise"])
def test_rows_are_kept_in_fp32_whatever_torchs_default_type_is(optimizer):
    def trained(default):
        torch.manual_seed(0)
        torch.set_default_dtype(default)
        try:
            table = ShardedEmbedding(500, 4, optimizer=optimizer, dtype=torch.bfloat16)
            for ids in ([0, 1], [1], [0]):
                table(torch.tensor(ids)).square().sum().backward()
                table.step()
        finally:
            torch.set_default_dtype(torch.float32)
        return table.shard().state()["raw_weight"]

    assert torch.equal(trained(torch.bfloat16), trained(torch.float32))
