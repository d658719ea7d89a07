"""Paged attention by SDPA, which runs on any device. A layer's cache is [2, slots, KV heads, head_dim]."""

import itertools

import torch
from torch import Tensor
from torch.nn import functional

from ..base import Batch


class SdpaAttention:
    """Made once per step, and called once per layer. It gathers each sequence's pages."""

    def __init__(self, batch: Batch, cache: Tensor, block_size: int) -> None:
        self._chunks: list[tuple[slice, Tensor, Tensor | None]] = []
        for index, (start, end) in enumerate(itertools.pairwise(batch.row_starts.tolist())):
            slots = torch.from_numpy(batch.slots(index, block_size)).to(cache.device)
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
