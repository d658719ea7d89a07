"""The product with a weight in plain torch. One that is narrower than the rows is widened a block at a time."""

import torch
from torch import Tensor
from torch.nn import functional

from .packed import Matrix, PackedMatrix, Weight, num_outputs, parts_of

WIDENED_VALUES = 1 << 20

_WIDENED_ON_A_GPU = 1 << 23  # where a launch takes longer than a small block


def block_height(width: int, device: torch.device) -> int:
    return max((WIDENED_VALUES if device.type == "cpu" else _WIDENED_ON_A_GPU) // width, 1)


def multiply(x: Tensor, weight: Weight, expert: int | None = None) -> Tensor:
    products = [_multiply(x, part, expert) for part in parts_of(weight)]
    return torch.cat(products, dim=1) if len(products) > 1 else products[0]


def _multiply(x: Tensor, matrix: Matrix, expert: int | None) -> Tensor:
    if isinstance(matrix, PackedMatrix):
        x = matrix.inputs(x, expert or 0)
    else:
        matrix = matrix if expert is None else matrix[expert]
        if x.dtype == matrix.dtype:
            return functional.linear(x, matrix)
        if len(x) == 1 and x.is_cpu:  # torch's narrow matrix-vector product is fast without 16-bit arithmetic too
            return functional.linear(x.to(matrix.dtype), matrix).to(x.dtype)
    product = x.new_empty(len(x), num_outputs(matrix))
    step = block_height(x.shape[1], x.device)
    for start in range(0, product.shape[1], step):
        rows = slice(start, start + step)
        block = matrix.dequantised(rows, expert or 0) if isinstance(matrix, PackedMatrix) else matrix[rows]
        product[:, rows] = functional.linear(x, block.to(x.dtype))
    return product
