"""What the dense weights cost on the wire, and when they travel. `test_layouts.py` holds the numbers that result."""

import random
from collections import Counter
from unittest import mock

import pytest
import torch

from collectives import BytesSent, Recorder
from megatron_mome.engines.buckets import Buckets, DenseWeight
from megatron_mome.parallel.world import World
from mome_checkpoints.store.run_folder import RunFolder
from mome_launch.run.check import compare_with_one_process, record_step
from runs import open_session, run_ranks, train

DENSE = {"memory__kind": "none", "model__layers": 4, "train__batch_rows": 12, "train__micro_rows": 2}
DENSE["model__kv_heads"] = 1  # so that whole matrices do not fill three equal slots, and parts are handed over


def blocks_of(layers, width):
    shapes = [(width, width)] * 4 + [(4 * width, width), (width, 4 * width)]
    weights = [DenseWeight("embedding", (32768, width), 0, True), DenseWeight("head", (32768, width), 99, True)]
    return weights + [
        DenseWeight(f"{layer}.{index}", shape, 1 + layer, False)
        for layer in range(layers)
        for index, shape in enumerate(shapes)
    ]


def slot_of(buckets, bucket, rank):
    size = (bucket.place.stop - bucket.place.start) // buckets.ranks
    return set(range(bucket.place.start + rank * size, bucket.place.start + (rank + 1) * size))


@pytest.mark.parametrize("seed", range(40))
def test_each_number_has_one_owner_and_lies_in_its_slot_or_is_handed_over(seed):
    draw = random.Random(seed)
    weights = [
        DenseWeight(str(index), (draw.randint(1, 40), draw.randint(1, 20)), draw.randint(0, 12), draw.random() < 0.2)
        for index in range(draw.randint(1, 20))
    ]
    buckets = Buckets(weights, ranks=draw.randint(1, 9))
    slots = [set().union(*(slot_of(buckets, each, rank) for each in buckets.in_order)) for rank in range(buckets.ranks)]
    reached = [set(slot) for slot in slots]
    for place, holder, owner in buckets.handovers:
        assert set(range(place.start, place.stop)) <= slots[holder]
        reached[owner] |= set(range(place.start, place.stop))

    owners = Counter()
    for weight in weights:
        start, width = buckets.places[weight.name].start, weight.shape[1]
        for rank in range(buckets.ranks):
            rows = buckets.owned_rows(weight.name, rank)
            owned = range(start + rows.start * width, start + rows.stop * width)
            assert set(owned) <= reached[rank]
            owners.update(owned)
    assert list(owners.values()) == [1] * sum(weight.size for weight in weights)
    first_uses = [bucket.weights[0].use for bucket in buckets.in_order]
    assert first_uses == sorted(min(weight.use for weight in bucket.weights) for bucket in buckets.in_order)


@pytest.mark.parametrize("ranks", [2, 3, 8, 16, 64, 512])
def test_at_any_number_of_ranks_d24_has_eleven_buckets_and_each_number_is_sent_at_most_once(ranks):
    weights = blocks_of(24, 1536)
    buckets = Buckets(weights, ranks)
    handed_over = sum(place.stop - place.start for place, _, _ in buckets.handovers)
    sent_by_a_rank = (buckets.size * (ranks - 1) + handed_over) / ranks
    assert len(buckets.in_order) == 11
    assert sent_by_a_rank < sum(weight.size for weight in weights)


@pytest.mark.parametrize(("ranks", "squares"), [(2, 144), (8, 36), (64, 6)])
def test_owners_have_even_shares_of_d24s_matrices(ranks, squares):
    """At 64 ranks, 48 own one matrix of four squares, which leaves six single ones for each of the other 16."""
    buckets, held = Buckets(blocks_of(24, 1536), ranks), Counter()
    for name, owner in buckets.owners.items():
        held[owner] += buckets.weights[name].size
    assert max(held.values()) <= squares * 1536**2


