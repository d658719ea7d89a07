"""Adds the pairs of a model that is an adapter to its tower's weights."""

import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from ...common.errors import VlmeshError
from ...common.rpc.tensors import Array
from ...models.adapters.pairs import Pair, module_key
from ...models.adapters.placement import check_shape
from ...models.checkpoint import Checkpoint
from ...models.layer_spec import Shape
from ...models.tensors.adapter_files import read_pair


class Merger:
    """Checks at once that each pair under the prefixes fits one of the stored tensors, or lies under `unused`."""

    def __init__(
        self, checkpoint: Checkpoint, prefixes: tuple[str, ...], shapes: Mapping[str, Shape], unused: tuple[str, ...]
    ) -> None:
        self._adapter = adapter = checkpoint.adapter
        self._pairs: dict[str, Pair] = {}
        self.dtype: np.dtype[Any] = np.dtype(np.float32)
        """Of the merged weights. A tower that holds them in a narrower one sets it, and does not round them itself."""

        if adapter is None:
            return
        stored_names, bases = {module_key(name): name for name in shapes}, adapter.bases(checkpoint)
        pairs = adapter.trained_pairs(prefixes)
        with adapter.blamed():
            for key, pair in pairs.items():
                if stored := stored_names.get(f"{key}.weight"):
                    check_shape(pair, shapes[stored], bases)
                    self._pairs[stored] = pair
                elif not f"{key}.".startswith(tuple(map(module_key, unused))):
                    raise VlmeshError(f"it adapts {pair.module}, and the vision tower has no such module; {bases}")

    def merged(self, stored: str, values: Array, first_row: int = 0) -> Array:
        """Some rows of a stored tensor, with its pair's change if it has one."""
        if self._adapter is None or stored not in self._pairs:
            return values
        a, b = read_pair(self._adapter, self._pairs[stored])
        exact = values.astype(np.float32) + (b[first_row : first_row + len(values)] @ a).reshape(values.shape)
        return exact if self.dtype == exact.dtype else _dithered(exact, self.dtype, [zlib.crc32(a.data), first_row])


def _dithered(exact: Array, dtype: np.dtype[Any], seed: list[int]) -> Array:
    """Rounds each value up or down by chance, so that it is right on average; alike in every replica.

    The base's weights lie on the narrow type's grid, so rounding to the nearest would undo every change of less than
    half a step, which may be most of an adapter.
    """
    near = exact.astype(dtype)
    error = exact - near.astype(np.float32)
    far = np.nextafter(near, np.copysign(np.float32(np.inf), error).astype(dtype))
    step = np.abs(far.astype(np.float32) - near.astype(np.float32))
    return np.where(np.random.default_rng(seed).random(exact.shape, np.float32) * step < np.abs(error), far, near)
