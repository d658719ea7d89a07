"""The layers' operations in our kernels. Matrix products stay torch's."""

from torch import Tensor

from .....layers.ops import Heads, Linear, Mlp, Norm
from ...base import Batch
from ..ops import Memory, TorchOps
from .kernels import attention, cache, rows
from .tables import Tables


class FusedOps(TorchOps):
    """It takes all that it knows of the text from the tables, so a CUDA graph can repeat it for another step."""

    def __init__(self, memory: Memory, batch: Batch, tables: Tables | None = None) -> None:
        """The head needs no tables."""
        super().__init__(memory, batch)
        self._tables = tables

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        return rows.norm(x, *self._weights(norm.module), norm.spec.eps)

    def linear(self, x: Tensor, linear: Linear, norm: Norm | None = None, add_to: Tensor | None = None) -> Tensor:
        if self._memory.num_ranks > 1:
            return super().linear(x, linear, norm, add_to)
        return self._product(self.norm(x, norm) if norm else x, linear, add_to)

    def mlp(self, x: Tensor, mlp: Mlp, norm: Norm | None = None, add_to: Tensor | None = None) -> Tensor:
        inner = rows.activate(self.linear(x, mlp.up, norm), mlp.activation, len(mlp.up.modules))
        return self.linear(inner, mlp.down, add_to=add_to)

    def attend(self, qkv: Tensor, heads: Heads) -> Tensor:
        tables, pages = self._tables, self._memory.caches[heads.layer]
        assert tables
        gains = [self._weights(norm.module)[0] for norm in (heads.query_norm, heads.key_norm) if norm]
        cache.fill_cache(qkv, pages, tables.slots, tables.rope, heads.spec, gains)
        return attention.attend(qkv, pages, tables.tasks, heads.spec, self._memory.block_size, *tables.tilings)

    def _multiply(self, x: Tensor, weight: Tensor, bias: Tensor | None, add_to: Tensor | None) -> Tensor:
        if add_to is None or bias is not None:
            return super()._multiply(x, weight, bias, add_to)
        return add_to.addmm_(x, weight.T)
