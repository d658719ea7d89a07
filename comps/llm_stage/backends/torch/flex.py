"""Paged attention by FlexAttention, which reads the pages where they lie, in one kernel for the whole step."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from ....common.errors import one_line
from ..base import Batch
from .attention import SdpaAttention

log = logging.getLogger(__name__)

TILE_ROWS = 16
Attention = Callable[[Batch, Tensor, int], Callable[[Tensor, Tensor], Tensor]]


class FlexAttention:
    """The whole pool is one long key sequence. Each tile of query rows visits only the blocks that its rows can see."""

    def __init__(self, kernel: Callable[..., Any], batch: Batch, cache: Tensor, block_size: int) -> None:
        self._kernel = kernel
        self._options = {"BLOCK_M": TILE_ROWS, "BLOCK_N": block_size, "FORCE_USE_FLEX_ATTENTION": True}
        num_slots, num_chunks, num_rows = cache.shape[1], len(batch.num_past), int(batch.row_starts[-1])
        # At least two tiles and two chunks, since a size of 1 would be compiled as a case of its own.
        self._padding = max(-num_rows % TILE_ROWS, 2 * TILE_ROWS - num_rows)

        def on_device(values: Any) -> Tensor:
            return torch.from_numpy(values.astype(np.int64)).to(cache.device)

        chunk_of_row = np.repeat(np.arange(num_chunks), np.diff(batch.row_starts))
        index_of_row = np.arange(num_rows) + (batch.num_past - batch.row_starts[:-1])[chunk_of_row]
        owner, reach = (on_device(np.pad(v, (0, self._padding), mode="edge")) for v in (chunk_of_row, index_of_row))
        chunk_of_block = np.repeat(np.arange(num_chunks), np.diff(batch.block_starts))
        first_token = (np.arange(len(batch.block_ids)) - batch.block_starts[chunk_of_block]) * block_size
        # The index within a chunk's sequence of each block's first token; out of reach for the blocks of others.
        start = torch.full((num_chunks + 1, num_slots // block_size), 2**30, dtype=torch.int32, device=cache.device)
        start[on_device(chunk_of_block), on_device(batch.block_ids)] = on_device(first_token).int()

        def visible(batch_index: Tensor, head: Tensor, row: Tensor, slot: Tensor) -> Tensor:
            return start[owner[row], slot // block_size] + slot % block_size <= reach[row]

        needed = (start[owner] <= reach[:, None]).unflatten(0, (-1, TILE_ROWS)).any(dim=1)
        self.mask = BlockMask.from_kv_blocks(
            needed.sum(dim=1, dtype=torch.int32)[None, None],
            needed.to(torch.int8).argsort(dim=1, descending=True, stable=True).int()[None, None],
            BLOCK_SIZE=(TILE_ROWS, block_size),
            mask_mod=visible,
            seq_lengths=(num_rows + self._padding, num_slots),
            compute_q_blocks=False,
        )

    def __call__(self, query: Tensor, cache: Tensor) -> Tensor:
        padded = torch.nn.functional.pad(query, (0, 0, 0, 0, 0, self._padding)).transpose(0, 1)[None]
        key, value = cache.transpose(1, 2)[:, None]
        attended: Tensor = self._kernel(
            padded, key, value, block_mask=self.mask, enable_gqa=True, kernel_options=self._options
        )
        return attended[0, :, : len(query)].transpose(0, 1).flatten(1)


def choose_attention(
    cache: Tensor, num_heads: int, block_size: int, kernel: Callable[..., Any] | None = None
) -> Attention:
    """The fused kernel if it compiles on this device and agrees with SDPA on trial steps, else SDPA.

    The trial writes to the first blocks of `cache`.
    """
    if cache.shape[1] < 3 * block_size:  # too small for the trial
        return SdpaAttention
    try:
        fused = functools.partial(FlexAttention, kernel or torch.compile(flex_attention, dynamic=True))
        cache[:, : 3 * block_size].normal_()
        for num_rows in (2 * block_size - 5, 1):
            batch = _trial_batch(num_rows, block_size)
            query = torch.randn(num_rows + 1, num_heads, cache.shape[-1], dtype=cache.dtype, device=cache.device)
            ours, expected = (kind(batch, cache, block_size)(query, cache) for kind in (fused, SdpaAttention))
            torch.testing.assert_close(ours, expected, atol=1e-4 if cache.dtype == torch.float32 else 3e-2, rtol=0)
    except Exception as error:  # the compiler has many ways to refuse an old card
        log.warning("attention falls back to SDPA, since FlexAttention does not run here: %s", one_line(error)[:300])
        return SdpaAttention
    return fused


def _trial_batch(num_rows: int, block_size: int) -> Batch:
    """A chunk that ends two blocks in reverse order, beside a sequence that decodes."""
    fields = {
        "num_past": [2 * block_size - 2 - num_rows, 6],
        "row_starts": [0, num_rows, num_rows + 1],
        "block_ids": [2, 0, 1],
        "block_starts": [0, 2, 3],
        "logit_rows": [],
        "cos": [],
        "sin": [],
    }
    return Batch(**{name: np.array(values, np.int32) for name, values in fields.items()})
