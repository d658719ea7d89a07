"""A vision transformer in torch: for GPUs, for float32, and for what the native kernels lack."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from ...common.errors import VlmeshError
from ...common.rpc.tensors import Array
from ...layers import vit
from ...layers.in_torch import ACTIVATIONS, to_tensor
from ...layers.ops import Heads, Linear, Mlp, Norm
from ...models.family import Vision
from ...models.tower_spec import TowerSpec
from .base import TowerOptions
from .patches import PatchWeights, start_rows
from .pixels import gain_and_offset
from .torch_device import configure_torch
from .weights import TowerWeights


def _activation(name: str) -> Callable[[Tensor], Tensor]:
    if name in ACTIVATIONS:
        return ACTIVATIONS[name]
    from transformers.activations import ACT2FN  # it takes seconds to import

    if name not in ACT2FN:
        raise VlmeshError(f"config.json: activation {name!r} is not supported")
    function: Callable[[Tensor], Tensor] = ACT2FN[name]
    return function


class TorchVit:
    """Its operations take [tiles, rows, width]."""

    def __init__(self, vision: Vision, spec: TowerSpec, weights: TowerWeights, options: TowerOptions) -> None:
        self._spec = spec
        self._device, self._dtype = configure_torch(vision, options)
        self.arithmetic = str(self._dtype)
        mlps = filter(None, (spec.layer.mlp, spec.projector.mlp))
        self._activations = {mlp.activation: _activation(mlp.activation) for mlp in mlps}
        names = (name for name in weights.shapes if name.startswith(("layers.", "final_norm.", "projector.")))
        self._tensors = {name: self._load(weights.read(name)) for name in names}
        self._tensors["patches.weight"] = self._load(PatchWeights(weights).matrix)
        self._start = self._load(start_rows(weights, spec))
        levels = gain_and_offset(vision.pixel_scale, spec.patch_size**2)
        self._gain, self._offset = (torch.from_numpy(values).to(self._device) for values in levels)

    def _load(self, values: Array) -> Tensor:
        return to_tensor(values).to(self._device, self._dtype)

    @torch.inference_mode()
    def __call__(self, patches: Array) -> Array:
        spec = self._spec
        pixels = (torch.from_numpy(patches).to(self._device) * self._gain + self._offset).to(self._dtype)
        rows = vit.embed(self, functional.pad(pixels, (0, 0, 0, int(spec.class_token))))
        rows = vit.transform(self, spec, rows.add_(self._start))
        merged = rows[:, : spec.side**2].reshape(len(rows), spec.tokens_per_tile, -1)
        return vit.project(self, spec, merged).cpu().float().numpy()

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        weight = self._tensors[f"{norm.module}.weight"]
        if norm.spec.kind == "layer":
            return functional.layer_norm(x, weight.shape, weight, self._tensors[f"{norm.module}.bias"], norm.spec.eps)
        return functional.rms_norm(x, weight.shape, weight, norm.spec.eps)

    def linear(self, x: Tensor, linear: Linear, norm: Norm | None = None, add_to: Tensor | None = None) -> Tensor:
        x = self.norm(x, norm) if norm else x
        parts = [self._apply(x, module) for module in linear.modules]
        result = torch.cat(parts, -1) if len(parts) > 1 else parts[0]
        return result if add_to is None else result.add_(add_to)

    def _apply(self, x: Tensor, module: str) -> Tensor:
        product = functional.linear(x, self._tensors[f"{module}.weight"], self._tensors.get(f"{module}.bias"))
        scale = self._tensors.get(f"{module}.scale")
        return product if scale is None else product.mul_(scale)

    def mlp(self, x: Tensor, mlp: Mlp, norm: Norm | None = None, add_to: Tensor | None = None) -> Tensor:
        inner, *gated = self.linear(x, mlp.up, norm).chunk(len(mlp.up.modules), -1)
        inner = self._activations[mlp.activation](inner)
        return self.linear(inner * gated[0] if gated else inner, mlp.down, add_to=add_to)

    def attend(self, qkv: Tensor, heads: Heads) -> Tensor:
        spec = heads.spec

        def by_heads(x: Tensor, norm: Norm | None) -> Tensor:
            if norm:
                x = self.norm(x if spec.norm_spans_heads else x.unflatten(-1, (-1, spec.head_dim)), norm)
            return x.reshape(*qkv.shape[:2], -1, spec.head_dim).transpose(1, 2)

        q, k, v = qkv.split([spec.query_size, spec.key_size, spec.key_size], -1)
        q, k, v = by_heads(q, heads.query_norm), by_heads(k, heads.key_norm), by_heads(v, None)
        attended = functional.scaled_dot_product_attention(q, k, v, enable_gqa=spec.num_kv_heads < spec.num_heads)
        return attended.transpose(1, 2).flatten(2)
