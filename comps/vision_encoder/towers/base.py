"""What the encoder asks of a tower, and what towers share."""

from abc import ABC, abstractmethod

import numpy as np
import torch
from PIL.Image import Image

from ...common import host
from ...common.settings import DTypeName
from ...common.tensors import Array
from ...models.checkpoint import Checkpoint
from ...models.family import Vision
from ...models.tensor_files import TensorFiles, refuse_unexpected
from ...v1.sequence_pb2 import TileLayout


def configure_torch(dtype: DTypeName, num_threads: int) -> torch.dtype:
    """Picks the arithmetic by the CPU, whatever the weights are stored in."""
    torch.set_num_threads(num_threads)
    return torch.bfloat16 if dtype != "float32" and host.has_fast_bfloat16() else torch.float32


class Tower(ABC):
    """The tower and its projector. One thread at a time may call it."""

    def __init__(self, checkpoint: Checkpoint, vision: Vision, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self._files = TensorFiles(checkpoint)
        self._prefixes = vision.tensor_prefixes

    @abstractmethod
    def cut(self, picture: Image, layout: TileLayout) -> Array:
        """The normalised tiles, float32 [tiles, 3, size, size], in the order that the prompt has them."""

    @abstractmethod
    def _forward(self, tiles: torch.Tensor) -> torch.Tensor:
        """From [tiles, 3, size, size] to [tiles, tokens per tile, the decoder's hidden size]."""

    def encode(self, tile: Array) -> Array:
        """One tile's rows. Tiles go one by one, so an image's embeddings never depend on what else is encoded."""
        with torch.inference_mode():
            return self._forward(torch.from_numpy(tile)[None].to(self.dtype))[0].float().numpy()

    def _fill(self, modules: dict[str, torch.nn.Module]) -> None:
        """Gives modules made on the meta device the tensors stored under their prefixes."""
        unread = {name for name in self._files.names() if name.startswith(self._prefixes)}
        for prefix, module in modules.items():
            state = {}
            for name, blank in module.state_dict().items():
                stored = self._files.find((prefix + name,), tuple(blank.shape))
                state[name] = torch.from_numpy(self._files.read(stored).astype(np.float32)).to(self.dtype)
                unread.discard(stored)
            module.load_state_dict(state, assign=True)
            module.eval()
        refuse_unexpected(unread)
