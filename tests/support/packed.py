"""Packed matrices for torch, from no checkpoint."""

import numpy as np
import torch

from support.quantised import FORMATS, rounded
from vlmesh.llm_stage.backends.torch.quantised.loading import MatrixLoader
from vlmesh.models.tensors.quantised_matrix import QuantisedMatrix

KINDS = {
    "zero points": ("awq", 128, 384, None),
    "groups of 32, a short last one": ("w4a16", 32, 208, None),
    "act-order": ("gptq-act-order", 64, 192, None),
    "a rank's part of act-order": ("gptq-act-order", 64, 384, slice(100, 290)),
    "a rank that starts within a group": ("w4a16", 128, 512, slice(88, 360)),
    "8 bits with zero points": ("w8a16", 32, 160, None),
    "8 bits, a scale for each row": ("w8a8", 0, 1104, None),
    "fp8 blocks": ("fp8-block", 128, 256, None),
    "a rank's part of NVFP4": ("nvfp4", 16, 160, slice(8, 152)),
}
"""A format, its group size, the stored width and the columns that are kept."""


def random_matrix(kind, height, seed=0):
    """The groups' sizes differ, so that no group's scale passes for another's."""
    form, size, width, kept = KINDS[kind]
    random = np.random.default_rng(seed)
    sizes = random.uniform(0.2, 1.5, (height, -(-width // 16))).repeat(16, 1)[:, :width] / width**0.5
    matrix = rounded(
        (random.normal(0.3, 1, (height, width)) * sizes).astype(np.float32), FORMATS[form].with_group(size)
    )
    return matrix.columns(kept or slice(None))


def exact(matrix):
    """Of a matrix or a list of them, quantised or not."""
    if isinstance(matrix, list):
        return torch.stack([*map(exact, matrix)])
    return torch.from_numpy(matrix.dequantised() if isinstance(matrix, QuantisedMatrix) else matrix)


class HeldWeights(dict):
    """As `StageWeights`. A list is a stack of experts."""

    def shape(self, name):
        return tuple(exact(self[name]).shape)

    def is_quantised(self, name):
        return isinstance(self[name][0] if isinstance(self[name], list) else self[name], QuantisedMatrix)

    def read(self, *names):
        return torch.cat([exact(self[name]) for name in names], -2).numpy()

    def read_rows(self, name, rows):
        return self[name][rows.start : rows.stop]

    def read_expert(self, name, number):
        return self[name][number]

    def samples(self, name):
        return [each.rows(slice(1)) for each in (self[name] if isinstance(self[name], list) else [self[name]])]

    def read_quantised(self, name, rows, expert):
        return (self[name] if expert is None else self[name][expert]).rows(slice(rows.start, rows.stop))


def joined(*matrices, dtype=torch.float32, device="cpu", rounding=None):
    weights = HeldWeights({f"{number}.weight": matrix for number, matrix in enumerate(matrices)})
    return MatrixLoader(weights, dtype, lambda module: rounding, torch.device(device))(list(weights))
