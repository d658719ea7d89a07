"""The layers' operations in plain torch: the reference, which runs on any device."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import cast

import numpy as np
import torch
from torch import Tensor, distributed
from torch.nn import functional

from ....common.rpc.tensors import Array
from ....layers.in_torch import ACTIVATIONS
from ....layers.ops import FurtherOps, Heads, ImageOps, Linear, Mixture, Mlp, Norm, Recurrence
from ....layers.transformer import Layer
from ....models.layer_spec import Attention
from ..base import Batch
from .attention import SdpaAttention
from .cross import ImageCache
from .delta import DeltaWeights, recur
from .layers import Tensors, key_of
from .low_ranks import LowRanks, RowAdapters
from .quantised.packed import Weight
from .quantised.product import multiply
from .transfers import upload, upload_aside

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
    """By layer: its keys and values, or its states."""

    low_ranks: LowRanks = field(default_factory=dict)


class TorchOps(ImageOps[Tensor], FurtherOps[Tensor]):
    """Serves one step. `enter` comes before each layer."""

    def __init__(self, memory: Memory, batch: Batch, observer: Observer | None = None) -> None:
        self._memory, self._batch, self._observer = memory, batch, observer
        self.adapters = RowAdapters(batch.adapters, memory.device)
        self._masks: dict[tuple[int, bool], SdpaAttention] = {}
        self._new_images = {key: upload_aside(states, memory.device) for key, states in batch.new_images.items()}

    def enter(self, tensors: Tensors, number: int | None = None) -> None:
        """The head has no number."""
        self._tensors, self._number = tensors, number

    @contextlib.contextmanager
    def with_adapters(self, adapters: RowAdapters) -> Iterator[None]:
        """For products of other rows than all of the step's."""
        before, self.adapters = self.adapters, adapters
        yield
        self.adapters = before

    def observe(self, **parts: Tensor) -> None:
        if self._observer and self._number is not None:
            for name, part in parts.items():
                self._observer(self._number, name, part.flatten(1).to("cpu", torch.float32, copy=True).numpy())

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        weight, bias = self._weights(norm.module)
        if norm.spec.plus_one:
            weight = 1 + weight.float()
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
        count = _CPU_MLP_ROWS if x.is_cpu else len(x)
        for rows in (slice(start, start + count) for start in range(0, len(x), count)):
            with self.with_adapters(self.adapters.select(rows)):
                first, *gated = self._product(x[rows], mlp.up).chunk(len(mlp.up.modules), dim=1)
                parts.append(self._product(activation(first).mul_(*gated) if gated else activation(first), mlp.down))
        return self._finish(torch.cat(parts) if len(parts) > 1 else parts[0], mlp.down, "mlp", add_to)

    def attend(self, qkv: Tensor, heads: Heads) -> Tensor:
        spec, paged = heads.spec, self._attention(heads.spec)
        query, *own = qkv.split([spec.query_size, *[spec.key_size] * (2 * spec.has_cache)], dim=1)
        self.observe(**dict(zip("qkv", (query, *own), strict=False)))
        query = self._rotate(self._split_heads(query, spec, heads.query_norm), spec)
        cache = self._memory.caches[heads.layer if spec.kv_from is None else spec.kv_from]
        turned = {"q_rope": query}
        if own:
            turned["k_rope"] = self._rotate(self._split_heads(own[0], spec, heads.key_norm), spec)
            value = self._split_heads(own[1], spec, None)
            if spec.value_norm and spec.qk_norm:
                value = functional.rms_norm(value.float(), [spec.head_dim], eps=spec.qk_norm.eps).to(value.dtype)
                self.observe(v=value)
            paged.write(turned["k_rope"], value, cache)
        attended = paged(query, cache, spec.score_scale)
        self.observe(**turned, attended=attended)
        return attended

    def add(self, x: Tensor, add_to: Tensor) -> Tensor:
        return add_to + x

    def scale(self, x: Tensor, factor: float | str) -> Tensor:
        return x * (self._weights(factor)[0].to(x.dtype) if isinstance(factor, str) else factor)

    def gate(self, x: Tensor, gates: Tensor, activation: str) -> Tensor:
        return x * ACTIVATIONS[activation](gates)

    def cap(self, x: Tensor, limit: float) -> Tensor:
        return (x / limit).tanh() * limit

    def side(self, columns: range) -> Tensor:
        return self._side[:, columns.start : columns.stop]

    def experts(self, x: Tensor, scores: Tensor, mixture: Mixture, add_to: Tensor | None = None) -> Tensor:
        spec, mlp = mixture.spec, mixture.mlp
        weights, chosen = scores.softmax(1, torch.float32).topk(spec.num_active)
        if spec.renormalises:
            weights /= weights.sum(1, keepdim=True)
        if mixture.scales:
            weights *= self._weights(mixture.scales)[0][chosen]
        (ups, _), (downs, _) = self._matrix(mlp.up), self._matrix(mlp.down)
        chosen, weights, result = chosen.flatten(), weights.flatten(), torch.zeros_like(x)
        for expert, picks in enumerate(chosen.argsort(stable=True).split(chosen.bincount().tolist() or [0])):
            if len(picks):
                rows = picks // spec.num_active
                gate, up = multiply(x[rows], ups, expert).chunk(2, dim=1)
                own = multiply(ACTIVATIONS[mlp.activation](gate) * up, downs, expert) * weights[picks, None]
                result.index_add_(0, rows, own.to(x.dtype))
        return self._finish(result, mlp.down, "experts", add_to)

    def recur(self, x: Tensor, recurrence: Recurrence) -> Tensor:
        conv = torch.cat([self._weights(f"conv_{name}")[0] for name in "qkv"])[:, 0].float()
        vectors = (self._weights(name)[0].float() for name in ("decay_log", "decay_bias", "delta_norm"))
        states = self._memory.caches[recurrence.layer]
        attended = recur(x, recurrence.spec, DeltaWeights(conv, *vectors), self._batch, states)
        self.observe(attended=attended)
        return attended

    def remember_images(self, keys_and_values: Linear, heads: Heads) -> None:
        for image, states in self._new_images.items():
            rows = states().to(self._memory.dtype)
            # An adapter may change these only if it is the only one, and every row has it.
            with self.with_adapters(RowAdapters(np.zeros(len(rows), np.int32), rows.device)):
                both = self._product(rows, keys_and_values)
            key, value = both.unflatten(1, (2, -1, heads.spec.head_dim)).unbind(1)
            self.observe(k=key, v=value)
            self._memory.images.add(image, heads.layer, self._norm_heads(key, heads.key_norm), value)

    def where_images_are_seen(self, x: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
        if not (views := self._batch.views):
            return x
        seeing = np.concatenate([np.arange(view.rows.start, view.rows.stop) for view in views])
        rows = upload(seeing, x.device)
        with self.with_adapters(self.adapters.select(seeing)):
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
    def _side(self) -> Tensor:
        assert self._batch.side is not None
        return upload(self._batch.side, self._memory.device).to(self._memory.dtype)

    def _attention(self, spec: Attention) -> SdpaAttention:
        if (kind := (spec.window, spec.two_way_images)) not in self._masks:
            self._masks[kind] = SdpaAttention(self._batch, self._memory.block_size, self._memory.device, *kind)
        return self._masks[kind]

    def _split_heads(self, rows: Tensor, spec: Attention, norm: Norm | None) -> Tensor:
        if spec.norm_spans_heads:
            rows, norm = self._norm_heads(rows, norm), None
        return self._norm_heads(rows.unflatten(1, (-1, spec.head_dim)), norm)

    def _rotate(self, heads: Tensor, spec: Attention) -> Tensor:
        if not (columns := spec.rope_columns):
            return heads
        turned = rotate(heads[..., : len(columns)], *(table[..., columns.start : columns.stop] for table in self._rope))
        return turned if len(columns) == spec.head_dim else torch.cat([turned, heads[..., len(columns) :]], dim=-1)

    def _weights(self, module: str) -> tuple[Tensor, Tensor | None]:
        return cast("tuple[Tensor, Tensor | None]", self._matrix(Linear((module,))))

    def _matrix(self, linear: Linear) -> tuple[Weight, Tensor | None]:
        """With its bias."""
        key = key_of(*linear.modules)
        return self._tensors[f"{key}.weight"], cast("Tensor | None", self._tensors.get(f"{key}.bias"))

    def _norm_heads(self, heads: Tensor, norm: Norm | None) -> Tensor:
        return self.norm(heads, norm) if norm else heads

    def _product(self, x: Tensor, linear: Linear, add_to: Tensor | None = None) -> Tensor:
        """Every product but the experts' is taken here. The result may take the place of `add_to`."""
        result = self._multiply(x, *self._matrix(linear), add_to)
        if terms := self._memory.low_ranks.get(linear.modules):
            self.adapters.add(result, x, terms)
        return result

    def _multiply(self, x: Tensor, weight: Weight, bias: Tensor | None, add_to: Tensor | None) -> Tensor:
        product = multiply(x, weight)
        product = product if bias is None else product.add_(bias)
        return product if add_to is None else add_to + product

    def _finish(self, result: Tensor, linear: Linear, part: str, add_to: Tensor | None) -> Tensor:
        """The product that ranks sum is also the one that ends a branch of the layer."""
        if linear.sums_ranks:
            if self._memory.num_ranks > 1:
                distributed.all_reduce(result)
            self.observe(**{part: result})
        return result if add_to is None else add_to + result


def run_layers(ops: TorchOps, layers: Iterable[tuple[Layer, Tensors]], x: Tensor) -> Tensor:
    for layer, tensors in layers:
        ops.enter(tensors, layer.number)
        x = layer(ops, x)
        ops.observe(output=x)
    return x


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    low, high = x.chunk(2, dim=-1)
    return x * cos + torch.cat([-high, low], dim=-1) * sin