def timeline_of_a_step(session):
    """Return the order in which blocks run, and in which the dense exchange starts and waits."""
    events = []

    def noting(name):
        start = getattr(World, f"start_{name}")

        def started(world, tensor):
            events.append(name)
            wait = start(world, tensor)
            return lambda: (events.append(f"wait for {name}"), wait())

        return mock.patch.object(World, f"start_{name}", started)

    def note_block(block, inputs, outputs):
        events.append("forward")
        outputs[0].register_hook(lambda _: events.append("backward"))

    for block in session.trainer.engine.stages[0].blocks.values():
        block.register_forward_hook(note_block)
    with noting("all_gather"), noting("reduce_scatter"):
        list(session.steps(1))
        events.clear()
        list(session.steps(2))
    return events


def order_of_collectives(data, out, joined, leaves_a_weight_unused):
    session = open_session(data, out / "unused", joined, **DENSE)
    session.trainer.engine.parameters["blocks.1.attention.output"].requires_grad_(not leaves_a_weight_unused)
    with Recorder() as recorder:
        list(session.steps(1))
    return [call[0] for call in recorder.calls]


def exchange_on_ranks(joined, data, start, out):
    wide = {"model__width": 128, "model__kv_heads": 4, "train__dtype": "bf16"}
    session = open_session(data, out / "unused", joined, **DENSE | wide)
    with BytesSent() as sent:
        list(session.steps(1))
    parameters = sum(each.numel() for each in session.trainer.engine.parameters.values())
    results = {"bytes": sent.total / parameters}
    results["timeline"] = timeline_of_a_step(open_session(data, out / "unused", joined, **DENSE))

    results["orders"] = [order_of_collectives(data, out, joined, unused) for unused in (False, joined[0].rank == 1)]

    # gloo can also run the collective that NCCL is given, though at twice the bytes.
    with mock.patch.object(World, "_has_reduce_scatter", return_value=True), Recorder() as recorder:
        results["step"] = record_step(open_session(data, start, joined, **DENSE), RunFolder(out / "step"))
    results["operations"] = {call[0] for call in recorder.calls}
    return results


@pytest.fixture(scope="module")
def start(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("start")
    train(data, folder, run__stop_after=3, **DENSE)
    return folder


@pytest.fixture(scope="module")
def on_three_ranks(data, start, tmp_path_factory):
    return run_ranks(exchange_on_ranks, 3, data, start, tmp_path_factory.mktemp("out"))


@pytest.mark.slow
def test_a_dense_parameter_costs_a_rank_under_six_bytes_in_bf16(on_three_ranks):
    """Two thirds of the six leave a rank of three, and handovers add a little."""
    assert 4 <= sum(rank["bytes"] for rank in on_three_ranks) / 3 < 4.5


@pytest.mark.slow
def test_weights_arrive_behind_the_first_forward_pass_and_gradients_leave_behind_the_last_backward(on_three_ranks):
    arrives, leaves = "wait for all_gather", "reduce_scatter"
    first = [arrives, *[arrives, "forward"] * 4, arrives, *["backward"] * 4]
    last = [*["forward"] * 4, leaves, *["backward", leaves] * 4, leaves]
    for rank in on_three_ranks:
        assert rank["timeline"] == [*first, *last, *["wait for reduce_scatter"] * 6, *["all_gather"] * 6]


@pytest.mark.slow
def test_the_reduce_scatter_that_gpus_use_gives_the_step_of_one_process(on_three_ranks, data, start):
    got, alone = on_three_ranks[0], open_session(data, start, **DENSE)
    differences = compare_with_one_process(got["step"], alone.settings, alone.dataset, alone.trainer.backend)
    assert "_reduce_scatter_base_" in got["operations"]
    assert [difference for difference in differences if not difference.equal] == []


@pytest.mark.slow
def test_a_weight_that_one_rank_does_not_use_leaves_the_order_of_collectives_alone(on_three_ranks):
    usual, with_an_unused_weight = on_three_ranks[1]["orders"]
    assert with_an_unused_weight == usual


def test_a_second_gradient_from_one_micro_batch_is_refused(data, tmp_path):
    """Its bucket would have left without it."""
    session = open_session(data, tmp_path, parallel__engine="megatron", **DENSE)
    list(session.steps(1))
    with pytest.raises(RuntimeError, match="head got two gradients"):
        torch.sum(session.trainer.engine.parameters["head"]).backward()
    session.world.leave()
