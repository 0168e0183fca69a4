"""Every layout equals one process. Each world size starts once and runs all its cases."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megatron_mome.optim.norm import reduce_loss_and_norm
from megatron_mome.parallel.shard import Shard
from megatron_mome.tables.plan import plan_rows
from megatron_mome.tables.table import ShardedTable
from mome_checkpoints.manifest import Provenance
from mome_checkpoints.run_folder import RunFolder
from mome_checkpoints.store import save_checkpoint
from runs import assert_same_bits, open_session, relative_error, run_ranks, stored_tensors, train

MODELS = {
    "top2": {"optim__clip": 0.1},
    "top1": {"memory__top_k": 1, "model__kv_heads": 1},
    "none": {"memory__kind": "none"},
}
GENTLE = {f"optim__{group}_lr": 0.002 for group in ("matrix", "embedding", "table", "skip")}


def state_of(trainer):
    shards = trainer.weights() | trainer.optimizer_state()
    return {name: shard._replace(tensor=shard.tensor.clone()) for name, shard in shards.items()}


def join_shards(by_rank):
    """Whole tensors from each rank's shards. Replicated ones must be the same bits everywhere."""
    whole = {}
    for name, first in by_rank[0].items():
        parts = [shards[name].tensor for shards in by_rank]
        assert not first.replicated or all(torch.equal(part, first.tensor) for part in parts), name
        whole[name] = first.tensor if first.replicated else torch.cat(parts)
    return whole


def one_step(session, spoil=None):
    trainer = session.trainer
    restored = state_of(trainer)
    samples = session.samples(trainer.batcher.samples(trainer.steps_done))
    batch = trainer.batcher.prepare(samples)
    loss, norm = trainer.compute_gradients(batch).tolist()
    if spoil:
        trainer.tables[1].grad *= spoil
    grads = {item.name: Shard.whole(item.grad.clone()) for item in trainer.engine.owned}
    for layer, table in trainer.tables.items():
        dense = torch.zeros_like(table.weight).index_copy(0, batch.plan.touched, table.grad)
        grads[trainer.config.table_names[layer]] = table.shard(dense)
    trainer.apply_gradients(batch, norm)
    results = {"restored": restored, "samples": samples, "grads": grads, "state": state_of(trainer)}
    return results | {"loss": loss, "norm": norm, "validation": session.validate()}


