"""The layouts under test, and what each rank runs for them. A job starts once and runs many cases."""

import gc
import importlib.util

import numpy as np
import torch

from collectives import Recorder
from core_bundle import TASKS
from megatron_mome.evaluation.core import score_core
from megatron_mome.evaluation.scorers import TrainerScorer
from megatron_mome.optim.norm import reduce_norm
from megatron_mome.optim.rates import Rates
from megatron_mome.parallel.shard import Shard
from megatron_mome.tables.optimizer import TableAdamW
from megatron_mome.tables.plan import plan_rows
from megatron_mome.tables.table import ShardedTable
from megatron_mome.tables.working_set import WorkingSet
from mome_checkpoints.store.run_folder import RunFolder
from mome_data.tokenizer import Tokenizer
from mome_launch.run.check import record_step
from runs import LargestTensor, join_job, open_session
from variants import EXAMPLE_PLUGIN

BANK = {"bank__entries": 900, "bank__every": 1, "bank__layers": "0,2", "bank__questions": 0.4}
ENGRAM = {
    "memory__kind": "engram",
    "memory__layers": "0,1,3",
    "memory__hash_heads": 2,
    "memory__row_width": 6,
    "memory__convolution": True,
}
MODELS = {
    "top2": {"optim__clip": 0.1},
    "top1": {"memory__top_k": 1, "model__kv_heads": 1},
    "dense": {"memory__kind": "none"},
    "moe": {"moe__experts": 12, "memory__slots": 9},
    "all": {
        "moe__experts": 4,
        "memory__rows": "bigram",
        "memory__bigram_factor": 2,
        "model__tied": True,
        "optim__clip": 0.1,
    },
    "llama": {"model__backbone": "llama", "model__kv_heads": 1, "model__tied": True, "memory__router": "value"},
    "stem": {"model__backbone": "qwen3", "model__heads": 4, "model__kv_heads": 2, "memory__kind": "stem"},
    "token": {"model__backbone": "qwen3", "memory__router": "token", "memory__injection": "hidden"},
    "grouped": {"memory__rows": "grouped", "memory__router": "random", "model__windows": "SL"},
    "value": {"memory__kind": "value"},
    "bigram": {"memory__kind": "bigram", "memory__bigram_factor": 2},
    "rowwise": {"optim__table": "rowwise", "optim__clip": 0.1},
    # Steps read few of its rows, so most of them lag.
    "rare": {"memory__rows": "bigram", "memory__bigram_factor": 30},
    "engram": ENGRAM,
    "speedrun": {"memory__kind": "ngram", "model__copy_window": 20, "train__softmax_groups": 7},
    "ple": {"model__backbone": "llama", "memory__kind": "ple"},
    "content": BANK | {"bank__mode": "content"},
    "slot": BANK | {"bank__mode": "slot", "memory__kind": "none"},
    "plugin": EXAMPLE_PLUGIN,
    "masked": ENGRAM | {"train__document_mask": True, "model__windows": "SL", "moe__experts": 4},
    "masked_bank": BANK | {"train__document_mask": True, "bank__mode": "content", "memory__rows": "bigram"},
    # The first stage has nothing to train.
    "frozen": {"model__backbone": "llama", "model__tied": True, "train__freeze": "backbone", "memory__layers": "3"},
}
OPTIONS = {
    "plain": {},
    "micro1": {"train__micro_rows": 1},
    "megatron": {"parallel__engine": "megatron"},
    "deepspeed": {"parallel__engine": "deepspeed"},
    "recompute": {"train__recompute": True},
    "slots": {"memory__fetch": "slots"},
    "host": {"memory__place": "host"},
    "interleave": {"parallel__interleave": 2},
    "uneven": {"parallel__split": "1,3,0"},
    **{
        f"{key}{size}": {f"parallel__{key}": size}
        for key in ("zero", "table", "pipeline", "expert")
        for size in range(5)
    },
}
# A model, then options. Those marked with a star also skip a step, resume, start fresh and run in bf16.
CASES = {
    1: ["top2 megatron micro1", "all megatron slots", "top2 deepspeed"],
    2: [
        "top2 plain",
        "moe zero0 expert2 table1",
        "all pipeline2",
        "all pipeline2 interleave *",
        "top1 slots table1",
        "all deepspeed *",
        "top2 zero2 slots *",
        "moe zero3 micro1",
        *(f"{model} pipeline2" for model in ("llama", "stem", "token", "grouped", "value", "bigram", "ple", "frozen")),
        "engram pipeline2 recompute",
        "plugin pipeline2 recompute",
        "rare host table1 *",
        "rowwise host slots zero2",
        "plugin slots micro1",
        "plugin zero3",
        "engram zero3 micro1",
        "speedrun pipeline2 *",
        "speedrun zero3 micro1",
        "token zero3",
        "grouped zero2 slots",
        "frozen recompute",
        "content pipeline2 *",
        "content recompute",
        "slot zero3",
        "masked pipeline2 interleave recompute",
        "masked_bank zero2 host",
    ],
    3: [
        "top2 plain *",
        "top1 micro1",
        "rare slots",
        "rowwise table1",
        "dense plain",
        "moe expert3 slots",
        "top2 pipeline3 uneven",
        "dense deepspeed",
        "slot pipeline3 uneven",
        "engram plain *",
        "all zero2",
        "all zero3 recompute *",
    ],
    4: [
        "all pipeline2 expert2 *",
        "moe pipeline2 expert2 interleave recompute table2",
        "moe expert2 slots table2 *",
        "all expert4",
        "all pipeline4 table2",
        "top2 zero3 table2",
        "engram pipeline2 interleave table2",
    ],
}
# `make test` runs these, on two ranks. They have each engine, a pipeline, experts, both ways to fetch, Engram
# and a plug-in.
QUICK_CASES = [
    "top2 plain",
    "moe zero0 expert2 table1",
    "engram pipeline2 recompute",
    "plugin pipeline2 recompute",
    "grouped zero2 slots",
]
GENTLE = {f"optim__{group}_lr": 0.002 for group in ("matrix", "embedding", "table", "skip")}


