"""The decoder's arithmetic, for the whole of a stage or for one of its tensor-parallel ranks.

A rank holds some of the heads, of the MLP's width and of the head's rows. Ranks sum their parts twice per layer.
"""

import functools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, distributed
from torch.nn import functional

from ....common import host
from ....common.tensors import BFLOAT16, Array
from ....models.spec import FINAL_NORM, HEAD
from ...weights import StageWeights
from ..base import BackendConfig, Batch, Ranks
from .attention import SdpaAttention
from .layers import Layer, Layers

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
}
_LINEARS = {"qkv": ("q", "k", "v"), "out": ("out",), "gate_up": ("gate", "up"), "down": ("down",)}
_WIDENED_VALUES = 1 << 20
_CPU_MLP_ROWS = 256  # the MLP has by far the largest activations, and a CPU gains little from more rows at once


class Decoder:
    ranks: Ranks | None = None

    def __init__(self, config: BackendConfig, weights: StageWeights, rank: int = 0) -> None:
        self._config, self._rank, self._num_ranks = config, rank, len(config.devices)
        self._spec = config.spec.for_rank(self._num_ranks)
        self.device = torch.device(config.devices[rank])
        prepare_device(self.device, config)
        precision = config.precision
        self._dtype: torch.dtype = getattr(torch, precision.arithmetic)
        self._weight_dtype: torch.dtype = getattr(torch, precision.weights or precision.arithmetic)
        self._kv_dtype: torch.dtype = getattr(torch, precision.kv_cache)
        self._attention: Callable[..., Callable[[Tensor, Tensor], Tensor]] = SdpaAttention
        self._caches: list[Tensor] = []
        load = functools.partial(self._load_layer, weights)
        self._layers = Layers(load, config.layers, self.device, config.num_offloaded_layers)
        self.weight_bytes = self._layers.num_bytes
        if config.has_head:
            self._final_norm, self._head = (self._load(weights.read(n)).to(self.device) for n in (FINAL_NORM, HEAD))
            self.weight_bytes += self._final_norm.nbytes + self._head.nbytes
        values_per_block = len(config.layers) * config.block_size * self._spec.kv_values_per_token
        self.block_bytes = values_per_block * self._kv_dtype.itemsize

    @torch.inference_mode()
    def allocate(self, num_blocks: int) -> None:
        spec, size, on_gpu = self._spec, self._config.block_size, self.device.type == "cuda"
        shape = (2, num_blocks * size, spec.num_kv_heads, spec.head_dim)
        # The fused kernel reads whole blocks, so it must find no NaN there. On a CPU untouched pages cost nothing.
        make = torch.zeros if on_gpu else torch.empty
        self._caches.clear()
        self._caches += [make(shape, dtype=self._kv_dtype, device=self.device) for _ in self._config.layers]
        if on_gpu:
            from .flex import choose_attention

            self._attention = choose_attention(self._caches[0], spec.num_heads, size)

    def forward(self, batch: Batch, hidden: Array) -> Array:
        return self.run(batch, self._tensor(hidden)).cpu().float().numpy()

    @torch.inference_mode()
    def run(self, batch: Batch, hidden: Tensor) -> Tensor:
        spec, size = self._spec, self._config.block_size
        x = hidden.to(self._dtype)
        cos, sin = (self._tensor(table).to(self._dtype)[:, None] for table in (batch.cos, batch.sin))
        slots = self._tensor(np.concatenate([batch.slots(i, size)[past:] for i, past in enumerate(batch.num_past)]))
        mlp_rows = _CPU_MLP_ROWS if self.device.type == "cpu" else len(x)
        attend = self._attention(batch, self._caches[0], size)
        for layer, cache in zip(self._layers, self._caches, strict=True):
            heads = self._project(self._norm(x, layer["attention_norm"]), layer, "qkv").unflatten(
                1, (-1, spec.head_dim)
            )
            query, key, value = heads.split([spec.num_heads, spec.num_kv_heads, spec.num_kv_heads], dim=1)
            new = torch.stack([_rotate(key, cos, sin), value]).to(cache.dtype)
            # The fused kernel multiplies masked slots by zero, so one overflow would spread to other sequences.
            cache[:, slots] = new if self._attention is SdpaAttention else new.nan_to_num_()
            x = x + self._sum(self._project(attend(_rotate(query, cos, sin), cache), layer, "out"))
            del heads, query, key, value, new
            x = x + self._sum(torch.cat([self._mlp(rows, layer) for rows in x.split(mlp_rows)]))
        if self._config.has_head:
            x = self._join_logits(_linear(self._norm(x[self._tensor(batch.logit_rows)], self._final_norm), self._head))
        return x

    def _mlp(self, x: Tensor, layer: Layer) -> Tensor:
        gate, up = self._project(self._norm(x, layer["mlp_norm"]), layer, "gate_up").chunk(2, dim=1)
        return self._project(_ACTIVATIONS[self._spec.activation](gate).mul_(up), layer, "down")

    @staticmethod
    def _project(x: Tensor, layer: Layer, name: str) -> Tensor:
        product = _linear(x, layer[name])
        return product.add_(layer[f"{name}.bias"]) if f"{name}.bias" in layer else product

    def _norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return weight * functional.rms_norm(x.float(), weight.shape, eps=self._spec.norm_eps).to(x.dtype)

    def _sum(self, part: Tensor) -> Tensor:
        if self._num_ranks > 1:
            distributed.all_reduce(part)
        return part

    def _join_logits(self, part: Tensor) -> Tensor:
        """Ranks may differ by a row of the head, so their parts are padded to one width for the exchange."""
        count, vocabulary = self._num_ranks, self._config.spec.vocab_size
        if count == 1:
            return part
        widths = [vocabulary * (rank + 1) // count - vocabulary * rank // count for rank in range(count)]
        padded = functional.pad(part, (0, max(widths) - part.shape[1]))
        parts = [torch.empty_like(padded) for _ in widths]
        if len(part):
            distributed.all_gather(parts, padded)
        return torch.cat([piece[:, :width] for piece, width in zip(parts, widths, strict=True)], dim=1)

    def _tensor(self, array: Array) -> Tensor:
        return torch.from_numpy(array).to(self.device)

    def _load(self, array: Array) -> Tensor:
        if array.dtype == BFLOAT16:
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).to(self._weight_dtype)
        return torch.from_numpy(array).to(self._weight_dtype)

    def _load_layer(self, weights: StageWeights, number: int) -> Layer:
        layer = {n: self._load(weights.read(f"layers.{number}.{n}.weight")) for n in ("attention_norm", "mlp_norm")}
        for name, modules in _LINEARS.items():
            weight, bias = weights.read_linear(number, *modules)
            layer[name] = self._load(weight)
            # The results of out and down are summed over ranks, so only one may add the bias.
            if bias is not None and (self._rank == 0 or name not in ("out", "down")):
                layer[f"{name}.bias"] = self._load(bias)
        return layer


def prepare_device(device: torch.device, config: BackendConfig) -> None:
    torch.set_num_threads(max(config.num_threads // len(config.devices), 1))
    if device.type == "cuda":
        torch.cuda.set_device(device)
    else:  # a long prompt's activations would leave the heap in holes; the widened rows of a weight stay below this
        host.return_large_buffers(5 * _WIDENED_VALUES)


def _linear(x: Tensor, weight: Tensor) -> Tensor:
    """A CPU without 16-bit arithmetic widens the weight a few rows at a time, so that it stays narrow in memory."""
    if x.dtype == weight.dtype:
        return functional.linear(x, weight)
    if len(x) == 1:  # torch's narrow matrix-vector product is fast everywhere
        return functional.linear(x.to(weight.dtype), weight).to(x.dtype)
    product = x.new_empty(len(x), len(weight))
    step = max(_WIDENED_VALUES // weight.shape[1], 1)
    for start in range(0, len(weight), step):
        product[:, start : start + step] = functional.linear(x, weight[start : start + step].to(x.dtype))
    return product


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    low, high = x.chunk(2, dim=-1)
    return x * cos + torch.cat([-high, low], dim=-1) * sin
