"""--quantization in torch, on the device that will hold the result."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ....precision import Quantization
from .packing import Block

_GROUPS = {"int8": 128, "int4": 64}
_SCALE = torch.bfloat16  # float16 has too few digits for the scales of small weights
_SHRINKINGS = (1.0, 0.96, 0.92, 0.88, 0.84, 0.8)


def rounded(weights: Tensor, code: Quantization) -> Block:
    size, count = _GROUPS[code], weights.shape[1]
    grouped = functional.pad(weights.float(), (0, -count % size)).unflatten(1, (-1, size))
    codes, scales, zeros = _to_int8(grouped) if code == "int8" else _to_int4(grouped)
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


def _to_int4(groups: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each group takes the range that leaves the least error: clipping its extremes serves all its other weights."""
    low, high = groups.amin(2, keepdim=True).clamp_max(0), groups.amax(2, keepdim=True).clamp_min(0)

    def codes(scales: Tensor, zeros: Tensor) -> Tensor:
        return (groups / scales).round_().add_(zeros).clamp_(0, 15)

    scales = torch.stack([_as_held((high - low) * (share / 15)) for share in _SHRINKINGS])
    zeros = (7.5 - (low + high) / (2 * scales)).round_().clamp_(0, 15)
    errors = [
        codes(scale, zero).sub_(zero).mul_(scale).sub_(groups).square_().sum(2, keepdim=True)
        for scale, zero in zip(scales, zeros, strict=True)
    ]
    best = torch.stack(errors).argmin(0, keepdim=True)
    scales, zeros = scales.gather(0, best)[0], zeros.gather(0, best)[0]
    return codes(scales, zeros), scales, zeros


def _as_held(scales: Tensor) -> Tensor:
    """Codes are chosen for the scale as it will be. It is never 0."""
    return scales.clamp_min(1e-30).to(_SCALE).float()
