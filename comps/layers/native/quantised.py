"""Fits a checkpoint's quantised matrices to the kernels, whose groups are equally wide and lie side by side."""

import hashlib
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ...common.rpc.tensors import Array
from ...kernels.api import Pointer, constants
from ...kernels.library import SCALE_FORMATS, Kernels
from ...models.tensors.quantised_matrix import BITS, QuantisedMatrix


class Coding(NamedTuple):
    """A module's fields of a Matrix. Modules can share one if they agree in all of this."""

    fields: dict[str, int]
    digest_of_groups: bytes


def coding_of(samples: Iterable[QuantisedMatrix]) -> Coding:
    """From a row of a module, or of each of its experts, which may differ only in the groups of their columns."""
    digest, sizes, is_shuffled = hashlib.sha256(), [], False
    for sample in samples:
        digest.update(sample.groups.tobytes())
        sizes.append(np.bincount(sample.groups))
        is_shuffled |= sample.is_shuffled
    bits = BITS[sample.code]
    unit = constants.GROUP if len(sizes[0]) == 1 else 4 * bits
    width = -(-int(max(each.max() for each in sizes)) // unit) * unit
    num_gaps = int(max((width - each[:-1]).sum() for each in sizes))
    fields = {"bits": bits, "code": constants.INTEGER if sample.code.startswith("int") else constants.MINIFLOAT}
    fields |= {"format": SCALE_FORMATS[sample.scales.dtype], "has_zeros": sample.zeros is not None}
    fields |= {"scale_width": width, "is_reordered": is_shuffled or num_gaps > 0, "num_gaps": num_gaps}
    return Coding(fields, digest.digest())


def pack_quantised(
    kernels: Kernels, matrix: Pointer, first_row: int, rows: QuantisedMatrix, biases: Array | None, scales: Array | None
) -> None:
    """As `Kernels.pack`."""
    factors = rows.factors
    if scales is not None:
        scales = scales.astype(np.float32)
        biases, factors = None if biases is None else biases * scales, scales if factors is None else factors * scales
    used = slice(rows.groups.max() + 1)
    zeros = None if rows.zeros is None else rows.zeros[:, used]
    order = _order(rows.groups, matrix) if matrix.is_reordered else None
    kernels.pack_quantised(matrix, first_row, rows.codes, rows.scales[:, used], zeros, order, biases, factors)


def _order(groups: Array, matrix: Pointer) -> Array:
    """For each of the matrix's columns its input, or -1 where a group leaves a gap."""
    inputs = np.argsort(groups, kind="stable")
    ascending = groups[inputs]
    within_group = np.arange(len(groups)) - np.searchsorted(ascending, ascending)
    order = np.full(matrix.num_inputs + matrix.num_gaps, -1, np.int32)
    order[ascending * matrix.scale_width + within_group] = inputs
    return order
