"""A stage as lists of operations for the kernels: one for its layers, and on the last stage two for what follows."""

import contextlib
from functools import partial
from typing import Literal

import numpy as np

from ....common.errors import BadInputError, VlmeshError
from ....common.rpc.tensors import Array
from ....kernels.api import constants
from ....kernels.library import Kernels
from ....layers.decoder import Head, Stack
from ....layers.native.packing import Matrices, Storage
from ....layers.native.program import Program
from ....layers.native.step import Step
from ....planning.pools import Pools
from ...precision import Precision
from ...rounding.importance import Importance
from ...rounding.widths import rounding_of
from ...weights import StageWeights
from ...weights.adapters import adapters_beside
from ..base import BackendConfig, Batch, HostBackend, Stretch
from .pages import Pages


def _storage(precision: Precision, num_layers: int, module: str) -> Storage:
    return rounding_of(module, precision.quantization, num_layers) or precision.weights or "stored"


class NativeBackend(HostBackend):
    def __init__(self, config: BackendConfig, weights: StageWeights) -> None:
        spec, block_size, precision = config.spec, config.block_size, config.precision
        if block_size != constants.BLOCK:
            raise VlmeshError(f"the native back end needs KV blocks of {constants.BLOCK} tokens, not {block_size}")
        stack, head = Stack.of(spec, config.layers), Head.of(spec)
        storage, placement = partial(_storage, precision, spec.num_layers), config.placement
        fill = placement.fill if placement else Matrices.fill
        self._config, self._kernels = config, Kernels(config.num_threads)
        self._kv_bits: Literal[8, 16] = 8 if precision.kv_cache == "int8" else 16
        adapters = adapters_beside(weights, config.adapters.values())
        record = partial(
            Program, self._kernels, weights, spec.hidden_size, storage=storage, fill=fill, adapters=adapters
        )
        column_scales = Importance(weights).column_scales if precision.quantization == "int4" else None
        self._layers = record(stack, kv_bits=self._kv_bits, column_scales=column_scales)
        self._head = (record(head.logits), record(head.states)) if config.has_head else None
        self._states: Array = np.empty((0, spec.hidden_size), np.float32)
        self.weight_bytes = self._layers.weight_bytes + (self._head[0].weight_bytes if self._head else 0)
        self._computing = placement.computing if placement else contextlib.nullcontext
        self.unit_bytes = Pools(*self._layers.unit_bytes)

    def allocate(self, pools: Pools) -> None:
        self._layers.allocate(*pools)
        attentions = self._config.spec.attentions
        cached = [mixer for number, mixer in attentions.items() if number in self._config.layers and mixer.has_cache]
        paged = [[a for a in cached if not a.window], [a for a in cached if a.window], []]
        self._pools = [
            Pages(store[: count * size].reshape(count, size), own, self._kv_bits, self._kernels.library.kv_page_bytes)
            for store, count, size, own in zip(self._layers.stores, pools, self.unit_bytes, paged, strict=True)
        ]

    def views(self, stretch: Stretch) -> list[Array]:
        return self._pools[stretch.pool].views(stretch.unit, stretch.rows)

    def forward(self, batch: Batch, hidden: Array) -> Array:
        wanted = batch.logit_rows.tolist() + batch.state_rows.tolist() if self._head else []
        if wanted and not 0 <= min(wanted) <= max(wanted) < len(hidden):
            raise BadInputError("the step names a row that does not exist")
        step = Step(*(getattr(batch, name) for name in Step._fields))
        with self._computing():
            rows = self._layers(hidden, step, wanted if self._head else None, is_followed=bool(wanted))
            if not self._head:
                return rows
            logits, states = self._head
            self._states = states(rows[batch.state_rows]).copy() if len(batch.state_rows) else self._states[:0]
            adapters = batch.adapters[batch.logit_rows] if len(batch.adapters) else batch.adapters
            return logits(rows.take(batch.logit_rows, axis=0), Step(adapters=adapters))

    def final_states(self) -> Array:
        return self._states
