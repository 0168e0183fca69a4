"""The built-in recipes against the figures of the MoME paper's configurations."""

import math

import pytest

from megatron_mome.model.size import count_parameters, flops_per_token
from megatron_mome.model.transformer import unallocated
from megatron_mome.optim.schedule import Schedule
from megatron_mome.settings.architecture import model_config, shape_settings
from megatron_mome.settings.build import build_settings
from megatron_mome.training.build import with_steps
from mome_launch.recipes.files import built_in_recipes, load_recipe

# Parameters, FLOPs per token where known, and steps.
D12 = {
    "d12_base": (135_266_328, 887_095_296, 6450),
    "d12_bigram": (286_262_436, 887_102_208, 6450),
    "d12_vembedding": (286_262_424, 887_102_208, 6450),
    "d12_mome_c1_m6": (286_428_528, 888_098_832, 6443),
    "d12_mome_c2_m12": (286_594_632, 889_095_456, 6436),
    "d12_mome_c4_m24": (286_926_840, 891_088_704, 6421),
    "d12_mome_c1_m12": (437_589_576, 889_095_456, 6436),
    "d12_mome_c2_m24": (437_921_784, 891_088_704, 6421),
    "d12_mome_c4_m48": (438_586_200, 895_075_200, 6393),
    "d12_mome_bigram_n6_m6": (286_428_528, 888_098_832, 6443),
    "d12_mome_bigram_n12_m6": (437_423_472, 888_098_832, 6443),
    "d12_mome_bigram_n6_m12": (437_589_576, 889_095_456, 6436),
    "d12_mome_bigram_n12_m12": (739_579_464, 889_095_456, 6436),
    "d12_mome_bigram_n24_m6": (739_413_360, 888_098_832, 6443),
    "d12_mome_bigram_n6_m24": (739_911_672, 891_088_704, 6421),
    "d12_bigram_n3": (210_764_964, None, 6450),
    "d12_bigram_n12": (437_257_380, None, 6450),
    "d12_bigram_n24": (739_247_268, None, 6450),
    "d12_mome_c1_m3": (210_848_004, None, 6447),
    "d12_mome_c1_m24": (739_911_672, None, 6421),
}
LLAMA_QWEN3 = {
    # 6 x (125,077,824 - 32,768 x 576) + 12 x 576 x 30 x 2,048
    "125m_base": (125_077_824, 1_061_894_016, 9536),
    "125m_stem": (866_781_504, None, 9536),
    "125m_vembedding": (219_451_104, None, 9536),
    "125m_mome_a1_3": (219_454_029, None, 9536),
    "125m_mome_a2_6": (313_828_794, None, 9536),
    "350m_base": (377_549_760, None, 38_146),
    "350m_stem": (1_680_405_440, None, 38_146),
    "350m_vembedding": (545_324_480, None, 38_146),
    "350m_mome_a2_5": (545_329_680, None, 38_146),
    "350m_mome_a2_10": (713_107_040, None, 38_146),
    # 6 x (474,021,888 - 32,768 x 1,024) + 12 x 2,048 x 28 x 2,048
    "0p6b_base": (474_021_888, 4_052_090_880, 38_146),
    "0p6b_stem": (1_839_267_840, None, 38_146),
    "0p6b_vembedding": (943_787_520, None, 38_146),
    "0p6b_mome_a2_8": (944_705_920, None, 38_146),
}
D24 = {
    "d24_base": (780_140_592, 5_284_823_040, 21_655),
    "d24_vembedding": (1_384_124_976, 5_284_850_688, 21_655),
    "d24_mome": (1_386_780_912, 5_300_786_304, 21_589),
    "d24_mome_token_router": (1_386_780_912, 5_300_786_304, 21_589),
    "d24_mome_random_router": (1_384_124_976, 5_284_850_688, 21_655),
    "d24_bigram": (1_384_125_000, 5_284_850_688, 21_655),
    "d24_moe6": (1_384_341_552, 5_286_150_144, 21_649),
    "d24_moe6_mome": (1_990_981_872, 5_302_113_408, 21_584),
}
SIZES = D12 | LLAMA_QWEN3 | D24 | {f"{name}_100b": (*sizes[:2], 200_000) for name, sizes in D24.items()}


def resolved(recipe, **changes):
    settings = load_recipe(recipe, {key.replace("__", "."): value for key, value in changes.items()})
    return with_steps(settings, 32768, 2048), model_config(settings, 32768, 2048)


