"""Takes tokens to experts on other ranks and back, through megatron-core's all-to-all dispatcher."""

from megatron.core import parallel_state
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.moe_utils import get_default_pg_collection
from megatron.core.transformer.moe.token_dispatcher import MoEAlltoAllTokenDispatcher
from torch import Tensor

from megatron_mome.backend import Backend
from megatron_mome.engines.megatron_shim import on_device, quiet
from megatron_mome.model.config import ModelConfig
from megatron_mome.model.dispatch import RunExperts, choice_map
from megatron_mome.parallel.world import share


class ExpertExchange:
    """Stands in for `dispatch_locally`. All layers share one, since a call ends before the next begins."""

    def __init__(self, config: ModelConfig, backend: Backend) -> None:
        ranks = parallel_state.get_expert_model_parallel_world_size()
        held = share(config.experts, parallel_state.get_expert_model_parallel_rank(), ranks)
        with quiet(), on_device(backend.device):
            options = TransformerConfig(
                num_layers=1,
                hidden_size=config.width,
                num_attention_heads=1,
                num_moe_experts=config.experts,
                moe_ffn_hidden_size=config.expert_width,
                moe_router_topk=config.experts_per_token,
                moe_router_score_function="sigmoid",
                moe_token_dispatcher_type="alltoall",
                expert_model_parallel_size=ranks,
                add_bias_linear=False,
            )
            self._dispatcher = MoEAlltoAllTokenDispatcher(len(held), list(held), options, get_default_pg_collection())

    def __call__(self, x: Tensor, scores: Tensor, chosen: Tensor, run_experts: RunExperts) -> Tensor:
        dispatcher = self._dispatcher
        sorted_here = dispatcher.dispatch_preprocess(x, choice_map(chosen, scores.shape[1]), scores)
        rows, counts, row_scores = dispatcher.dispatch_postprocess(*dispatcher.token_dispatch(*sorted_here))
        outputs = run_experts(rows, row_scores, counts.to(rows.device, non_blocking=True))
        return dispatcher.combine_postprocess(dispatcher.token_combine(dispatcher.combine_preprocess(outputs)))