def differences(by_rank, expected):
    """The names of what is not equal, in the sense of docs/guarantees.md."""
    names = [key for key in ("loss", "norm") if any(abs(got[key] / expected[key] - 1) > 1e-5 for got in by_rank)]
    for kind in ("grads", "state"):
        for name, tensor in join_shards([got[kind] for got in by_rank]).items():
            limit = 1e-3 if kind == "state" and ":" not in name else 1e-4
            if not relative_error(tensor, expected[kind][name].tensor) <= limit:
                names.append(f"{kind} {name}")
    return names


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        sizes = [leaf.nbytes for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        self.size = max([self.size, *sizes])
        return result


def largest_tensor_with_a_large_table(joined, data, folder):
    """From start-up through a step, a save and a resume, as a share of the table."""
    shape = {
        "model__layers": 1,
        "model__width": 128,
        "model__head_dim": 128,
        "memory__slots": 128,
        "train__batch_rows": 3,
    }
    with LargestTensor() as largest:
        session = open_session(data, folder, joined, **shape)
        list(session.steps(1))
        session.save(RunFolder(folder))
        open_session(data, folder, joined, **shape)
    return largest.size / (4 * np.prod(session.trainer.config.table_shape))


def poisoned_step(joined, data, folder):
    session = open_session(data, folder, joined, **MODELS["top2"])
    before = state_of(session.trainer)
    if joined[0].rank == joined[0].size - 1:
        session.trainer.engine.model.blocks[2].feed_forward.up.register_hook(lambda grad: grad * torch.inf)
    (result,) = session.steps(session.trainer.steps_done + 1)
    return result.skipped, session.trainer.updates_done, before, state_of(session.trainer)


def step_with_idle_ranks(joined, data, folder):
    """Of two rows on three ranks, the first owns none. The last asks for none."""
    world, backend = joined
    table = ShardedTable((2, 1, 3), world, backend)
    table.weight.copy_(torch.tensor([10.0, 20.0])[list(table.owned), None, None])
    plan = plan_rows(np.array([[[1, 0, 1], [1], []][world.rank]], dtype=np.int64), 2, world, backend)
    table.fetch(plan, with_grad=True)
    lookup = table.lookup(plan.micro_batches[0])
    read = lookup.table[lookup.rows]
    read.sum().backward()
    table.return_grad(plan)
    grad = table.grad[:, 0, 0].tolist()
    table.update(plan, lr=1.0, betas=(0.8, 0.9), eps=1e-10, weight_decay=0.0, step=1)
    groups = {"weights": {"table": table.shard(table.weight)}}
    save_checkpoint(RunFolder(folder), Provenance(1, 1, {}, "", ""), groups, {}, data / "tokenizer.json", world)
    return read[:, 0, 0].tolist(), grad


def all_cases(joined, data, starts, out):
    world = joined[0]
    results = {
        (name, micro_rows): one_step(open_session(data, starts / name, joined, **model, train__micro_rows=micro_rows))
        for name, model in MODELS.items()
        for micro_rows in (1, 4)
    }
    results["spoiled"] = one_step(open_session(data, starts / "top2", joined, **MODELS["top2"]), spoil=1.01)
    results["poisoned"] = poisoned_step(joined, data, starts / "top2")
    fresh = open_session(data, out / "fresh", joined, **GENTLE)
    results["initial"] = state_of(fresh.trainer)
    results["losses"] = [result.loss for result in fresh.steps(20)]
    fresh.save(RunFolder(out / "fresh"))
    results["final"] = state_of(fresh.trainer)
    results["largest"] = largest_tensor_with_a_large_table(joined, data, out / "large")
    if world.size == 3:
        shards = [torch.tensor([[[0.0], [4.0], [12.0]][world.rank]])]
        results["norm"] = reduce_loss_and_norm(torch.tensor(1.0), [torch.tensor([3.0])], shards, world).tolist()
        results["idle"] = step_with_idle_ranks(joined, data, out / "idle")
    return results


@pytest.fixture(scope="module")
def starts(data, tmp_path_factory):
    """Checkpoints from one process, placed so that the next step crosses the end of an epoch."""
    folder = tmp_path_factory.mktemp("starts")
    epoch = len(open_session(data, folder).dataset.train)
    step = next(step for step in range(3, 20) if step * 11 % epoch + 11 > epoch)
    for name, model in MODELS.items():
        train(data, folder / name, run__stop_after=step, **model)
    return folder


@pytest.fixture(scope="module")
def expected(data, starts):
    return {name: one_step(open_session(data, starts / name, **MODELS[name], train__micro_rows=11)) for name in MODELS}


@pytest.fixture(scope="module")
def launched(data, starts, tmp_path_factory):
    outs = {ranks: tmp_path_factory.mktemp(f"ranks{ranks}") for ranks in (1, 2, 3)}
    return {ranks: (run_ranks(all_cases, ranks, data, starts, out), out) for ranks, out in outs.items()}


@pytest.fixture(params=[1, 2, 3])
def ranks(request, launched):
    """Maps a case to each rank's result."""
    results, out = launched[request.param]
    return {"out": out} | {case: [result[case] for result in results] for case in results[0]}


@pytest.mark.parametrize("micro_rows", [1, 4])
@pytest.mark.parametrize("model", MODELS)
def test_a_resumed_step_equals_one_process(ranks, expected, starts, model, micro_rows):
    got, wanted = ranks[model, micro_rows], expected[model]
    assert_same_bits(join_shards([rank["restored"] for rank in got]), stored_tensors(starts / model))
    assert np.array_equal(np.concatenate([rank["samples"] for rank in got]), wanted["samples"])
    assert differences(got, wanted) == []
    (score, usage), (wanted_score, wanted_usage) = got[-1]["validation"], wanted["validation"]
    assert score == pytest.approx(wanted_score, rel=1e-5)
    assert [layer.gate for layer in usage.values()] == pytest.approx(
        [layer.gate for layer in wanted_usage.values()], 1e-4
    )


def test_an_error_of_one_percent_in_one_table_is_found(ranks, expected):
    assert "grads blocks.1.attention.memory.table" in differences(ranks["spoiled"], expected["top2"])


def test_runs_from_the_start_have_the_same_weights_and_losses(ranks, data, tmp_path):
    alone = open_session(data, tmp_path, **GENTLE)
    assert_same_bits(join_shards(ranks["initial"]), join_shards([state_of(alone.trainer)]))
    assert ranks["losses"][0] == pytest.approx([result.loss for result in alone.steps(20)], rel=1e-3)


def test_one_process_restores_what_several_saved(ranks, data, tmp_path):
    shutil.copytree(ranks["out"] / "fresh", tmp_path / "moved")
    restored = state_of(open_session(data, tmp_path / "moved").trainer)
    assert_same_bits(join_shards([restored]), join_shards(ranks["final"]))


def test_no_rank_ever_holds_more_than_its_share_of_a_table(ranks):
    assert max(ranks["largest"]) == pytest.approx(1 / len(ranks["largest"]))


def test_all_ranks_skip_a_step_that_one_rank_spoils(ranks, starts):
    for skipped, updates, before, after in ranks["poisoned"]:
        assert skipped
        assert updates == RunFolder(starts / "top2").steps()[-1]
        assert all(torch.equal(before[name].tensor, after[name].tensor) for name in before)


def test_the_norm_counts_replicas_once_and_shards_in_full(launched):
    assert [result["norm"] for result in launched[3][0]] == [[3, 13]] * 3


def test_ranks_that_own_or_want_no_rows_finish_the_step_and_the_save(launched):
    results, out = launched[3]
    assert [result["idle"] for result in results] == [([20, 10, 20], []), ([20], [1]), ([], [3])]
    assert stored_tensors(Path(out, "idle"))["table"][:, 0, 0].tolist() == pytest.approx([9, 19])


def test_the_loss_is_a_mean_over_scored_tokens(data, starts):
    session = open_session(data, starts / "top2", train__micro_rows=1)
    trainer, rows = session.trainer, session.samples(range(2))
    rows[1, 6:] = -1
    batch = trainer.batcher.prepare(rows)  # nine of its micro-batches have nothing to score
    each = trainer.evaluate(batch)
    assert int(each.count_nonzero()) == batch.scored_tokens == 23 + 5
    assert float(trainer.compute_gradients(batch)[0]) == pytest.approx(float(each.sum()) / 28)
    assert trainer.compute_gradients(trainer.batcher.prepare(rows[:0])).tolist() == [0, 0]
