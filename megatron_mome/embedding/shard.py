"""One rank's share of a table whose rows are not known until the forward pass asks for them."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import NoReturn

import numpy as np
import torch
from torch import Tensor

from megatron_mome.embedding.gradient import GradientSum, RowGradient
from megatron_mome.embedding.ranks import FORWARD, STEP, Ranks
from megatron_mome.model.memory_layer import Lookup
from megatron_mome.optim.history import History
from megatron_mome.optim.norm import reduce_norm
from megatron_mome.optim.rates import Rates
from megatron_mome.tables.optimizer import TableOptimizer
from megatron_mome.tables.plan import RowPlan, plan_rows
from megatron_mome.tables.table import ShardedTable
from megatron_mome.tables.working_set import WorkingSet

# A plan is by pipeline stage and by layer. Here there is one of each.
_STAGES = _LAYERS = (0,)


@contextmanager
def outside_the_model() -> Iterator[None]:
    """Set aside the caller's modes. What is made here outlives the call, and ids and counts must stay on the host."""
    # A device as a context slows every call to torch, so it is entered only to undo another.
    on_host = nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")
    with torch.inference_mode(False), torch.no_grad(), on_host:
        yield


def refuse_on_host(rates: Rates) -> NoReturn:
    raise ValueError(
        f"With {rates}, AdamW must update every row, which place='host' cannot do. Use beta1 <= beta2 ** 2, "
        "lr * weight_decay <= (1 - beta1) / 2 and an eps above 0 that never changes, or place='device'."
    )


class EmbeddingShard:
    """Each forward pass fetches its rows. Their gradients stay on the rank that read them until the step."""

    def __init__(self, shape: tuple[int, int], ranks: Ranks, optimizer: TableOptimizer, on_host: bool) -> None:
        self.shape, self.ranks, self.optimizer, self.on_host = shape, ranks, optimizer, on_host
        self.world, self.backend = ranks.table_group, optimizer.backend
        row_count, channels = shape
        # With equal shares, the last of them padded, rows are divided as a DTensor divides them.
        padded_rows = math.ceil(row_count / self.world.size) * self.world.size
        self.table = ShardedTable((padded_rows, channels), _STAGES, ranks, optimizer, on_host)
        self._working_set = WorkingSet([self.table])
        self.owned = range(row_count)[self.table.owned.start : self.table.owned.stop]
        # A state dict holds this very tensor, so it shows if the rows have parted from the history beside them.
        self.updates = torch.zeros((), dtype=torch.int64)

        self._gradient = GradientSum(channels, self.backend)
        # Set while the owners hold the step's gradient: its norm, and the factor that makes it the mean over ranks.
        self._norm: float | None = None
        self._grad_scale = 1.0

    @property
    def has_gradient(self) -> bool:
        return bool(self._gradient) or self._norm is not None

    def state(self) -> dict[str, Tensor]:
        """Return the live state of the owned rows. Weights are raw: as they were when each row was last updated."""
        state = self.table.store.state()
        tensors = {"raw_weight": state.weight} | state.optimizer_state()
        return {name: tensor[: len(self.owned)] for name, tensor in tensors.items()}

    def restore(self, state: Mapping[str, Tensor], history: History) -> None:
        """Take on a copy of what `state` once gave, with the history of that time."""
        for name, tensor in self.state().items():
            tensor.copy_(state[name])
        live = self.table.store.state()
        live.updated[len(self.owned) :] = 0  # The padding may be ahead of this history.
        live.current_at = -1
        self.optimizer.restore(history)
        self.updates.fill_(history.updates)

    def read(self, ids: Tensor) -> Tensor:
        """Return the current rows [T, channels] for ids [T]. Every rank must call it."""
        self._require_no_step_in_hand()
        if self.updates != self.optimizer.history.updates:
            raise RuntimeError(
                "A checkpoint was loaded into this ShardedEmbedding's state dict, but not all of that loads in place. "
                "Pass it to load_state_dict or set_model_state_dict afterwards."
            )
        rows, (table, of_token, order) = self._fetch(ids)
        assert isinstance(table, Tensor)
        if not torch.is_grad_enabled():
            return self.backend.kernels.ops.read_rows(table, of_token, order)

        def collect(leaf: Tensor) -> None:
            assert leaf.grad is not None
            self._require_no_step_in_hand()
            self._gradient.add(RowGradient(rows, leaf.grad.detach()))
            leaf.grad = None

        table.requires_grad_().register_post_accumulate_grad_hook(collect)
        out = self.backend.kernels.ops.read_rows(table, of_token, order)
        # The graph keeps its leaves for as long as the loss lives, but needs only this one's shape.
        table.data = table.new_zeros(()).expand_as(table)
        return out

    @outside_the_model()
    def gradient_norm(self) -> float | None:
        """Send the gradients to the rows' owners, and return the norm of their mean over the ranks.

        It is None if no rank has a gradient. Every rank must call it.
        """
        if self._norm is None and self.ranks.meet(STEP, flag=bool(self._gradient)):
            rows, grad = self._gradient.take()
            self._working_set.take_grad(self._plan(rows), grad[None])
            self._working_set.return_grad()
            (norm,) = reduce_norm([self.table.shard(self.table.grad)], grad.new_empty(0), self.world).tolist()
            self._norm, self._grad_scale = norm, 1 / self.world.size
        return None if self._norm is None else self._norm * self._grad_scale

    def scale_gradient(self, factor: float) -> None:
        """Multiply the gradient that `gradient_norm` has measured."""
        self._grad_scale *= factor

    @outside_the_model()
    def update(self, rates: Rates) -> None:
        """Take a step with the gradient that `gradient_norm` has measured."""
        if self.on_host and not self.optimizer.lets_rows_wait(rates):
            refuse_on_host(rates)
        self.table.update(rates, self._grad_scale)
        self.optimizer.count_update(rates)
        self.updates += 1

    def drop_gradient(self) -> None:
        self._gradient.clear()
        self._norm = None

    @outside_the_model()
    def _fetch(self, ids: Tensor) -> tuple[np.ndarray, Lookup]:
        """Return the distinct ids, and a copy of their rows with each id's place in it."""
        on_host = ids.cpu().numpy()
        strays = on_host[(on_host < 0) | (on_host >= self.shape[0])]
        if self.ranks.meet(FORWARD, flag=len(strays) > 0):
            culprit = f"The id {strays[0]}" if len(strays) else "An id on another rank"
            raise IndexError(f"{culprit} is out of range for a ShardedEmbedding of {self.shape[0]:,} rows.")
        plan = self._plan(on_host)
        self._working_set.fetch(plan, with_grad=False)
        (rows,) = plan.micro_batches[_LAYERS]
        (lookup,) = self._working_set.lookups(self.table, rows, layers=1)
        return plan.wanted, lookup

    def _plan(self, rows: np.ndarray) -> RowPlan:
        return plan_rows([{_LAYERS: rows}], self.table.shape[0], [_STAGES], self.ranks, self.backend)

    def _require_no_step_in_hand(self) -> None:
        if self._norm is not None:
            raise RuntimeError(
                "This ShardedEmbedding's gradient was clipped but not used. After clip_grad_norm_, call its step(), "
                "or its zero_grad() to skip the step, before the next forward or backward pass."
            )
