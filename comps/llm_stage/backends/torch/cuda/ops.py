"""The layers' operations in our kernels. Products with a plain matrix stay torch's."""

import torch
from torch import Tensor

from .....layers.ops import Heads, Linear, Mixture, Mlp, Norm, Recurrence
from ...base import Batch
from ..ops import Memory, TorchOps
from ..quantised.packed import Packed, Weight
from ..transfers import upload
from .adapter_tiles import TiledAdapters
from .kernels import attention, cache, delta, products, routing, rows
from .tables import TableMaker, Tables
from .tasks import Reach

_DELTA_MODULES = ("conv_q", "conv_k", "conv_v", "decay_log", "decay_bias", "delta_norm")


class FusedOps(TorchOps):
    """All that it knows of the text is in the tables and the side rows, so a graph can repeat it for another step."""

    def __init__(self, memory: Memory, batch: Batch, tables: Tables | None = None, side: Tensor | None = None) -> None:
        """The head needs no tables. `side` takes the place of the batch's side rows."""
        super().__init__(memory, batch)
        self._tables = tables
        self.adapters = TiledAdapters(batch.adapters, memory.device, tables.adapter_tiles if tables else None)
        if side is not None:
            self._side = side

    @classmethod
    def for_step(cls, memory: Memory, batch: Batch, maker: TableMaker) -> "FusedOps":
        packed, layout = maker.pack(batch)
        return cls(memory, batch, maker.unpack(upload(packed, memory.device), layout))

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        return rows.norm(x, *self._weights(norm.module), norm.spec)

    def linear(self, x: Tensor, linear: Linear, norm: Norm | None = None, add_to: Tensor | None = None) -> Tensor:
        if self._memory.num_ranks > 1:
            return super().linear(x, linear, norm, add_to)
        return self._product(self.norm(x, norm) if norm else x, linear, add_to)

    def mlp(self, x: Tensor, mlp: Mlp, norm: Norm | None = None, add_to: Tensor | None = None) -> Tensor:
        inner = rows.activate(self.linear(x, mlp.up, norm), mlp.activation, len(mlp.up.modules))
        return self.linear(inner, mlp.down, add_to=add_to)

    def attend(self, qkv: Tensor, heads: Heads) -> Tensor:
        tables, spec = self._tables, heads.spec
        assert tables
        pages = self._memory.caches[heads.layer if spec.kv_from is None else spec.kv_from]
        norms = [norm for norm in (heads.query_norm, heads.key_norm) if norm]
        if spec.norm_spans_heads:
            for norm, start, size in zip(norms, (0, spec.query_size), (spec.query_size, spec.key_size), strict=False):
                qkv[:, start : start + size] = self.norm(qkv[:, start : start + size], norm)
        gains = [] if spec.norm_spans_heads else [self._weights(norm.module)[0] for norm in norms]
        queries = cache.fill_cache(qkv, pages, tables.places[bool(spec.window)], spec, gains)
        return attention.attend(queries, pages, tables.tasks[Reach.of(spec)], spec, self._memory.block_size)

    def recur(self, x: Tensor, recurrence: Recurrence) -> Tensor:
        tables, states = self._tables, self._memory.caches[recurrence.layer]
        assert tables and tables.chunks
        weights = [self._weights(module)[0] for module in _DELTA_MODULES]
        return delta.recur(x, recurrence.spec, weights, states, tables.chunks, tables.num_rows)

    def side(self, columns: range) -> Tensor:
        return super().side(columns).clone(memory_format=torch.contiguous_format)

    def experts(self, x: Tensor, scores: Tensor, mixture: Mixture, add_to: Tensor | None = None) -> Tensor:
        mlp = mixture.mlp
        picks = routing.route(scores, mixture.spec, self._weights(mixture.scales)[0] if mixture.scales else None)
        inner = products.multiply_by_experts(x, self._matrix(mlp.up)[0], picks, gathers=True)
        inner = rows.activate(inner, mlp.activation, len(mlp.up.modules))
        results = products.multiply_by_experts(inner, self._matrix(mlp.down)[0], picks, gathers=False)
        if self._memory.num_ranks > 1:
            return self._finish(routing.combine(results, picks, None), mlp.down, "experts", add_to)
        return routing.combine(results, picks, add_to)

    def _multiply(self, x: Tensor, weight: Weight, bias: Tensor | None, add_to: Tensor | None) -> Tensor:
        if isinstance(weight, Packed):
            return products.multiply(x, weight, bias, add_to)
        if add_to is None or bias is not None:
            return super()._multiply(x, weight, bias, add_to)
        return add_to.addmm_(x, weight.T)
