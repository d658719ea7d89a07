"""Guesses how large a matrix's inputs are, without running it. A weight's error costs as much as its input is large.

Trained models have a few inputs that are tens to hundreds of times the others, and their weights give these away.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ...common.rpc.tensors import Array
from ..weights import StageWeights

_VALUES_PER_READ = 1 << 18
_FLOOR = 0.01  # of a mean square, against columns of zeros
_USUAL_NEURON = 3  # up to this size, a neuron's weights say little about its results
_LARGEST_SCALE = 32  # a column's neighbours pay for it, also while its input is small. SmolLM2's stay below this

# For each module, the one with the same inputs whose results flow on, and do not only steer.
_CARRIERS = (
    dict.fromkeys(("q", "k", "v", "q_gate"), "v")
    | dict.fromkeys(("delta_q", "delta_k", "delta_v", "delta_z"), "delta_v")
    | dict.fromkeys(("gate", "up"), "up")
    | dict.fromkeys(("experts_gate", "experts_up"), "experts_up")
)
_NEURONS = {"down": ("gate", "up"), "experts_down": ("experts_gate", "experts_up")}


class _Squares(NamedTuple):
    """The mean squares of a matrix's rows and columns, over that of all its weights."""

    rows: Array
    columns: Array


class Importance:
    def __init__(self, weights: StageWeights) -> None:
        self._weights, self._squares = weights, functools.lru_cache(4)(functools.partial(_squares, weights))

    def of_inputs(self, module: str, expert: int | None = None) -> Array:
        """Their likely mean squares, up to a factor."""
        prefix, dot, name = module.rpartition(".")

        def squares(*names: str) -> list[_Squares]:
            modules = (prefix + dot + name for name in names)
            return [self._squares(other, expert) for other in modules if f"{other}.weight" in self._weights]

        if name in _NEURONS:
            # A neuron with large weights gives the massive activations on which attention sinks rest.
            sizes = np.prod([each.rows for each in squares(*_NEURONS[name])], axis=0)
            return np.asarray((1 + (sizes / _USUAL_NEURON) ** 2) / self._squares(module, expert).columns)
        if name in _CARRIERS and (carrier := squares(_CARRIERS[name])):
            # Training shrinks the weights of a large input, which would drown the others.
            return np.asarray(1 + 2 / carrier[0].columns ** 2)
        return np.ones(self._weights.shape(f"{module}.weight")[-1], np.float32)

    def column_scales(self, modules: Sequence[str], expert: int | None = None) -> Array:
        """What to multiply the columns of these modules by before rounding, and to divide their one input by.

        A group's error is even, and grows with its scaled weights. So it costs the sum of (weight * scale) ** 2 times
        that of (input / scale) ** 2, which is least at this fourth root.
        """
        columns = np.mean([self._squares(module, expert).columns for module in modules], axis=0)
        scales: Array = np.minimum((self.of_inputs(modules[0], expert) / columns) ** 0.25, _LARGEST_SCALE)
        return scales


def _squares(weights: StageWeights, module: str, expert: int | None) -> _Squares:
    rows, columns = [], np.zeros(weights.shape(name := f"{module}.weight")[-1])
    for block in _blocks(weights, name, expert):
        values = block.astype(np.float32, copy=False)
        rows.append(np.einsum("ij,ij->i", values, values))
        columns += np.einsum("ij,ij->j", values, values)
    return _Squares(_relative(np.concatenate(rows)), _relative(columns))


def _blocks(weights: StageWeights, name: str, expert: int | None) -> Iterator[Array]:
    height, width = weights.shape(name)[-2:]
    whole, step = None if expert is None else weights.read_expert(name, expert), max(_VALUES_PER_READ // width, 1)
    for start in range(0, height, step):
        rows = range(start, min(start + step, height))
        yield weights.read_rows(name, rows) if whole is None else whole[rows.start : rows.stop]


def _relative(sums: Array) -> Array:
    """A weight that is not finite spoils only its own row's results."""
    finite = np.nan_to_num(sums.astype(np.float64), nan=0, posinf=0)
    relative: Array = finite / (finite.mean() or 1) + _FLOOR
    return relative.astype(np.float32)
