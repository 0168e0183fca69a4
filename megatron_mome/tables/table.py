"""One lookup table, as the owner of some of its rows sees it."""

from torch import Tensor

from megatron_mome.optim.rates import Rates
from megatron_mome.parallel.shard import Shard
from megatron_mome.parallel.world import share
from megatron_mome.tables.host_store import HostStore
from megatron_mome.tables.optimizer import TableOptimizer
from megatron_mome.tables.plan import Readers, Route, TableLayout
from megatron_mome.tables.store import DeviceStore


class ShardedTable:
    """This rank's share of a table's rows. A `WorkingSet` reads them and brings back their gradient for `update`."""

    def __init__(
        self,
        shape: tuple[int, ...],
        readers: Readers,
        layout: TableLayout,
        optimizer: TableOptimizer,
        on_host: bool = False,
    ) -> None:
        self.backend = optimizer.backend
        self.shape, self.readers = shape, readers
        self.group, self.replicas = layout.table_group, layout.table_replicas
        self.owned = share(shape[0], self.group.rank, self.group.size)
        self.store = (HostStore if on_host else DeviceStore)((len(self.owned), *shape[1:]), optimizer)
        self.grad: Tensor  # of the route's touched rows, in fp32
        self._route: Route

    def shard(self, tensor: Tensor) -> Shard:
        """Place a tensor with a line for each owned row within the whole table."""
        return Shard(tensor, self.owned.start, self.shape[0], primary=self.replicas.rank == 0)

    def set_grad(self, route: Route, grad: Tensor) -> None:
        """Take the step's gradient of the rows that `route` touches, summed over all ranks."""
        self._route, self.grad = route, grad

    def dense_grad(self) -> Tensor:
        """Return the gradient of every owned row."""
        return self.grad.new_zeros(len(self.owned), *self.shape[1:]).index_copy_(0, self._route.touched, self.grad)

    def update(self, rates: Rates, grad_scale: float = 1.0) -> None:
        """Take a step on the owned rows. The caller then has the optimizer count it, once for all tables."""
        self.store.update(self._route, self.grad, rates, grad_scale)
