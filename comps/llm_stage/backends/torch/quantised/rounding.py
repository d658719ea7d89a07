"""--quantization in torch, on the device that will hold the result."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ....precision import Quantization
from .packing import Block

_GROUPS = {"int8": 128, "int4": 32}
_SCALE = torch.bfloat16  # float16 has too few digits for the scales of small weights
_SHRINKINGS = (1.02, 0.98, 0.94, 0.9, 0.86, 0.82)


def rounded(weights: Tensor, code: Quantization, importance: Tensor | None = None) -> Block:
    """At int4 a column's squared errors count as much as its `importance`."""
    size, count = _GROUPS[code], weights.shape[1]

    def grouped(values: Tensor) -> Tensor:
        return torch.unflatten(functional.pad(values.float(), (0, -count % size)), -1, (-1, size))

    importance = weights.new_ones(count) if importance is None else importance
    codes, scales, zeros = (
        _to_int8(grouped(weights)) if code == "int8" else _to_int4(grouped(weights), grouped(importance))
    )
    return Block(
        code,
        np.arange(count, dtype=np.int32) // size,
        codes.flatten(1)[:, :count].to(torch.uint8),
        scales.squeeze(2).to(_SCALE),
        None if zeros is None else zeros.squeeze(2).to(torch.uint8),
    )


def _to_int8(groups: Tensor) -> tuple[Tensor, Tensor, None]:
    scales = _as_held(groups.abs().amax(2, keepdim=True) / 127)
    return (groups / scales).round_().clamp_(-128, 127).add_(128), scales, None


def _to_int4(groups: Tensor, importance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each group tries several ranges, refits the scale to each by least squares, and takes that of the least error."""
    low, high = groups.amin(2, keepdim=True).clamp_max(0), groups.amax(2, keepdim=True).clamp_min(0)

    def levels(steps: Tensor, zeros: Tensor) -> Tensor:
        return (groups / steps).round_().clamp_(-zeros, 15 - zeros)

    def trial(share: float) -> Tensor:
        steps = _as_held((high - low) * (share / 15))
        zeros = (7.5 - (low + high) / (2 * steps)).round_().clamp_(0, 15)
        weighted = (own := levels(steps, zeros)) * importance
        cross = (weighted * groups).sum(2, keepdim=True)
        scales = cross / weighted.mul_(own).sum(2, keepdim=True).clamp_min(1e-30)
        return torch.stack([cross * scales, scales, zeros])

    explained, scales, zeros = torch.stack([trial(share) for share in _SHRINKINGS], dim=1)
    best = explained.max(0, keepdim=True).indices
    scales, zeros = _as_held(scales.gather(0, best)[0]), zeros.gather(0, best)[0]
    return levels(scales, zeros).add_(zeros), scales, zeros


def _as_held(scales: Tensor) -> Tensor:
    """Codes are chosen for the scale as it will be. It is never 0."""
    return scales.clamp_min(1e-30).to(_SCALE).float()
