"""The heads' norms, rope and the write to the KV cache, in one kernel."""

import triton
import triton.language as tl
from torch import Tensor

from ......models.layer_spec import Attention

_HEADS_PER_PROGRAM = 16


@triton.jit
def _fill_cache(
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    slots: tl.tensor,
    rope: tl.tensor,
    query_gains: tl.tensor,
    key_gains: tl.tensor,
    EPS: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_HALF: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)[:, None]
    columns = tl.arange(0, PADDED_HALF)[None, :]
    in_half = columns < DIM // 2
    is_query, is_value = heads < HEADS, heads >= HEADS + KV_HEADS
    exists = in_half & (heads < HEADS + 2 * KV_HEADS)
    own = qkv + (row * (HEADS + 2 * KV_HEADS) + heads) * DIM + columns
    stored_low, stored_high = tl.load(own, exists, 0), tl.load(own + DIM // 2, exists, 0)
    cos = tl.load(rope + row * DIM + columns, in_half, 0)
    sin = tl.load(rope + row * DIM + DIM // 2 + columns, in_half, 0)
    slot = tl.load(slots + row + tl.zeros_like(heads)).to(tl.int64)

    low, high = stored_low.to(tl.float32), stored_high.to(tl.float32)
    if query_gains is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / DIM + EPS)
        low *= scale * _gains(query_gains + columns, key_gains + columns, is_query, in_half)
        high *= scale * _gains(query_gains + DIM // 2 + columns, key_gains + DIM // 2 + columns, is_query, in_half)
    low, high = low * cos - high * sin, high * cos + low * sin

    tl.debug_barrier()  # where heads are small, several warps read the same values
    tl.store(own, low, exists & is_query)
    tl.store(own + DIM // 2, high, exists & is_query)
    place = (slot * KV_HEADS + heads - HEADS) * DIM + columns
    writes = exists & (slot >= 0) & (heads >= HEADS)
    tl.store(keys + place, low, writes & ~is_value)
    tl.store(keys + place + DIM // 2, high, writes & ~is_value)
    tl.store(values + place - KV_HEADS * DIM, stored_low, writes & is_value)
    tl.store(values + place - KV_HEADS * DIM + DIM // 2, stored_high, writes & is_value)


@triton.jit
def _gains(of_queries: tl.tensor, of_keys: tl.tensor, is_query: tl.tensor, exists: tl.tensor) -> tl.tensor:
    return tl.where(is_query, tl.load(of_queries, exists, 0), tl.load(of_keys, exists, 0)).to(tl.float32)


def fill_cache(qkv: Tensor, cache: Tensor, slots: Tensor, rope: Tensor, spec: Attention, gains: list[Tensor]) -> None:
    """Turns the queries in place. A row whose slot is negative writes nothing to the cache.

    A row of `rope` is half a head's cosines and then its sines. `gains` are those of the heads' RMS norms, if any.
    """
    query_gains, key_gains = gains or (None, None)
    grid = (len(qkv), triton.cdiv(spec.num_heads + 2 * spec.num_kv_heads, _HEADS_PER_PROGRAM))
    _fill_cache[grid](
        qkv,
        *cache.unbind(),
        slots,
        rope,
        query_gains,
        key_gains,
        spec.qk_norm.eps if spec.qk_norm else 0.0,
        spec.num_heads,
        spec.num_kv_heads,
        spec.head_dim,
        triton.next_power_of_2(spec.head_dim // 2),
        _HEADS_PER_PROGRAM,
    )
