"""A vision transformer in torch: for GPUs, for float32, and for what the native kernels lack."""

import itertools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ....common.errors import VlmeshError
from ....common.rpc.tensors import Array
from ....layers import vit
from ....layers.in_torch import ACTIVATIONS, to_tensor
from ....layers.ops import Heads, Linear, Mlp, Norm
from ....models.family import Vision
from ....models.tower_spec import SLICE_ROWS, TowerSpec
from ..base import TowerOptions
from ..pixels import gain_and_offset
from ..weights import TowerWeights
from .patches import Geometry, PatchWeights
from .torch_device import configure_torch

_BEFORE_LAYERS = ("patches.", "positions", "class_token")


def _activation(name: str) -> Callable[[Tensor], Tensor]:
    if name in ACTIVATIONS:
        return ACTIVATIONS[name]
    from transformers.activations import ACT2FN  # it takes seconds to import

    if name not in ACT2FN:
        raise VlmeshError(f"config.json: activation {name!r} is not supported")
    function: Callable[[Tensor], Tensor] = ACT2FN[name]
    return function


class TorchVit:
    def __init__(self, vision: Vision, spec: TowerSpec, weights: TowerWeights, options: TowerOptions) -> None:
        self._spec = spec
        self._device, self._dtype = configure_torch(vision, options)
        self.arithmetic = str(self._dtype)
        weights.merger.dtype = np.dtype(self.arithmetic.removeprefix("torch."))
        mlps = filter(None, (spec.layer.mlp, *(projector.mlp for projector in spec.projectors.values())))
        self._activations: dict[str, Callable[[Tensor], Tensor]] = {
            mlp.activation: _activation(mlp.activation) for mlp in mlps
        }
        names = (name for name in weights.shapes if not name.startswith(_BEFORE_LAYERS))
        self._tensors = {name: self._load(weights.read(name), name.startswith("pooling.")) for name in names}
        self._tensors["patches.weight"] = self._load(PatchWeights(weights).matrix)
        levels = gain_and_offset(vision.pixel_scale, spec.num_frames * spec.patch_size**2)
        self._gain, self._offset = (self._load(values, is_exact=True) for values in levels)

    def _load(self, values: Array, is_exact: bool = False) -> Tensor:
        return to_tensor(values).to(self._device, torch.float32 if is_exact else self._dtype)

    @torch.inference_mode()
    def __call__(self, patches: Array, geometry: Geometry) -> list[Array]:
        """[tiles, tokens, values] from each projector."""
        spec, results = self._spec, []
        angles = None if geometry.angles is None else self._load(geometry.angles, is_exact=True)
        ops = _Ops(self._tensors, self._activations, angles, geometry.window_starts)
        rows = self._embed(ops, patches).add_(self._load(geometry.start))
        for stretch in range(len(spec.projectors)):
            rows = vit.transform(ops, rows, spec, stretch)
            tokens = rows[:, : patches.shape[1]].unflatten(1, (-1, spec.merge_size**2))
            merged = vit.pool(tokens.float(), spec, self._tensors) if spec.pooling else tokens.flatten(2)
            results.append(vit.project(ops, merged, spec, stretch).cpu().float().numpy())
        return results

    def _embed(self, ops: "_Ops", patches: Array) -> Tensor:
        pixels = (torch.from_numpy(patches).to(self._device) * self._gain).add_(self._offset).to(self._dtype)
        return vit.embed(ops, functional.pad(pixels, (0, 0, 0, 1)) if self._spec.class_token else pixels)


