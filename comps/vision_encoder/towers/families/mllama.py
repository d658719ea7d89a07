"""The tower of Llama-3.2-Vision. Its tiles attend to each other, so an image goes through it in one piece."""

import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor
from transformers.models.mllama.configuration_mllama import MllamaConfig
from transformers.models.mllama.modeling_mllama import MllamaVisionModel

from ....common.rpc.tensors import Array
from ....layers.in_torch import to_tensor
from ....models.checkpoint import Checkpoint
from ....models.families.mllama import MllamaVision
from ....v1.sequence_pb2 import TileLayout
from ..base import TowerOptions
from ..compute.torch_device import configure_torch
from ..pixels import normalize, split
from ..scaler import Scaler
from ..weights import Source, TowerWeights


class _Stack(torch.nn.Module):
    """Takes the place of transformers' own, which keeps the output of every layer.

    Meta's model was trained on the inputs of the listed layers, and keeping only those saves a gigabyte.
    """

    def __init__(self, layers: torch.nn.ModuleList, listed: list[int]) -> None:
        super().__init__()
        self.layers = layers
        self._listed = listed

    def forward(self, x: Tensor, attention_mask: Tensor) -> SimpleNamespace:
        inputs = {}
        for index, layer in enumerate(self.layers):
            if index in self._listed:
                inputs[index] = x
            x = layer(x, attention_mask=attention_mask)
        return SimpleNamespace(last_hidden_state=x, hidden_states=inputs)


class MllamaTower:
    """It is transformers' own, filled with the checkpoint's tensors."""

    batch_size = 1

    def __init__(self, checkpoint: Checkpoint, vision: MllamaVision, options: TowerOptions) -> None:
        self._vision, self._scale = vision, Scaler(vision.resample, options.num_threads)
        self._device, self._dtype = configure_torch(vision, options)
        self.arithmetic = str(self._dtype)
        config: Any = MllamaConfig.from_dict(checkpoint.json("config.json"))
        sizes = config.vision_config
        self._num_slots: int = sizes.max_num_tiles
        self._grids = [tuple(grid) for grid in sizes.supported_aspect_ratios]
        with torch.device("meta"):
            tower = MllamaVisionModel._from_config(sizes, attn_implementation="sdpa")
            self._projector = torch.nn.Linear(sizes.vision_output_dim, config.text_config.hidden_size)
        tower.transformer = _Stack(tower.transformer.layers, sizes.intermediate_layers_indices)
        tower.global_transformer = _Stack(tower.global_transformer.layers, [])
        self._tower = tower
        whole = torch.nn.ModuleDict({"vision_model": tower, "multi_modal_projector": self._projector}).eval()
        shapes = {name: tuple(blank.shape) for name, blank in whole.state_dict().items()}
        self._weights = TowerWeights(checkpoint, vision.tensor_prefixes, shapes, lambda n: Source((n, f"model.{n}")))
        self._weights.merger.dtype = np.dtype(self.arithmetic.removeprefix("torch."))
        state = {name: to_tensor(self._weights.read(name)).to(self._device, self._dtype) for name in shapes}
        whole.load_state_dict(state, assign=True)

    def cut(self, picture: Image, layout: TileLayout) -> list[Array]:
        """One piece: the whole grid, black where the picture does not reach. It is enlarged only to one tile's size."""
        size = self._vision.tile_size
        canvas = np.zeros(((layout.rows or 1) * size, (layout.columns or 1) * size, 3), np.uint8)
        width, height = min(max(picture.width, size), canvas.shape[1]), min(max(picture.height, size), len(canvas))
        if width / picture.width < height / picture.height:
            height = min(math.floor(picture.height * (width / picture.width)) or 1, height)
        else:
            width = min(math.floor(picture.width * (height / picture.height)) or 1, width)
        canvas[:height, :width] = np.asarray(self._scale(picture, (width, height)))
        return [canvas]

    def encode(self, tiles: Sequence[Array]) -> list[Array]:
        return [self._encode(canvas) for canvas in tiles]

    def checksum(self) -> int:
        return self._weights.checksum()

    @torch.inference_mode()
    def _encode(self, canvas: Array) -> Array:
        """Empty slots are run too, since the real tiles attend to them, and only their results are dropped."""
        size, device = self._vision.tile_size, self._device
        shapes = [(rows * size, columns * size, 3) for rows, columns in self._grids]
        if canvas.shape not in shapes:
            raise ValueError(f"a piece has shape {list(canvas.shape)}, which is no grid of tiles of {size} pixels")
        tiles = torch.from_numpy(normalize(split(canvas, size), self._vision.pixel_scale))
        slots = torch.zeros(1, 1, self._num_slots, *tiles.shape[1:], device=device, dtype=self._dtype)
        slots[0, 0, : len(tiles)] = tiles
        states = self._tower(
            pixel_values=slots,
            aspect_ratio_ids=torch.full((1, 1), 1 + shapes.index(canvas.shape), device=device),
            aspect_ratio_mask=(torch.arange(self._num_slots, device=device) < len(tiles))[None, None],
        ).last_hidden_state
        rows: Array = self._projector(states[0, 0, : len(tiles)].flatten(0, 1)).cpu().float().numpy()
        return rows
