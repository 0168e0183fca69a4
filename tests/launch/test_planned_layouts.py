"""The planner's step times, and the layouts and numbers of GPUs that it chooses by them."""

import pytest

from megatron_mome.planning.cluster import Transfer
from megatron_mome.planning.layouts import fewest_gpus, layouts_that_fit
from megatron_mome.planning.plan import make_estimator
from megatron_mome.settings.fields import SettingsError
from megatron_mome.settings.layout import check_layout
from mome_launch.recipes.files import built_in_recipes, load_recipe
from mome_launch.run.plan import cluster_of
from runs import needs_deepspeed

CLUSTER_RECIPES = [name for name in built_in_recipes() if name.endswith(("_8gpu", "_64gpu"))]


def estimating(recipe, changes, gpus, **hardware):
    settings = load_recipe(recipe, changes)
    check_layout(settings, gpus)
    return settings, make_estimator(settings, None, cluster_of(gpus, **hardware))


def two_nodes(changes=None, **hardware):
    """Return the estimates for two ranks with a network between them, and no table."""
    changes = {"memory.kind": "none", "model.layers": 8, "model.vocab_size": 64} | (changes or {})
    settings, estimate = estimating("small", changes, 2, gpus_per_node=1, link_use=1, **hardware)
    return estimate(settings)


def seconds_on_the_link(figures, gbit):
    return 8 * figures["sent_bytes"]["total"] / (1e9 * gbit)


@pytest.mark.parametrize("recipe", CLUSTER_RECIPES)
def test_each_cluster_recipe_is_the_fastest_layout(recipe):
    gpus = int(recipe.rpartition("_")[2].removesuffix("gpu"))
    assert layouts_that_fit(*estimating(recipe, {}, gpus))[0]["options"] == {}


def test_the_pipelined_recipe_spreads_experts_and_takes_less_memory():
    plain, estimate = estimating("d24_moe_mome_100b_64gpu", {}, 64)
    pipelined = load_recipe("d24_moe_mome_100b_64gpu_pipelined", {})
    check_layout(pipelined, 64)
    assert pipelined.parallel.pipeline > 1 and pipelined.parallel.expert > 1
    assert estimate(pipelined)["memory_bytes"]["total"] < estimate(plain)["memory_bytes"]["total"] / 2


def test_larger_micro_batches_are_tried():
    fastest = layouts_that_fit(*estimating("small", {"memory.kind": "none", "train.micro_rows": 3}, 2))[0]
    assert fastest["options"] == {"train.micro_rows": 16}


@pytest.mark.parametrize(("width", "gpus_per_node"), [(128, 8), (16_384, 8), (16_384, 1)])
def test_the_fewest_gpus_fit_and_fewer_do_not(width, gpus_per_node):
    shape = {"memory.kind": "none", "model.width": width, "model.head_dim": 128}
    settings, estimate = estimating("small", shape, 1, gpus_per_node=gpus_per_node)
    fewest = fewest_gpus(settings, estimate)
    assert (fewest["gpus"] == 1) == (width == 128)
    assert estimate.on(fewest["gpus"])(load_recipe("small", shape | fewest["options"]))["fits"]
    assert not any(layouts_that_fit(settings, estimate.on(fewer)) for fewer in range(1, fewest["gpus"]))


def test_a_model_may_fit_no_number_of_gpus():
    assert fewest_gpus(*estimating("small", {"memory.kind": "none", "model.width": 2**20}, 1)) is None


@pytest.mark.parametrize(("option", "value"), [("latency", float("nan")), ("link_use", 1.5), ("tflops", 0)])
def test_impossible_hardware_is_refused(option, value):
    with pytest.raises(SettingsError, match=f"--{option.replace('_', '-')} {value} must be"):
        cluster_of(1, **{option: value})


def test_a_ring_pays_the_networks_latency_only_between_nodes():
    cluster = cluster_of(64, latency=100)
    across = Transfer("weights", size=0, messages=63, ranks=64, ring=True)
    assert cluster.seconds(across) == pytest.approx(56 * 5e-6 + 7 * 100e-6)
    assert cluster.seconds(across._replace(messages=7, ranks=8)) == pytest.approx(7 * 5e-6)
    assert cluster.seconds(across._replace(messages=7, ranks=8, stride=8)) == pytest.approx(7 * 100e-6)


def test_latency_slows_a_step():
    near, far = (two_nodes(latency=latency)["step_seconds"]["total"] for latency in (10, 10_000))
    assert far > near + 10 * 0.01  # more than ten collectives


def test_compute_hides_only_a_part_of_the_traffic():
    fast = two_nodes(tflops=1, network=10)
    assert 0.25 < fast["step_seconds"]["exchange"] / seconds_on_the_link(fast, 10) < 0.4


def test_no_more_is_hidden_than_one_micro_batch_takes():
    slow = two_nodes({"train.micro_rows": 4}, tflops=1000, network=1, latency=0.001)
    hidden = seconds_on_the_link(slow, 1) - slow["step_seconds"]["exchange"]
    assert hidden == pytest.approx(0.8 * slow["step_seconds"]["compute"] / slow["micro_batches"], rel=0.01)


@needs_deepspeed
def test_deepspeed_is_credited_with_no_overlap():
    figures = two_nodes({"parallel.zero": 2}, tflops=1, network=10)
    assert figures["step_seconds"]["exchange"] > seconds_on_the_link(figures, 10)
