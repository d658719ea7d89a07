"""A tower that a TowerSpec describes, on whichever back end can run it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from PIL.Image import Image

from ...common.errors import VlmeshError
from ...common.rpc.tensors import Array
from ...common.settings import DTypeName
from ...layers.native.packing import Storage
from ...models.checkpoint import Checkpoint
from ...models.family import Vision
from ...models.tower_spec import CHANNELS
from ...planning.tower_precision import batch_size, needs_torch
from ...v1.sequence_pb2 import TileLayout
from .base import TowerOptions
from .checked import was_checked
from .native_vit import NativeVit
from .patches import to_patches
from .weights import Source, TowerWeights

if TYPE_CHECKING:
    from .torch_vit import TorchVit


def _storage(checkpoint: Checkpoint, asked: DTypeName) -> Storage:
    if asked in ("bfloat16", "float16"):
        return asked
    return "int8" if was_checked(checkpoint) else "stored"


class VitTower(ABC):
    """A family adds how pictures are cut and how its tensors are named."""

    unused: tuple[str, ...] = ()
    """Prefixes of tensors that may be stored too, and are not read."""

    def __init__(self, checkpoint: Checkpoint, vision: Vision, options: TowerOptions) -> None:
        if vision.spec is None:
            raise VlmeshError(f"the tower {vision.tower!r} needs a TowerSpec, and the model's family gave none")
        self._spec = vision.spec
        self._weights = TowerWeights(checkpoint, vision.tensor_prefixes, self._spec.shapes(), self.source, self.unused)
        self._compute: NativeVit | TorchVit
        if needs_torch(vision, options.dtype, options.on_gpu):
            from . import torch_vit

            self._compute = torch_vit.TorchVit(vision, self._spec, self._weights, options)
        else:
            storage = _storage(checkpoint, options.dtype)
            self._compute = NativeVit(self._spec, vision.pixel_scale, self._weights, storage, options.num_threads)
        self.arithmetic = self._compute.arithmetic
        self.batch_size = batch_size(vision, options.on_gpu)

    @abstractmethod
    def cut(self, picture: Image, layout: TileLayout) -> list[Array]: ...

    @abstractmethod
    def source(self, name: str) -> Source:
        """Where the checkpoint keeps one of `TowerSpec.shapes`."""

    def encode(self, tiles: Sequence[Array]) -> list[Array]:
        due = (self._spec.tile_size, self._spec.tile_size, CHANNELS)
        if wrong := [tile.shape for tile in tiles if tile.shape != due]:
            raise ValueError(f"a tile has shape {list(wrong[0])}, and the tower takes {list(due)}")
        batches = (np.stack(tiles[start : start + self.batch_size]) for start in range(0, len(tiles), self.batch_size))
        # Copies, since a batch's memory is used again, and would else live as long as any of its tiles.
        return [rows.copy() for batch in batches for rows in self._compute(to_patches(batch, self._spec))]

    def checksum(self) -> int:
        return self._weights.checksum()
