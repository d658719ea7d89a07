"""Paged attention by SDPA, which runs on any device. A layer's cache is [2, slots, KV heads, head_dim]."""

import itertools

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..base import Batch
from .transfers import upload


class SdpaAttention:
    """Made once per step, and called once per layer. It gathers each sequence's pages."""

    def __init__(self, batch: Batch, block_size: int, device: torch.device) -> None:
        self._chunks: list[tuple[slice, Tensor, Tensor | None]] = []
        written = []
        for index, (start, end) in enumerate(itertools.pairwise(batch.row_starts.tolist())):
            slots, num_past, mask = batch.slots(index, block_size), int(batch.num_past[index]), None
            if end - start > 1:
                mask = torch.ones(end - start, len(slots), dtype=torch.bool, device=device).tril(num_past)
            self._chunks.append((slice(start, end), upload(slots, device), mask))
            written.append(slots[num_past:])
        self._written = upload(np.concatenate(written), device)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, cache: Tensor) -> Tensor:
        """From [rows, heads, head_dim] to [rows, heads * head_dim]. It first writes keys and values to the cache."""
        cache[:, self._written] = torch.stack([key, value]).to(cache.dtype)
        results = []
        for rows, slots, mask in self._chunks:
            keys, values = cache.index_select(1, slots).to(query.dtype).transpose(1, 2)[:, None]
            attended = functional.scaled_dot_product_attention(
                query[rows].transpose(0, 1)[None], keys, values, attn_mask=mask, enable_gqa=True
            )
            results.append(attended[0].transpose(0, 1).flatten(1))
        return torch.cat(results)
