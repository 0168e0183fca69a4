"""What Trainer, PEFT and TRL assume of a causal model that they do not know, and how ours meets that."""

import inspect
import sys
from dataclasses import dataclass
from functools import wraps
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.utils import ModelOutput

from .output import Output

# As for a Llama.
_DEFAULT_LORA_TARGETS = ["query", "value"]
_IGNORED_LABEL = -100
_LOGITS_AT_ONCE = 2**25


def introduce(model_type: str, class_name: str) -> None:
    """Enter the model in the lists that these libraries keep by name, and that remote code is not added to."""
    # Under label smoothing, Trainer shifts the labels only for a class in this list.
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type] = class_name
    # Importing PEFT takes seconds. A program that imports it later is told by PEFT to name its targets.
    if (peft := sys.modules.get("peft")) is not None:
        peft.LoraModel.target_module_mapping.setdefault(model_type, _DEFAULT_LORA_TARGETS)


@dataclass
class TokenScores(ModelOutput):
    """The fields of TRL's `FusedCausalLMOutput`. All but the loss are [batch, positions], and zero without a label."""

    loss: Tensor | None = None
    log_probs: Tensor | None = None
    entropy: Tensor | None = None
    log_sum_sq_probs: Tensor | None = None
    mean_logits: Tensor | None = None
    is_top1: Tensor | None = None
    label_mask: Tensor | None = None


def with_copies_if_from_trl(forward: Any) -> Any:
    """Return what to set as `forward` of a model with a bank or a copy head, when a tool sets this one.

    TRL's trainers set one that multiplies the last state by the head's matrix, and so would leave out the copies.
    """
    function = getattr(forward, "__func__", None)
    if not getattr(function, "__globals__", {}).get("__name__", "").startswith("trl."):
        return forward
    assert function is not None
    temperature = inspect.getclosurevars(function).nonlocals.get("temperature")
    if temperature is None or "fused_lm_head" not in inspect.signature(function, follow_wrapped=False).parameters:
        raise ValueError(
            "This release of TRL would score the model's head alone, without the tokens that its bank or copy head "
            "offers. Use TRL 1.21, or transformers' Trainer."
        )

    @wraps(function)
    def forward_with_copies(model: Any, *args: Any, fused_lm_head: bool = False, **kwargs: Any) -> Any:
        if fused_lm_head:
            return _score_labels(model, temperature, *args, **kwargs)
        return function(model, *args, **kwargs)

    return MethodType(forward_with_copies, forward.__self__)


def refuse_distillation(caller: str) -> None:
    """Refuse a model with a bank or a copy head, if the module that asks for its head is TRL's distillation."""
    if caller.startswith("trl.") and "distillation" in caller:
        raise ValueError(
            "TRL's DistillationTrainer would score the model's head alone, without the tokens that its bank or copy "
            "head offers. To distil with this model, let the teacher write answers, and train on them with SFTTrainer."
        )


def _score_labels(
    model: Any,
    temperature: float,
    *args: Any,
    labels: Tensor,
    shift_labels: Tensor | None = None,
    num_items_in_batch: Tensor | int | None = None,
    **kwargs: Any,
) -> TokenScores:
    """Do what TRL's forward pass does with `fused_lm_head`, which also never holds all logits."""
    for name in ("support_ids", "score_ids"):
        if kwargs.get(name) is not None:
            raise ValueError(f"A model with a bank or a copy head cannot be scored with {name}.")
    output = model.output_of(model.base_model(*args, **kwargs | {"use_cache": False, "return_dict": True}))
    if shift_labels is None:
        output, shift_labels = output.at(slice(None), slice(-1)), labels[:, 1:]
    is_scored = shift_labels != _IGNORED_LABEL
    output, targets = output.at(is_scored), shift_labels[is_scored]

    step = max(1, _LOGITS_AT_ONCE // output.config.vocab_size)
    # There is a block even with no label, so that the loss has a gradient.
    blocks = [slice(start, start + step) for start in range(0, max(1, len(targets)), step)]
    scored = [checkpoint(_score, output.at(each), targets[each], temperature, use_reentrant=False) for each in blocks]
    fields = {}
    for name in scored[0]:
        values = torch.cat([block[name] for block in scored])
        fields[name] = values.new_zeros(is_scored.shape).masked_scatter(is_scored, values)
    count = is_scored.sum().clamp(min=1) if num_items_in_batch is None else num_items_in_batch
    return TokenScores(loss=-fields["log_probs"].sum() / count, label_mask=is_scored, **fields)


def _score(output: Output, targets: Tensor, temperature: float) -> dict[str, Tensor]:
    """Return the fields of `TokenScores` for the targets [tokens] of a flat output."""
    logits = output.logits / temperature
    log_probs = logits.log_softmax(-1)
    return {
        "log_probs": log_probs.gather(1, targets[:, None])[:, 0],
        "entropy": -(log_probs.exp() * log_probs).sum(1),
        "log_sum_sq_probs": (2 * log_probs.detach()).logsumexp(1),
        "mean_logits": logits.detach().mean(1),
        "is_top1": logits.argmax(1) == targets,
    }
