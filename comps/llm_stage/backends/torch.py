"""The torch back end: the readable reference."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ...common.tensors import BFLOAT16, Array
from ...models.spec import FINAL_NORM, HEAD
from ..weights import StageWeights
from .base import BackendConfig, Batch

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
}

Linear = tuple[Tensor, Tensor | None]


@dataclass(frozen=True)
class _Layer:
    attention_norm: Tensor
    qkv: Linear
    out: Linear
    mlp_norm: Tensor
    gate_up: Linear
    down: Linear


@dataclass(frozen=True)
class _Chunk:
    rows: slice
    slots: Tensor
    """Where each token of the sequence so far lies in a layer's cache."""

    mask: Tensor | None


class TorchBackend:
    def __init__(self, config: BackendConfig, weights: StageWeights) -> None:
        torch.set_num_threads(config.num_threads)
        self._config, self._spec = config, config.spec
        self._dtype: torch.dtype = getattr(torch, config.precision.arithmetic)
        self.weight_bytes = 0
        self._layers = [self._load_layer(weights, layer) for layer in config.layers]
        if config.has_head:
            self._final_norm, self._head = self._load(weights.read(FINAL_NORM)), self._load(weights.read(HEAD))
        values_per_block = len(config.layers) * config.block_size * self._spec.kv_values_per_token
        self.block_bytes = values_per_block * self._dtype.itemsize

    def allocate(self, num_blocks: int) -> None:
        shape = (2, num_blocks * self._config.block_size, self._spec.num_kv_heads, self._spec.head_dim)
        self._caches = [torch.empty(shape, dtype=self._dtype) for _ in self._layers]

    @torch.inference_mode()
    def forward(self, batch: Batch, hidden: Array) -> Array:
        spec = self._spec
        x = torch.from_numpy(hidden).to(self._dtype)
        cos, sin = (torch.from_numpy(table).to(self._dtype)[:, None] for table in (batch.cos, batch.sin))
        chunks = self._chunks(batch)
        new_slots = torch.cat([chunk.slots[chunk.rows.start - chunk.rows.stop :] for chunk in chunks])
        for layer, cache in zip(self._layers, self._caches, strict=True):
            heads = functional.linear(self._norm(x, layer.attention_norm), *layer.qkv).unflatten(1, (-1, spec.head_dim))
            query, key, value = heads.split([spec.num_heads, spec.num_kv_heads, spec.num_kv_heads], dim=1)
            cache[0, new_slots], cache[1, new_slots] = _rotate(key, cos, sin), value
            query = _rotate(query, cos, sin)
            attended = torch.cat([_attend(query[chunk.rows], cache, chunk) for chunk in chunks])
            x = x + functional.linear(attended, *layer.out)
            gate, up = functional.linear(self._norm(x, layer.mlp_norm), *layer.gate_up).chunk(2, dim=1)
            x = x + functional.linear(_ACTIVATIONS[spec.activation](gate) * up, *layer.down)
        if self._config.has_head:
            x = functional.linear(self._norm(x[torch.from_numpy(batch.logit_rows)], self._final_norm), self._head)
        return x.float().numpy()

    def _chunks(self, batch: Batch) -> list[_Chunk]:
        size = self._config.block_size
        chunks = []
        for index, (start, end) in enumerate(itertools.pairwise(batch.row_starts.tolist())):
            num_past = int(batch.num_past[index])
            blocks = torch.from_numpy(batch.block_ids[batch.block_starts[index] : batch.block_starts[index + 1]])
            slots = (blocks[:, None].long() * size + torch.arange(size)).flatten()[: num_past + end - start]
            mask = torch.ones(end - start, len(slots), dtype=torch.bool).tril(num_past) if end - start > 1 else None
            chunks.append(_Chunk(slice(start, end), slots, mask))
        return chunks

    def _norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return weight * functional.rms_norm(x.float(), weight.shape, eps=self._spec.norm_eps).to(x.dtype)

    def _load(self, array: Array) -> Tensor:
        if array.dtype == BFLOAT16:
            tensor = torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        else:
            tensor = torch.from_numpy(array)
        self.weight_bytes += tensor.numel() * self._dtype.itemsize
        return tensor.to(self._dtype)

    def _load_layer(self, weights: StageWeights, layer: int) -> _Layer:
        def linear(*modules: str) -> Linear:
            weight, bias = weights.read_linear(layer, *modules)
            return self._load(weight), None if bias is None else self._load(bias)

        return _Layer(
            attention_norm=self._load(weights.read(f"layers.{layer}.attention_norm.weight")),
            qkv=linear("q", "k", "v"),
            out=linear("out"),
            mlp_norm=self._load(weights.read(f"layers.{layer}.mlp_norm.weight")),
            gate_up=linear("gate", "up"),
            down=linear("down"),
        )


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    low, high = x.chunk(2, dim=-1)
    return x * cos + torch.cat([-high, low], dim=-1) * sin


def _attend(query: Tensor, cache: Tensor, chunk: _Chunk) -> Tensor:
    """From [rows, heads, head_dim] to [rows, heads * head_dim]."""
    key, value = cache.index_select(1, chunk.slots).transpose(1, 2)[:, None]
    attended = functional.scaled_dot_product_attention(
        query.transpose(0, 1)[None], key, value, attn_mask=chunk.mask, enable_gqa=True
    )
    return attended[0].transpose(0, 1).flatten(1)