def uses_deepspeed(case):
    return any(word in case for word in ("deepspeed", "zero2", "zero3"))


def data_of(case, data):
    """Return the data that a case trains on. `data` is one document, so a mask needs the fixture `documents`."""
    return data.parent / "packed23" if case.startswith("masked") else data


def changes_of(case):
    model, *options = case.rstrip(" *").split()
    return {"parallel__engine": "deepspeed" if uses_deepspeed(case) else "megatron"} | {
        key: value for part in [MODELS[model], *map(OPTIONS.get, options)] for key, value in part.items()
    }


def state_of(session):
    return {name: shard.tensor.clone() for shards in session.state().values() for name, shard in shards.items()}


def changed(before, after):
    return [name for name in before if not torch.equal(before[name], after[name])]


def one_case(joined, data, start, out, case):
    def opened(folder=start, **more):
        return open_session(data_of(case, data), folder, joined, **changes_of(case) | more)

    session = opened()
    results = {"samples": session.samples(session.trainer.batcher.samples(session.trainer.steps_done))}
    results["stage"] = session.trainer.layout.stage
    shards = [shard for shards in session.state().values() for name, shard in shards.items() if "table" not in name]
    results["state_bytes"] = sum(shard.tensor.nbytes for shard in shards)
    results["saved_bytes"] = sum(shard.tensor.nbytes for shard in shards if shard.primary)
    with Recorder() as recorder:
        results["validation"] = session.validate()
        results["core"] = score_core(TASKS, TrainerScorer(session.trainer), Tokenizer.load(data / "tokenizer.json"))
        results["step"] = record_step(session, RunFolder(out / "step"))
        results["loads"] = session.trainer.loads.tolist()
        list(session.steps(session.trainer.steps_done + 1))  # with the weights of the step before on their way
    results["calls"] = recorder.calls
    if not case.endswith("*"):
        return results

    # Rank 0's gradient is spoilt, then sound again.
    before, step = state_of(session), session.trainer.steps_done
    weight = next(value for name, value in session.trainer.engine.parameters.items() if name.endswith("output"))
    hook = weight.register_hook(lambda grad: grad * torch.inf if joined[0].rank == 0 else grad)
    (spoilt,) = session.steps(step + 1)
    results["skip"] = spoilt.skipped, changed(before, state_of(session))
    hook.remove()
    session.save_in_background(RunFolder(out / "unbroken"))
    results["skipped_after"] = [result.skipped for result in session.steps(step + 3)]
    session.wait_for_save()
    resumed = opened(out / "unbroken")
    list(resumed.steps(step + 3))
    results["changed_by_resuming"] = changed(state_of(session), state_of(resumed))

    fresh = opened(out / "fresh", **GENTLE)
    results["initial"] = {
        name: shard._replace(tensor=shard.tensor.clone()) for name, shard in fresh.trainer.weights().items()
    }
    results["losses"] = [result.loss for result in fresh.steps(20)]
    results["bf16"] = record_step(opened(train__dtype="bf16", train__micro_rows=1), RunFolder(out / "bf16"))
    return results


