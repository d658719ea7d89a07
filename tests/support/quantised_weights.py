"""Random matrices in the form that quantised checkpoints are read to, as the weights of a list of operations."""

import ml_dtypes
import numpy as np

from support.named_weights import NamedWeights
from vlmesh.models.tensors.quantised_matrix import BITS, LEVELS, MIDDLE, QuantisedMatrix

FLOAT8 = ml_dtypes.float8_e4m3fn


def random_matrix(shape, code="int4", group=128, scales=np.float16, zeros=False, act_order=False, offset=0, seed=0):
    """Every finite code is as likely. The first group lacks `offset` columns. Products keep their inputs' size."""
    random, (height, width) = np.random.default_rng([seed, *shape]), shape
    groups = (np.arange(width, dtype=np.int32) + offset) // group
    of_groups, finite = (height, groups[-1] + 1), np.flatnonzero(np.isfinite(LEVELS[code])).astype(np.uint8)
    return QuantisedMatrix(
        code,
        random.choice(finite, shape),
        random.permutation(groups) if act_order else groups,
        (random.uniform(0.3, 1.5, of_groups) * random.choice([-1, 1], of_groups)).astype(scales),
        random.integers(0, 2 ** BITS[code], of_groups, np.uint8) if zeros else None,
        np.float32(random.uniform(0.5, 1.5, height) / np.std(LEVELS[code][finite] - MIDDLE[code]) / width**0.5),
    )


class QuantisedWeights(NamedWeights):
    """A tensor may also be a QuantisedMatrix, or a list with one for each expert."""

    def shape(self, name):
        tensor = self[name]
        return (len(tensor), *tensor[0].shape) if isinstance(tensor, list) else tensor.shape

    def is_quantised(self, name):
        return not isinstance(self[name], np.ndarray)

    def samples(self, name):
        return [each.rows(slice(1)) for each in (self[name] if isinstance(self[name], list) else [self[name]])]

    def read_quantised(self, name, rows, expert):
        return (self[name] if expert is None else self[name][expert]).rows(slice(rows.start, rows.stop))

    def read_rows(self, name, rows):
        return (self[name].dequantised() if self.is_quantised(name) else self[name])[rows.start : rows.stop]

    def read_expert(self, name, number):
        return self[name][number].dequantised() if self.is_quantised(name) else self[name][number]
