"""Weights as graph constants, kept in their stored width or compressed to int8."""

from typing import Any

import numpy as np
import openvino as ov
import openvino.opset13 as op

from ....common.tensors import BFLOAT16, Array

Node = Any

GROUP_SIZE = 64
_QUANTISED_ROWS = 2048  # at a time, so that no float32 copy of a whole head is ever held


def ints(*values: int) -> Node:
    return op.constant(np.array(values, np.int64))


def quantise(weight: Array) -> tuple[Array, Array]:
    """Symmetric int8 in groups along the input axis, offset by 128: uint8 [out, groups, size] and its scales."""
    rows, columns = weight.shape
    size = GROUP_SIZE if columns % GROUP_SIZE == 0 else columns
    groups = weight.reshape(rows, -1, size)
    values = np.empty(groups.shape, np.uint8)
    scales = np.empty((*groups.shape[:2], 1), np.float16)
    for start in range(0, rows, _QUANTISED_ROWS):
        part = slice(start, start + _QUANTISED_ROWS)
        block = groups[part].astype(np.float32)
        # The floor keeps a group of zeros, or of tiny values, from being divided by 0.
        scales[part] = np.maximum(np.abs(block).max(axis=-1, keepdims=True) / 127, np.finfo(np.float16).tiny)
        values[part] = np.clip(np.rint(block / scales[part].astype(np.float32)), -127, 127) + 128
    return values, scales


class Constants:
    """The plug-in leaves a narrow constant narrow when a Convert follows it, and widens it inside the product."""

    def __init__(self, dtype: np.dtype[Any] | None, int8: bool) -> None:
        self._dtype = dtype
        self._int8 = int8
        self.num_bytes = 0

    def vector(self, values: Array) -> Node:
        return self._constant(values.astype(np.float32))

    def matrix(self, weight: Array) -> Node:
        if self._int8:
            values, scales = quantise(weight)
            centred = op.subtract(
                op.convert(self._constant(values), "f16"), op.convert(op.constant(np.uint8(128)), "f16")
            )
            node = op.reshape(op.multiply(centred, self._constant(scales)), ints(*weight.shape), False)
        else:
            node = self._constant(weight if self._dtype is None else weight.astype(self._dtype, copy=False))
        return node if node.get_element_type() == ov.Type.f32 else op.convert(node, "f32")

    def _constant(self, array: Array) -> Node:
        self.num_bytes += array.nbytes
        if array.dtype != BFLOAT16:
            return op.constant(array)
        tensor = ov.Tensor(ov.Type.bf16, array.shape)
        tensor.data.view(np.uint16)[:] = array.view(np.uint16)
        return ov.op.Constant(tensor, shared_memory=True)
