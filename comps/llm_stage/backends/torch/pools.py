"""What a rank's layers keep of their sequences."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ....layers.transformer import Layer
from ....models.layer_spec import DeltaNet, Shape
from ....planning.pools import Pools

TRIAL_TOKENS, TRIAL_STATES = 512, 2
"""The least that pools hold, for trial steps."""


class LayerPools:
    """Layers of one kind share a tensor, so that a block of all of them is copied in one call."""

    def __init__(self, layers: Sequence[Layer], block_size: int, kv_dtype: torch.dtype) -> None:
        self._block_size, self._kv_dtype = block_size, kv_dtype
        self._kinds: dict[tuple[str, Shape], list[int]] = {}
        """By the pool's name and the shape of what a token or a sequence has in it, the layers' numbers."""

        for layer in layers:
            if isinstance(mixer := layer.spec.mixer, DeltaNet):
                self._kinds.setdefault(("states", (mixer.state_values,)), []).append(layer.number)
            elif mixer.has_cache:
                kind = "window_blocks" if mixer.window else "blocks", (mixer.num_kv_heads, mixer.head_dim)
                self._kinds.setdefault(kind, []).append(layer.number)
        self.tensors: list[tuple[str, Tensor]] = []
        """With their pools' names. [layers, slots, values], or [layers, 2, blocks, tokens, KV heads, head_dim]."""

    @property
    def unit_bytes(self) -> Pools:
        sizes = dict.fromkeys(Pools._fields, 0)
        for (pool, shape), numbers in self._kinds.items():
            width = torch.float32.itemsize if pool == "states" else 2 * self._block_size * self._kv_dtype.itemsize
            sizes[pool] += len(numbers) * math.prod(shape) * width
        return Pools(**sizes)

    def allocate(self, pools: Pools, device: torch.device) -> dict[int, Tensor]:
        """Gives each layer's states as [slots, values], or its cache as [2, tokens, KV heads, head_dim]."""
        by_layer: dict[int, Tensor] = {}
        for (pool, shape), numbers in self._kinds.items():
            least = TRIAL_STATES if pool == "states" else -(-TRIAL_TOKENS // self._block_size)
            count = max(getattr(pools, pool), least)
            if pool == "states":
                views = tensor = torch.empty(len(numbers), count, *shape, device=device)
            else:
                size = len(numbers), 2, count, self._block_size, *shape
                tensor = torch.empty(size, dtype=self._kv_dtype, device=device)
                views = tensor.flatten(2, 3)
            self.tensors.append((pool, tensor))
            by_layer |= zip(numbers, views, strict=True)
        return by_layer
