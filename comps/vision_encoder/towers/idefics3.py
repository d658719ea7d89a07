"""The tower of Idefics3 and SmolVLM: SigLIP, a pixel shuffle and a linear projector."""

import numpy as np
from PIL.Image import Image

from ...common.rpc.tensors import Array
from ...models.checkpoint import Checkpoint
from ...models.families.idefics3 import PROJECTOR_PREFIX, TOWER_PREFIX, Idefics3Vision
from ...v1.sequence_pb2 import TileLayout
from .base import TowerOptions
from .pixels import split
from .scaler import Scaler
from .vit import VitTower
from .weights import Source

_OUTER = {
    "patches.weight": f"{TOWER_PREFIX}embeddings.patch_embedding.weight",
    "patches.bias": f"{TOWER_PREFIX}embeddings.patch_embedding.bias",
    "positions": f"{TOWER_PREFIX}embeddings.position_embedding.weight",
    "final_norm.weight": f"{TOWER_PREFIX}post_layernorm.weight",
    "final_norm.bias": f"{TOWER_PREFIX}post_layernorm.bias",
    "projector.out.weight": f"{PROJECTOR_PREFIX}modality_projection.proj.weight",
}
_MODULES = {
    "attention_norm": "layer_norm1",
    **{module: f"self_attn.{module}_proj" for module in ("q", "k", "v", "out")},
    "mlp_norm": "layer_norm2",
    "up": "mlp.fc1",
    "down": "mlp.fc2",
}


class Idefics3Tower(VitTower):
    def __init__(self, checkpoint: Checkpoint, vision: Idefics3Vision, options: TowerOptions) -> None:
        self._vision, self._scale = vision, Scaler(vision.resample, options.num_threads)
        super().__init__(checkpoint, vision, options)

    def cut(self, picture: Image, layout: TileLayout) -> list[Array]:
        """Each scaling starts from the one before, as in the publisher's processor."""
        vision, size = self._vision, self._vision.tile_size
        picture = self._scale(picture, vision.scaled_size(*picture.size, max(layout.rows, layout.columns)))
        tiles: list[Array] = []
        if layout.num_tiles > 1:
            picture = self._scale(picture, (layout.columns * size, layout.rows * size))
            tiles = list(split(np.asarray(picture), size))
        return [*tiles, np.asarray(self._scale(picture, (size, size)))]

    def source(self, name: str) -> Source:
        if name in _OUTER:
            return Source((_OUTER[name],))
        _, layer, module, kind = name.split(".")
        return Source((f"{TOWER_PREFIX}encoder.layers.{layer}.{_MODULES[module]}.{kind}",))
