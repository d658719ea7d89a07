"""A tower that a TowerSpec describes, on whichever back end can run it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from PIL.Image import Image

from ...common.errors import VlmeshError
from ...common.rpc.tensors import Array
from ...layers.native.packing import Storage
from ...models.checkpoint import Checkpoint
from ...models.family import Vision
from ...models.tower_spec import CHANNELS
from ...planning.tower_precision import batch_size, needs_torch
from ...v1.sequence_pb2 import TileLayout
from .base import TowerOptions
from .checked import was_checked
from .compute.native_vit import NativeVit
from .compute.patches import Patcher
from .weights import Source, TowerWeights

if TYPE_CHECKING:
    from .compute.torch_vit import TorchVit


def _storage(checkpoint: Checkpoint, vision: Vision, options: TowerOptions) -> Storage:
    if options.quantization:
        return options.quantization
    if options.dtype in ("bfloat16", "float16"):
        return options.dtype
    return "int8" if not vision.is_adapted and was_checked(checkpoint) else "stored"


class VitTower(ABC):
    """A family adds how pictures are cut and how its tensors are named."""

    unused: tuple[str, ...] = ()
    """Prefixes of tensors that may be stored too, and are not read."""

    def __init__(self, checkpoint: Checkpoint, vision: Vision, options: TowerOptions) -> None:
        if vision.spec is None:
            raise VlmeshError(f"the tower {vision.tower!r} needs a TowerSpec, and the model's family gave none")
        self._spec = vision.spec
        self._weights = TowerWeights(checkpoint, vision.tensor_prefixes, self._spec.shapes(), self.source, self.unused)
        self._patcher = Patcher(self._spec, self._weights)
        self._compute: NativeVit | TorchVit
        if needs_torch(vision, options.dtype, options.on_gpu):
            from .compute import torch_vit

            self._compute = torch_vit.TorchVit(vision, self._spec, self._weights, options)
        else:
            storage = _storage(checkpoint, vision, options)
            if storage in ("bfloat16", "float16"):
                self._weights.merger.dtype = np.dtype(storage)
            self._compute = NativeVit(self._spec, vision.pixel_scale, self._weights, storage, options.num_threads)
        self.arithmetic = self._compute.arithmetic
        self.batch_size = batch_size(vision, options.on_gpu)

    @abstractmethod
    def cut(self, picture: Image, layout: TileLayout) -> list[Array]: ...

    @abstractmethod
    def source(self, name: str) -> Source:
        """Where the checkpoint keeps one of `TowerSpec.shapes`."""

    def encode(self, tiles: Sequence[Array]) -> list[Array]:
        for tile in tiles:
            self._check(tile.shape)
        results: list[Array] = []
        for start in range(0, len(tiles), self.batch_size):
            patches, geometry = self._patcher(np.stack(tiles[start : start + self.batch_size]))
            *taps, last = self._compute(patches, geometry)
            # Copies, since a batch's memory is used again, and would else live as long as any of its tiles.
            results += [np.hstack(parts)[geometry.places] for parts in zip(last, *taps, strict=True)]
        return results

    def _check(self, shape: tuple[int, ...]) -> None:
        spec, size = self._spec, self._spec.tile_size
        if spec.max_tokens:
            *frames, height, width, _ = shape
            due = f"up to {spec.max_tokens} squares of {size} pixels"
            fits = frames in ([], [spec.num_frames]) and not (height % size or width % size)
            fits = fits and 0 < height * width <= spec.max_tokens * size**2
        else:
            due, fits = str([size, size, CHANNELS]), shape == (size, size, CHANNELS)
        if not fits:
            raise ValueError(f"a tile has shape {list(shape)}, and the tower takes {due}")

    def checksum(self) -> int:
        return self._weights.checksum()
