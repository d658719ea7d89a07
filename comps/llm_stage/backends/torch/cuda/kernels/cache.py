"""The heads' norms, rope and the write to the KV cache, in one kernel."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ......models.layer_spec import Attention

_VALUES_PER_PROGRAM = 1024


class Places(NamedTuple):
    """Of a step's rows."""

    num_rows: Tensor
    """The rows from this one on are padding, and write nothing to the cache."""

    slots: Tensor
    rope: Tensor
    """In each attention's `rope_columns`: the first half of the cosines, then that of the sines."""


@triton.jit
def _fill_cache(
    queries: tl.tensor,
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    count: tl.tensor,
    slots: tl.tensor,
    rope: tl.tensor,
    query_gains: tl.tensor,
    key_gains: tl.tensor,
    EPS: tl.constexpr,
    PLUS: tl.constexpr,
    NORMS_VALUES: tl.constexpr,
    ROPE_WIDTH: tl.constexpr,
    ROPE_START: tl.constexpr,
    HALF: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    if row >= tl.load(count):
        return
    heads, columns = tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)[:, None], tl.arange(0, PADDED)[None, :]
    is_query, is_value = heads < HEADS, heads >= HEADS + KV_HEADS
    exists = (columns < DIM) & (heads < HEADS + 2 * KV_HEADS)
    own = qkv + (row * (HEADS + 2 * KV_HEADS) + heads) * DIM
    stored = tl.load(own + columns, exists, 0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(stored * stored, 1, keep_dims=True) / DIM + EPS)

    x = stored
    if query_gains is not None:
        x *= scale * _gains(query_gains, key_gains, columns, columns < DIM, is_query, PLUS)
    if HALF > 0:
        is_low, is_turned = columns < HALF, columns < 2 * HALF
        partners = tl.where(is_low, columns + HALF, columns - HALF)
        partner = tl.load(own + partners, exists & is_turned, 0).to(tl.float32)
        if query_gains is not None:
            partner *= scale * _gains(query_gains, key_gains, partners, is_turned, is_query, PLUS)
        angles = rope + row * ROPE_WIDTH + ROPE_START + tl.minimum(columns, partners)
        cos, sin = tl.load(angles, is_turned, 1), tl.load(angles + HALF, is_turned, 0)
        x = x * cos + partner * tl.where(is_low, -sin, sin)

    tl.store(queries + (row * HEADS + heads) * DIM + columns, x, exists & is_query)
    if KV_HEADS > 0:
        places = (tl.load(slots + row).to(tl.int64) * KV_HEADS + heads - HEADS) * DIM + columns
        tl.store(keys + places, x, exists & ~is_query & ~is_value)
        if NORMS_VALUES:
            stored *= scale
        tl.store(values + places - KV_HEADS * DIM, stored, exists & is_value)


@triton.jit
def _gains(
    of_queries: tl.tensor,
    of_keys: tl.tensor,
    columns: tl.tensor,
    exists: tl.tensor,
    is_query: tl.tensor,
    PLUS: tl.constexpr,
) -> tl.tensor:
    gains = tl.where(is_query, tl.load(of_queries + columns, exists, 0), tl.load(of_keys + columns, exists, 0))
    return gains.to(tl.float32) + PLUS


def fill_cache(qkv: Tensor, cache: Tensor, places: Places, spec: Attention, gains: list[Tensor]) -> Tensor:
    """Gives the queries. `gains` are those of the RMS norms of each query head and each key head, as far as any."""
    queries, norm, padded = (
        qkv.new_empty(len(qkv), spec.query_size),
        spec.qk_norm,
        triton.next_power_of_2(spec.head_dim),
    )
    num_kv_heads, at_once = spec.num_kv_heads * spec.has_cache, max(_VALUES_PER_PROGRAM // padded, 1)
    _fill_cache[(len(qkv), triton.cdiv(spec.num_heads + 2 * num_kv_heads, at_once))](
        queries,
        qkv.contiguous(),
        *cache.unbind(),
        *places,
        *((gains[0], gains[-1]) if gains else (None, None)),
        norm.eps if norm else 1.0,
        float(bool(norm and norm.plus_one)),
        bool(norm and spec.value_norm),
        places.rope.shape[1],
        spec.rope_columns.start,
        len(spec.rope_columns) // 2,
        spec.num_heads,
        num_kv_heads,
        spec.head_dim,
        padded,
        at_once,
    )
    return queries
