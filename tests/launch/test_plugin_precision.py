"""Vectors stay fp32 in a bf16 model, and a backbone that multiplies by one need not cast the result."""

import pytest

from runs import losses, train

UNCAST_BACKBONE = """
import torch.nn.functional as F

from megatron_mome.model.plugin import ONE, Backbone, Linear, Weight, by_fan_in


def scale(channels):
    return Weight((channels,), start=ONE, group="vector")


class Uncast(Backbone, name="uncast"):
    def input_weights(self, config):
        mixer = Linear((config.width, config.width), start=by_fan_in(config.width), group="matrix", bias=True)
        return {"scale": scale(config.width), "mixer": mixer}

    def attention_weights(self, config):
        return super().attention_weights(config) | {"scale": scale(config.head_dim)}

    def embed(self, model, x, embedded, positions):
        return model.mixer(x) * model.scale

    def enter_block(self, block, x, embedded):
        return x * block.attention_gain

    def norm(self, owner, place, x):
        return F.rms_norm(x, x.shape[-1:], eps=1e-6) * getattr(owner, f"{place}_gain")

    def place_heads(self, attention, q, k, cos, sin):
        return q * attention.scale, k * attention.scale

    def block(self, block, x, sublayers):
        return self.norm(block, "feed_forward", super().block(block, x, sublayers))
"""


def test_a_backbone_that_never_casts_trains_in_bf16_as_in_fp32(data, tmp_path):
    plugin = tmp_path / "uncast.py"
    plugin.write_text(UNCAST_BACKBONE)
    settings = {"run__plugins": str(plugin), "model__backbone": "uncast", "train__steps": 2, "eval__tokens": 64}
    for dtype in ("fp32", "bf16"):
        train(data, tmp_path / dtype, train__dtype=dtype, **settings)
    assert losses(tmp_path / "bf16") == pytest.approx(losses(tmp_path / "fp32"), rel=1e-2)
