"""Paged attention by SDPA, which runs on any device. A layer's cache is [2, slots, KV heads, head_dim]."""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..base import Batch
from .transfers import upload


class RowTables(NamedTuple):
    """A step as tensors of fixed shapes, which a CUDA graph can read anew each time."""

    indices: Tensor
    """[rows]: each row's place in its sequence."""

    blocks: Tensor
    """[rows, any width]: its sequence's blocks, with the last one repeated to fill the width."""

    def slots(self, indices: Tensor, block_size: int) -> Tensor:
        """Where in the pool these [rows, n] tokens of the rows' sequences lie."""
        return self.blocks.gather(1, indices // block_size) * block_size + indices % block_size


class SdpaAttention:
    """Made once per step, and called once per layer. It gathers each sequence's pages."""

    def __init__(self, batch: Batch, cache: Tensor, block_size: int) -> None:
        self._chunks: list[tuple[slice, Tensor, Tensor | None]] = []
        for index, (start, end) in enumerate(itertools.pairwise(batch.row_starts.tolist())):
            slots = upload(batch.slots(index, block_size), cache.device)
            mask = None
            if end - start > 1:
                mask = torch.ones(end - start, len(slots), dtype=torch.bool, device=cache.device)
                mask = mask.tril(int(batch.num_past[index]))
            self._chunks.append((slice(start, end), slots, mask))

    def __call__(self, query: Tensor, cache: Tensor) -> Tensor:
        """From [rows, heads, head_dim] to [rows, heads * head_dim]."""
        results = []
        for rows, slots, mask in self._chunks:
            key, value = cache.index_select(1, slots).to(query.dtype).transpose(1, 2)[:, None]
            attended = functional.scaled_dot_product_attention(
                query[rows].transpose(0, 1)[None], key, value, attn_mask=mask, enable_gqa=True
            )
            results.append(attended[0].transpose(0, 1).flatten(1))
        return torch.cat(results)


class PaddedSdpaAttention:
    """The same in one call, with every row's sequence padded to one length."""

    def __init__(self, tables: RowTables, cache: Tensor, block_size: int) -> None:
        indices = torch.arange(tables.blocks.shape[1] * block_size, device=cache.device)
        self._mask = (indices <= tables.indices[:, None])[:, None, None]
        # Padding repeats the row's own slot: a mask does not hide the NaN that an unwritten one may hold.
        self._slots = tables.slots(torch.minimum(indices, tables.indices[:, None]), block_size)

    def __call__(self, query: Tensor, cache: Tensor) -> Tensor:
        key, value = cache[:, self._slots].to(query.dtype).transpose(2, 3)
        grouped = query.unflatten(1, (key.shape[1], -1))  # the heads that share a KV head count as its rows
        return functional.scaled_dot_product_attention(grouped, key, value, attn_mask=self._mask).flatten(1)
