"""The rows that enter a vision transformer.

Attention does not care for the order of its rows. So they are put in the order of the projector's inputs from the
start, with the class token last, and merging them afterwards (the pixel shuffle) moves nothing.
"""

import numpy as np

from ...common.rpc.tensors import Array
from ...models.tower_spec import TowerSpec
from .weights import TowerWeights

_SHARPNESS = -0.75  # of torch's bicubic filter


def to_patches(tiles: Array, spec: TowerSpec) -> Array:
    """From [tiles, size, size, channels] to [tiles, patches, values]."""
    return _in_order(tiles, spec, spec.patch_size)


class PatchWeights:
    """The convolution as a linear map of a patch's pixels, row by row. Its bias is in `start_rows`."""

    def __init__(self, weights: TowerWeights) -> None:
        kernel = weights.read("patches.weight")
        self.matrix = np.ascontiguousarray(kernel.transpose(0, 2, 3, 1)).reshape(len(kernel), -1)

    def __contains__(self, name: str) -> bool:
        return name == "patches.weight"

    def shape(self, name: str) -> tuple[int, ...]:
        return self.matrix.shape

    def read_rows(self, name: str, rows: range) -> Array:
        return self.matrix[rows.start : rows.stop]


def start_rows(weights: TowerWeights, spec: TowerSpec) -> Array:
    """Float32 [rows, width]: what each row holds before its pixels are added."""
    stored = weights.read("positions").astype(np.float32)
    grid = stored[int(spec.class_token) :].reshape(spec.stored_side, spec.stored_side, -1)
    for _ in range(2):
        grid = _stretch(grid, spec).swapaxes(0, 1)
    rows: Array = _in_order(grid[None], spec, 1)[0] + weights.read("patches.bias").astype(np.float32)
    if spec.class_token:
        return np.concatenate([rows, stored[:1] + weights.read("class_token").astype(np.float32)])
    return rows


def _in_order(grids: Array, spec: TowerSpec, patch: int) -> Array:
    merge, seen = spec.merge_size, spec.side * patch
    axis = (spec.side // merge, merge, patch)
    cells = grids[:, :seen, :seen].reshape(len(grids), *axis, *axis, -1)
    tokens = (4, 1) if spec.by_columns else (1, 4)
    return cells.transpose(0, *tokens, 2, 5, 3, 6, 7).reshape(len(grids), spec.side**2, -1)


def _stretch(grid: Array, spec: TowerSpec) -> Array:
    """Along the first axis."""
    old, places = spec.stored_side, np.arange(spec.side)
    if spec.position_fit == "floor":
        return grid[places * old // spec.side]
    centres = (places + 0.5) * old / spec.side - 0.5
    taps = np.floor(centres)[:, None] + np.arange(-1, 3)
    x = np.abs(taps - centres[:, None])
    near, far = ((_SHARPNESS + 2) * x - _SHARPNESS - 3) * x * x + 1, _SHARPNESS * (x - 1) * (x - 2) ** 2
    shares = np.where(x <= 1, near, far).astype(np.float32)
    stretched: Array = np.einsum("nt,nt...->n...", shares, grid[taps.astype(int).clip(0, old - 1)])
    return stretched
