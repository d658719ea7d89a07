"""A vision transformer on a CPU, in the project's own kernels. No product runs in numpy, whose threads would spin."""

import numpy as np

from ... import kernels
from ...common.rpc.tensors import Array
from ...kernels.library import Kernels
from ...layers import vit
from ...layers.native.packing import Storage
from ...layers.native.program import Program
from ...models.tower_spec import CHANNELS, PixelScale, TowerSpec
from .patches import PatchWeights, start_rows
from .pixels import gain_and_offset
from .weights import TowerWeights


class NativeVit:
    """`storage` is that of the layers. Patches and projector cost little and their error counts in full."""

    def __init__(
        self, spec: TowerSpec, scale: PixelScale, weights: TowerWeights, storage: Storage, num_threads: int
    ) -> None:
        self._spec = spec
        self.arithmetic = f"{storage} in {kernels.instruction_set()}"
        self._gain, self._offset = gain_and_offset(scale, spec.patch_size**2)
        self._start = start_rows(weights, spec)
        self._pixels = np.zeros((spec.num_rows, CHANNELS * spec.patch_size**2), np.float32)
        library, width = Kernels(num_threads), spec.layer.hidden_size
        self._embed = Program(library, PatchWeights(weights), self._pixels.shape[1], vit.embed, lambda _: "stored")
        self._transform = Program(library, weights, width, lambda o, x: vit.transform(o, spec, x), lambda _: storage)
        self._project = Program(
            library, weights, spec.merged_size, lambda o, x: vit.project(o, spec, x), lambda _: "stored"
        )

    def __call__(self, patches: Array) -> Array:
        """Of one tile. The next call overwrites the result."""
        (levels,) = patches
        pixels = np.multiply(levels, self._gain, out=self._pixels[: len(levels)])
        pixels += self._offset
        rows = self._embed(self._pixels)
        rows += self._start
        merged = self._transform(rows)[: len(levels)].reshape(self._spec.tokens_per_tile, -1)
        return self._project(merged)[None]
