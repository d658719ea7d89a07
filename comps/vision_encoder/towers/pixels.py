"""Cutting pictures up, and normalising their levels."""

import numpy as np

from ...common.rpc.tensors import Array
from ...models.tower_spec import PixelScale


def split(canvas: Array, size: int) -> Array:
    """From [height, width, 3] to contiguous [tiles, size, size, 3], row by row."""
    rows, columns = len(canvas) // size, canvas.shape[1] // size
    tiles = canvas.reshape(rows, size, columns, size, -1).swapaxes(1, 2)
    return np.ascontiguousarray(tiles).reshape(rows * columns, size, size, -1)


def gain_and_offset(scale: PixelScale, num_pixels: int = 1) -> tuple[Array, Array]:
    """For each channel of each pixel. A tower sees level * gain + offset."""
    mean, std = np.tile(scale.mean, num_pixels), np.tile(scale.std, num_pixels)
    return (1 / 255 / std).astype(np.float32), (-mean / std).astype(np.float32)


def normalize(levels: Array, scale: PixelScale) -> Array:
    """From [..., height, width, 3] to float32 [..., 3, height, width], as transformers' processors give them."""
    gain, offset = gain_and_offset(scale)
    return np.ascontiguousarray(np.moveaxis(levels * gain + offset, -1, -3))


def to_levels(normalized: Array, scale: PixelScale) -> Array:
    """Undoes `normalize`, but for the rounding to whole numbers."""
    gain, offset = gain_and_offset(scale)
    levels: Array = (np.moveaxis(normalized, -3, -1) - offset) / gain
    return levels