@pytest.mark.parametrize("recipe", SIZES)
def test_recipes_have_the_papers_sizes(recipe):
    settings, config = resolved(recipe)
    parameters, flops, steps = SIZES[recipe]
    assert (count_parameters(config), settings.train.steps) == (parameters, steps)
    assert flops in (None, flops_per_token(config))


@pytest.mark.parametrize(
    ("dense", "mome"), [("d12_dense_matched", "d12_mome_c1_m6"), ("d24_dense_matched", "d24_mome")]
)
def test_dense_controls_match_on_total_parameters(dense, mome):
    assert count_parameters(resolved(dense)[1]) == pytest.approx(SIZES[mome][0], rel=0.02)


def test_d12_engram_has_momes_table_and_counts_its_products():
    (_, config), (_, mome) = resolved("d12_engram"), resolved("d12_mome_c1_m6")
    table = math.prod(config.table_shape)
    assert table == pytest.approx(len(mome.table_layers) * math.prod(mome.table_shape), rel=1e-3)
    # Each of two layers has a key and a value from 16 rows of 64 channels, and two gains. A convolution has 4 taps and
    # a gain.
    parameters, flops, _ = D12["d12_base"]
    plain = 2 * (2 * 768 * 16 * 64 + 2 * 768)
    for convolution, dense in ((False, plain), (True, plain + 2 * 5 * 768)):
        _, config = resolved("d12_engram", memory__convolution=convolution)
        assert (count_parameters(config), flops_per_token(config)) == (parameters + table + dense, flops + 6 * dense)


@pytest.mark.parametrize("size", ["d12", "d24"])
def test_speedrun_at_the_papers_sizes_adds_its_parts_to_the_base(size):
    (settings, config), (_, base), (_, small) = map(resolved, (f"{size}_speedrun", f"{size}_base", "speedrun"))
    assert (config.backbone, config.memory, config.copy_window) == (small.backbone, small.memory, small.copy_window)
    # Two gates, and the copy head's five numbers with their biases.
    added = math.prod(config.table_shape) + 2 * config.width + 5 * (config.width + 1)
    assert count_parameters(config) == count_parameters(base) + added
    assert settings.data.corpus == "any"


@pytest.mark.parametrize("recipe", built_in_recipes())
def test_a_shape_survives_the_way_through_settings(recipe):
    shape = shape_settings(model_config(load_recipe(recipe, {}), 32768, 2048))
    assert shape_settings(model_config(build_settings(shape), 32768, 2048)) == shape


@pytest.mark.parametrize(
    ("recipe", "role", "lr", "beta", "decay"),
    [
        ("125m_base", "tied_embedding", 0.3 * 1.1547, 0.95, 0),
        ("125m_mome_a2_6", "table", 0.1 * 1.1547, 0.95, 0.001),
        ("350m_stem", "table", 0.3 * 0.8944, 0.95, 0),
        ("350m_base", "gain", 0.02 * 0.8944, 0.95, 0),
        ("0p6b_base", "tied_embedding", 0.004 * 0.866, 0.95, 0),
        ("0p6b_vembedding", "table", 0.2 * 0.866, 0.995, 0.001),
        ("d12_bigram", "table", 0.2, 0.995, 0),
        ("d12_bigram", "memory_scale", 0.5, 0.95, 0),
    ],
)
def test_each_family_has_the_papers_rates(recipe, role, lr, beta, decay):
    settings, config = resolved(recipe)
    declared = unallocated(config).declarations()
    (group,) = {each.weight.group for name, each in declared.items() if name.endswith(role)}
    rule = Schedule(settings, config).adam(group, 1000)
    assert (rule["lr"], rule["betas"][1], rule["weight_decay"]) == pytest.approx((lr, beta, decay), rel=1e-4)


def test_the_budget_that_is_stated_last_holds():
    assert resolved("d12_base", train__steps=7)[0].train.steps == 7
    assert resolved("d12_base", train__tokens=10**9)[0].train.steps == 1907
    assert resolved("tiny", train__tokens=12 * 2048 * 5)[0].train.steps == 5
    assert resolved("d24_base_100b", train__flops=6e19)[0].train.steps == 21_655
    assert resolved("tiny", train__flops=1e18, train__tokens=12 * 2048 * 5)[0].train.steps == 5
