"""Trials of the products whose kernel goes by the number of rows: those with packed matrices, and the experts'."""

from collections.abc import Hashable, Iterator

import torch
from torch import Tensor

from .....layers.branches import ExpertsBranch, NormedExpertsBranch
from .....layers.ops import Mixture
from .....layers.transformer import Layer
from ...base import Batch
from ..layers import Tensors, key_of
from ..ops import Memory, TorchOps
from ..quantised.packed import Packed, PackedMatrix, Weight, parts_of, tensors_of
from ..quantised.product import multiply
from .kernels import products
from .ops import FusedOps

Results = Iterator[tuple[Tensor, Tensor]]
"""Ours and plain torch's."""


class MatrixTrials:
    def __init__(self, memory: Memory, batch: Batch) -> None:
        """`memory` is that of a rank by itself, and `batch` is any."""
        self._memory, self._batch, self._tried = memory, batch, set[Hashable]()
        self._generator = torch.Generator().manual_seed(0)

    def run(self, layer: Layer | None, tensors: Tensors) -> Results:
        """The head is no layer. Weights are left out if others of their form have been tried."""
        dense = dict(tensors)
        if layer and isinstance(layer.mlp, ExpertsBranch | NormedExpertsBranch):
            mlp = layer.mlp.mixture.mlp
            if self._is_new(*(dense.pop(f"{key_of(*linear.modules)}.weight") for linear in (mlp.up, mlp.down))):
                yield from self._experts(layer.mlp.mixture, tensors, layer.spec.hidden_size)
        for weight in dense.values():
            if isinstance(weight, Packed) and self._is_new(weight):
                yield from self._products(weight)

    def _products(self, weight: Packed) -> Results:
        width = next(part.num_inputs for part in weight.parts if isinstance(part, PackedMatrix))
        for count in (2, products.SHORT_ROWS + 1, products.MAX_ROWS + 1):
            x = self._random(count, width)
            yield products.multiply(x, weight, None, None), multiply(x, weight)

    def _experts(self, mixture: Mixture, tensors: Tensors, width: int) -> Results:
        """No two scores of a row are equal."""
        spec, ours, torchs = mixture.spec, FusedOps(self._memory, self._batch), TorchOps(self._memory, self._batch)
        ours.enter(tensors)
        torchs.enter(tensors)
        for count in (2, products.most_short_rows(spec.count, spec.num_active) + 1):
            x = self._random(count, width)
            scores = (self._random(count, spec.count).argsort(1) / -4).to(x.dtype)
            yield ours.experts(x, scores, mixture), torchs.experts(x, scores, mixture)

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator).div_(2).to(self._memory.device, self._memory.dtype)

    def _is_new(self, *weights: Weight) -> bool:
        codes = [(part.code, part.run) for each in weights for part in parts_of(each) if isinstance(part, PackedMatrix)]
        form = (*codes, *((tensor.shape, tensor.dtype) for weight in weights for tensor in tensors_of(weight)))
        is_new = form not in self._tried
        self._tried.add(form)
        return is_new
