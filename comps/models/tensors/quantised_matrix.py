"""A matrix of 4-bit or 8-bit weights in one form, however a checkpoint packs them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import ml_dtypes
import numpy as np

from ...common.rpc.tensors import Array

Code = Literal["int4", "int8", "fp4", "fp8"]

BITS: dict[Code, int] = {"int4": 4, "fp4": 4, "int8": 8, "fp8": 8}
LEVELS: dict[Code, Array] = {
    "int4": np.arange(16, dtype=np.float32),
    "int8": np.arange(256, dtype=np.float32),
    "fp4": np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32),
    "fp8": np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32),
}
"""What each code stands for."""

MIDDLE: dict[Code, int] = {"int4": 8, "int8": 128, "fp4": 0, "fp8": 0}
"""The zero point of weights that have none of their own."""

_VALUES_IN_CACHE = 1 << 16


@dataclass(frozen=True)
class QuantisedMatrix:
    """With g = groups[c], weight [r, c] is (LEVELS[code][codes[r, c]] - zeros[r, g]) * scales[r, g] * factors[r]."""

    code: Code
    codes: Array
    """uint8 [rows, columns], one for each weight."""

    groups: Array
    """int32 [columns]. They ascend unless the checkpoint has act-order. A rank's columns may hold a part of a group."""

    scales: Array
    """[rows, groups] in their stored type: float32, float16, bfloat16 or float8_e4m3fn."""

    zeros: Array | None = None
    """uint8 [rows, groups], for integer codes only. None if the checkpoint is symmetric: they are then all `MIDDLE`."""

    factors: Array | None = None
    """float32 [rows], from a scale for the whole tensor. None for ones."""

    @classmethod
    def join(cls, parts: Sequence["QuantisedMatrix"]) -> "QuantisedMatrix":
        """The rows of parts that are alike in all else."""
        if len(parts) == 1:
            return parts[0]
        names = [name for name in ("codes", "scales", "zeros", "factors") if getattr(parts[0], name) is not None]
        joined: dict[str, Any] = {name: np.concatenate([getattr(part, name) for part in parts]) for name in names}
        return replace(parts[0], **joined)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    @property
    def is_shuffled(self) -> bool:
        """Whether the columns do not follow their groups, as with act-order."""
        return bool((self.groups[1:] < self.groups[:-1]).any())

    def rows(self, rows: Array | slice) -> "QuantisedMatrix":
        zeros, factors = (None if part is None else part[rows] for part in (self.zeros, self.factors))
        return replace(self, codes=self.codes[rows], scales=self.scales[rows], zeros=zeros, factors=factors)

    def columns(self, columns: Array | slice) -> "QuantisedMatrix":
        """Groups that keep no column are left out."""
        kept, groups = np.unique(self.groups[columns], return_inverse=True)
        zeros = None if self.zeros is None else self.zeros[:, kept]
        codes, scales = self.codes[:, columns], self.scales[:, kept]
        return replace(self, codes=codes, groups=groups.astype(np.int32), scales=scales, zeros=zeros)

    def dequantised(self) -> Array:
        """In float32."""
        scales = self.scales.astype(np.float32)
        if self.factors is not None:
            scales *= self.factors[:, None]
        weights = np.empty(self.shape, np.float32)
        sizes = None if self.is_shuffled else np.bincount(self.groups)

        def spread(values: Array) -> Array:
            return values.take(self.groups, 1) if sizes is None else values.repeat(sizes, 1)

        step = max(_VALUES_IN_CACHE // self.shape[1], 1)
        for rows in (slice(start, start + step) for start in range(0, len(weights), step)):
            block = weights[rows]
            block[...] = LEVELS[self.code].take(self.codes[rows]) if self.code in ("fp4", "fp8") else self.codes[rows]
            block -= MIDDLE[self.code] if self.zeros is None else spread(self.zeros[rows].astype(np.float32))
            block *= spread(scales[rows])
        return weights