class _Ops:
    """For tiles of one size. They take [tiles, rows, width]."""

    def __init__(
        self,
        tensors: dict[str, Tensor],
        activations: dict[str, Callable[[Tensor], Tensor]],
        angles: Tensor | None,
        window_starts: Array,
    ) -> None:
        self._tensors, self._activations = tensors, activations
        self._turns = None if angles is None else (angles.cos()[:, None], angles.sin()[:, None])
        self._windows = {size: len(list(run)) for size, run in itertools.groupby(np.diff(window_starts).tolist())}

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        """Pooled rows come in float32, since float16 cannot hold them before their norm."""
        stored = self._tensors[f"{norm.module}.weight"]
        weight = stored.float() + 1 if norm.spec.plus_one else stored.to(x.dtype)
        x = x.to(weight.dtype)
        if norm.spec.kind == "layer":
            bias = self._tensors[f"{norm.module}.bias"].to(x.dtype)
            return functional.layer_norm(x, weight.shape, weight, bias, norm.spec.eps).to(stored.dtype)
        return functional.rms_norm(x, weight.shape, weight, norm.spec.eps).to(stored.dtype)

    def linear(self, x: Tensor, linear: Linear, norm: Norm | None = None, add_to: Tensor | None = None) -> Tensor:
        x = self.norm(x, norm) if norm else x
        parts = [self._apply(x, module) for module in linear.modules]
        result = torch.cat(parts, -1) if len(parts) > 1 else parts[0]
        return result if add_to is None else result.add_(add_to)

    def _apply(self, x: Tensor, module: str) -> Tensor:
        weight = self._tensors[f"{module}.weight"]
        bias, scale, bounds = (self._tensors.get(f"{module}.{name}") for name in ("bias", "scale", "bounds"))
        if bounds is None:
            product = functional.linear(x.to(weight.dtype), weight, bias)
        else:
            product = functional.linear(x.clamp(bounds[0], bounds[1]), weight, bias).clamp_(bounds[2], bounds[3])
        return product if scale is None else product.mul_(scale)

    def mlp(self, x: Tensor, mlp: Mlp, norm: Norm | None = None, add_to: Tensor | None = None) -> Tensor:
        parts = []
        for some in x.split(SLICE_ROWS, 1):
            inner, *gated = self.linear(some, mlp.up, norm).chunk(len(mlp.up.modules), -1)
            inner = self._activations[mlp.activation](inner)
            parts.append(self.linear(inner * gated[0] if gated else inner, mlp.down))
        result = torch.cat(parts, 1) if len(parts) > 1 else parts[0]
        return result if add_to is None else result.add_(add_to)

    def add(self, x: Tensor, add_to: Tensor) -> Tensor:
        return x.add_(add_to)

    def attend(self, qkv: Tensor, heads: Heads) -> Tensor:
        spec = heads.spec
        parts = qkv.split([spec.query_size, spec.key_size, spec.key_size], -1)
        q, k, v = (part.unflatten(-1, (-1, spec.head_dim)) for part in parts)
        for x, norm in (q, heads.query_norm), (k, heads.key_norm):
            if norm:
                x.copy_(self.norm(x.flatten(2) if spec.norm_spans_heads else x, norm).view_as(x))
            if self._turns:
                _turn(x, *self._turns)
        if spec.value_norm and spec.qk_norm:
            v.copy_(functional.rms_norm(v, (spec.head_dim,), eps=spec.qk_norm.eps))
        results, start = [], 0
        for size, count in self._windows.items() if spec.window else [(qkv.shape[1], 1)]:
            rows = slice(start, start := start + size * count)
            queries, keys, values = (x[:, rows].reshape(-1, size, *x.shape[2:]).transpose(1, 2) for x in (q, k, v))
            attended = functional.scaled_dot_product_attention(
                queries, keys, values, scale=spec.scale, enable_gqa=spec.num_kv_heads < spec.num_heads
            )
            results.append(attended.transpose(1, 2).reshape(len(qkv), size * count, -1))
        return torch.cat(results, 1) if len(results) > 1 else results[0]


def _turn(x: Tensor, cos: Tensor, sin: Tensor) -> None:
    """Rope on [tiles, rows, heads, values], in place and by way of float32."""
    first, second = x.chunk(2, -1)
    turned = torch.addcmul(first * cos, second, sin, value=-1)
    second.copy_(torch.addcmul(second * cos, first, sin))
    first.copy_(turned)