def largest_tensor_with_a_large_table(joined, data, folder):
    """From start-up through a step, a save and a resume, as a share of the table."""
    shape = {"parallel__engine": "megatron", "memory__rows": "bigram", "memory__bigram_factor": 120}
    with LargestTensor() as largest:
        session = open_session(data, folder, joined, **shape)
        list(session.steps(1))
        session.save(RunFolder(folder))
        open_session(data, folder, joined, **shape)
    return largest.size / (4 * np.prod(session.trainer.config.table_shape))


def step_with_idle_ranks(joined, data, folder):
    """Of two rows on three ranks, the first owns none. The last asks for none."""
    world, backend = joined
    session = open_session(data, folder, joined)
    layout = session.trainer.layout
    table = ShardedTable((2, 1, 3), (0,), layout, TableAdamW(backend), on_host=True)
    table.store.state().weight.copy_(torch.tensor([10.0, 20.0])[list(table.owned), None, None])
    rows = np.array([[1, 0, 1], [1], []][world.rank], dtype=np.int64)
    plan = plan_rows([{(0,): rows}], 2, [(0,)], layout, backend)
    working_set = WorkingSet([table])
    working_set.fetch(plan, with_grad=True)
    (lookup,) = working_set.lookups(table, plan.micro_batches[(0,)][0], 1)
    read = lookup.table[lookup.rows]
    read.sum().backward()
    working_set.return_grad()
    grad = table.grad[:, 0, 0].tolist()
    table.update(Rates(lr=1.0, betas=(0.8, 0.9), eps=1e-10, weight_decay=0.0))
    session.trainer.steps_done = 1
    session.save(RunFolder(folder), {"weights": {"table": table.shard(table.store.state().weight)}})
    return read[:, 0, 0].tolist(), grad


def three_rank_cases(joined, data, starts, out):
    rank = joined[0].rank
    grads = [Shard.whole(torch.tensor([3.0]), rank == 1), Shard(torch.tensor([[0.0, 4.0, 12.0][rank]]), rank, 3, True)]
    results = {"norm": reduce_norm(grads, torch.ones(1), joined[0]).tolist()}
    results["idle"] = step_with_idle_ranks(joined, data, out / "idle")

    starved = open_session(data, starts / "moe", joined, **changes_of("moe expert3"))
    for mixture in starved.trainer.engine.stages[0].mixtures().values():
        mixture.balance[:2] = 10  # every token goes to the first rank's experts
    results["starved"] = record_step(starved, RunFolder(out / "starved")), starved.trainer.loads.tolist()

    faulty = open_session(data, starts / "top2", joined, **changes_of("top2"))
    table = faulty.trainer.tables["blocks.1.attention.memory.table"]
    (working_set,) = faulty.trainer.working_sets
    returned = working_set.return_grad
    working_set.return_grad = lambda: (returned(), table.grad.mul_(1.01))
    results["faulty"] = record_step(faulty, RunFolder(out / "faulty"))
    return results


def run_cases(joined, data, starts, out, cases, resumed):
    """Return this rank's results by case. `resumed` maps a case to a run from another layout that it starts from."""
    results = {"largest": largest_tensor_with_a_large_table(joined, data, out / "large")}
    for index, case in enumerate(cases):
        if importlib.util.find_spec("deepspeed") or not uses_deepspeed(case):
            start = resumed.get(case, starts / case.split()[0])
            # Each case is a job of its own. Hundreds of idle gloo groups would otherwise take all of a busy machine.
            job = join_job()
            results[case] = one_case(job, data, start, out / str(index), case) | {"start": start}
            job[0].leave()
            gc.collect()
            gc.freeze()  # The next collection need not visit what has survived this one.
    gc.unfreeze()
    if joined[0].size == 3:
        results |= three_rank_cases(joined, data, starts, out)
    return results
