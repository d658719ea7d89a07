"""The layers' operations in plain torch: the reference, which runs on any device."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, distributed
from torch.nn import functional

from ....common.rpc.tensors import Array
from ....layers.in_torch import ACTIVATIONS
from ....layers.ops import Heads, ImageOps, Linear, Mlp, Norm
from ....layers.transformer import Layer
from ..base import Batch
from .attention import SdpaAttention
from .cross import ImageCache
from .layers import Tensors, key_of
from .transfers import upload, upload_aside

WIDENED_VALUES = 1 << 20

_CPU_MLP_ROWS = 256  # the MLP has by far the largest activations, and a CPU gains little from more rows at once

Observer = Callable[[int, str, Array], None]
"""Takes a layer's number, a part's name, and the part as float32 [rows, width], in the order of computing.

The parts: attention_norm; q, k, v; q_norm and k_norm, if any; q_rope, k_rope; attended (the heads side by side);
attention (after the out projection); mlp_norm; mlp; output. A cross-attention layer has no rope, gives k, v and k_norm
first and for each new image, and the other parts but `output` for the rows that see an image, before the gates.
"""


@dataclass
class Memory:
    """What a rank keeps between steps."""

    device: torch.device
    dtype: torch.dtype
    """Of the arithmetic."""

    num_ranks: int
    block_size: int
    images: ImageCache
    caches: dict[int, Tensor] = field(default_factory=dict)
    """By layer."""


class TorchOps(ImageOps[Tensor]):
    """Serves one step. `enter` comes before each layer."""

    def __init__(self, memory: Memory, batch: Batch, observer: Observer | None = None) -> None:
        self._memory, self._batch, self._observer = memory, batch, observer
        self._new_images = {key: upload_aside(states, memory.device) for key, states in batch.new_images.items()}

    def enter(self, tensors: Tensors, number: int | None = None) -> None:
        """The head has no number."""
        self._tensors, self._number = tensors, number

    def observe(self, **parts: Tensor) -> None:
        if self._observer and self._number is not None:
            for name, part in parts.items():
                self._observer(self._number, name, part.flatten(1).to("cpu", torch.float32, copy=True).numpy())

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        weight, bias = self._weights(norm.module)
        if bias is None:
            normed = weight * functional.rms_norm(x.float(), weight.shape, eps=norm.spec.eps).to(x.dtype)
        else:
            normed = functional.layer_norm(x.float(), weight.shape, weight.float(), bias.float(), norm.spec.eps)
        self.observe(**{key_of(norm.module): normed})
        return normed.to(x.dtype)

    def linear(self, x: Tensor, linear: Linear, norm: Norm | None = None, add_to: Tensor | None = None) -> Tensor:
        result = self._product(self.norm(x, norm) if norm else x, linear)
        return self._finish(result, linear, "attention", add_to)

    def mlp(self, x: Tensor, mlp: Mlp, norm: Norm | None = None, add_to: Tensor | None = None) -> Tensor:
        x, activation, parts = self.norm(x, norm) if norm else x, ACTIVATIONS[mlp.activation], []
        for rows in x.split(_CPU_MLP_ROWS if x.is_cpu else len(x)):
            first, *gated = self._product(rows, mlp.up).chunk(len(mlp.up.modules), dim=1)
            parts.append(self._product(activation(first).mul_(*gated) if gated else activation(first), mlp.down))
        return self._finish(torch.cat(parts) if len(parts) > 1 else parts[0], mlp.down, "mlp", add_to)

    def attend(self, qkv: Tensor, heads: Heads) -> Tensor:
        spec = heads.spec
        counts = [spec.num_heads, spec.num_kv_heads, spec.num_kv_heads]
        query, key, value = qkv.unflatten(1, (-1, spec.head_dim)).split(counts, dim=1)
        self.observe(q=query, k=key, v=value)
        query = rotate(self._norm_heads(query, heads.query_norm), *self._rope)
        key = rotate(self._norm_heads(key, heads.key_norm), *self._rope)
        attended = self._attention(query, key, value, self._memory.caches[heads.layer])
        self.observe(q_rope=query, k_rope=key, attended=attended)
        return attended

    def remember_images(self, keys_and_values: Linear, heads: Heads) -> None:
        for image, states in self._new_images.items():
            both = self._product(states().to(self._memory.dtype), keys_and_values)
            key, value = both.unflatten(1, (2, -1, heads.spec.head_dim)).unbind(1)
            self.observe(k=key, v=value)
            self._memory.images.add(image, heads.layer, self._norm_heads(key, heads.key_norm), value)

    def where_images_are_seen(self, x: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
        if not (views := self._batch.views):
            return x
        rows = upload(np.concatenate([np.arange(view.rows.start, view.rows.stop) for view in views]), x.device)
        return x.index_copy(0, rows, change(x[rows]))

    def attend_images(self, queries: Tensor, heads: Heads) -> Tensor:
        self.observe(q=queries)
        query = self._norm_heads(queries.unflatten(1, (-1, heads.spec.head_dim)), heads.query_norm)
        attended = self._memory.images.attend(heads.layer, query, self._batch.views)
        self.observe(attended=attended)
        return attended

    def add_gated(self, x: Tensor, gate: str, add_to: Tensor) -> Tensor:
        return add_to + self._weights(gate)[0].to(x.dtype).tanh() * x

    @functools.cached_property
    def _rope(self) -> list[Tensor]:
        memory = self._memory
        return [upload(table, memory.device).to(memory.dtype)[:, None] for table in (self._batch.cos, self._batch.sin)]

    @functools.cached_property
    def _attention(self) -> SdpaAttention:
        return SdpaAttention(self._batch, self._memory.block_size, self._memory.device)

    def _weights(self, *modules: str) -> tuple[Tensor, Tensor | None]:
        key = key_of(*modules)
        return self._tensors[f"{key}.weight"], self._tensors.get(f"{key}.bias")

    def _norm_heads(self, heads: Tensor, norm: Norm | None) -> Tensor:
        return self.norm(heads, norm) if norm else heads

    def _product(self, x: Tensor, linear: Linear) -> Tensor:
        weight, bias = self._weights(*linear.modules)
        product = _multiply(x, weight)
        return product if bias is None else product.add_(bias)

    def _finish(self, result: Tensor, linear: Linear, part: str, add_to: Tensor | None) -> Tensor:
        """The product that ranks sum is also the one that ends a branch of the layer."""
        if linear.sums_ranks:
            if self._memory.num_ranks > 1:
                distributed.all_reduce(result)
            self.observe(**{part: result})
        return result if add_to is None else add_to + result


def run_layers(ops: TorchOps, layers: Iterable[tuple[Layer, Tensors]], x: Tensor) -> Tensor:
    for layer, tensors in layers:
        ops.enter(tensors, layer.heads.layer)
        x = layer(ops, x)
        ops.observe(output=x)
    return x


def _multiply(x: Tensor, weight: Tensor) -> Tensor:
    """A CPU without 16-bit arithmetic widens the weight a few rows at a time, so that it stays narrow in memory."""
    if x.dtype == weight.dtype:
        return functional.linear(x, weight)
    if len(x) == 1:  # torch's narrow matrix-vector product is fast everywhere
        return functional.linear(x.to(weight.dtype), weight).to(x.dtype)
    product = x.new_empty(len(x), len(weight))
    step = max(WIDENED_VALUES // weight.shape[1], 1)
    for start in range(0, len(weight), step):
        product[:, start : start + step] = functional.linear(x, weight[start : start + step].to(x.dtype))
    return product


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    low, high = x.chunk(2, dim=-1)
    return x * cos + torch.cat([-high, low], dim=-1) * sin
