"""The gated delta rule, in float32 whatever the arithmetic: the convolution, a scan over the rows, and the gated norm.

The value columns of a head's matrix do not depend on each other. So a program of one warp keeps a few of them in
registers, takes all of a chunk's rows in turn, and reads and writes the state once. One sequence of Qwen3.5 is 256 such
programs. The form that takes 64 rows at once would gain only on tensor cores, which round float32 to 10 bits.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ......models.layer_spec import DeltaNet
from ...delta import LENGTH_EPS

CHUNK_FIELDS = tl.constexpr(6)
"""Its first row; its number of rows, 0 for padding; the slot that it starts from, or -1; the slot that takes its state,
and after how many rows; for a tile, the chunk's rows before it."""

_STATE_VALUES_PER_PROGRAM = 2048
_HEADS_PER_PROGRAM = 8


class Chunks(NamedTuple):
    """A step's work, as int32 tensors."""

    whole: Tensor
    tiles: Tensor


def tile_rows(spec: DeltaNet) -> int:
    """Enough that only a chunk's first tile reads its state, and so may overwrite it."""
    rows: int = triton.next_power_of_2(max(spec.conv_width, 8))
    return rows


@triton.jit
def _inputs(
    new: tl.tensor,
    old: tl.tensor,
    rows: tl.tensor,
    exists: tl.tensor,
    oldest: tl.tensor,
    WIDTH: tl.constexpr,
    CONV: tl.constexpr,
) -> tl.tensor:
    """Negative rows are those before the chunk, which its state has from `oldest` on."""
    own = tl.load(new + rows * WIDTH, exists & (rows >= 0), 0).to(tl.float32)
    return own + tl.load(old + rows * CONV, exists & (rows < 0) & (rows >= oldest), 0)


@triton.jit
def _convolve(
    mixed: tl.tensor,
    gates: tl.tensor,
    x: tl.tensor,
    states: tl.tensor,
    tiles: tl.tensor,
    query_taps: tl.tensor,
    key_taps: tl.tensor,
    value_taps: tl.tensor,
    decay_log: tl.tensor,
    decay_bias: tl.tensor,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    CONV: tl.constexpr,
    STATE: tl.constexpr,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    QUERY_SCALE: tl.constexpr,
    EPS: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    head, tile = tl.program_id(0), tiles + tl.program_id(1) * CHUNK_FIELDS
    first_row, num_rows = tl.load(tile).to(tl.int64), tl.load(tile + 1)
    source, target = tl.load(tile + 2).to(tl.int64), tl.load(tile + 3).to(tl.int64)
    lasting, done = tl.load(tile + 4).to(tl.int64), tl.load(tile + 5).to(tl.int64)
    if num_rows == 0:
        return
    value_head, lines, columns = head - 2 * KEY_HEADS, tl.arange(0, ROWS)[:, None], tl.arange(0, PADDED)[None, :]
    channels = tl.minimum(head, 2 * KEY_HEADS) * KEY_DIM + tl.maximum(value_head, 0) * VALUE_DIM + columns
    is_query, is_value = channels < KEY_HEADS * KEY_DIM, channels >= 2 * KEY_HEADS * KEY_DIM
    in_head, rows = columns < tl.where(value_head >= 0, VALUE_DIM, KEY_DIM), done + lines
    exists, oldest = in_head & (rows < num_rows), tl.where(source >= 0, 1 - TAPS, 0)
    new, old = x + first_row * WIDTH + channels, states + source * STATE + (TAPS - 1) * CONV + channels

    sums = tl.zeros([ROWS, PADDED], tl.float32)
    for tap in tl.static_range(TAPS):
        taps = channels * TAPS + tap
        weights = tl.load(query_taps + taps, in_head & is_query, 0)
        weights += tl.load(key_taps + taps - KEY_HEADS * KEY_DIM * TAPS, in_head & ~is_query & ~is_value, 0)
        weights += tl.load(value_taps + taps - 2 * KEY_HEADS * KEY_DIM * TAPS, in_head & is_value, 0)
        sums += weights.to(tl.float32) * _inputs(new, old, rows + (tap + 1 - TAPS), exists, oldest, WIDTH, CONV)
    sums *= tl.sigmoid(sums)
    scale = tl.rsqrt(tl.sum(sums * sums, 1, keep_dims=True) + EPS) * tl.where(is_query, QUERY_SCALE, 1.0)
    tl.store(mixed + (first_row + rows) * CONV + channels, tl.where(is_value, sums, sums * scale), exists)

    if value_head >= 0:
        b = x + (first_row + rows) * WIDTH + (WIDTH - 2 * VALUE_HEADS) + value_head
        a = tl.load(b + VALUE_HEADS, rows < num_rows, 0).to(tl.float32) + tl.load(decay_bias + value_head).to(
            tl.float32
        )
        rate = tl.exp(tl.load(decay_log + value_head).to(tl.float32))
        pair = gates + ((first_row + rows) * VALUE_HEADS + value_head) * 2
        tl.store(pair, tl.sigmoid(tl.load(b, rows < num_rows, 0).to(tl.float32)), rows < num_rows)
        tl.store(pair + 1, tl.exp(-rate * (tl.maximum(a, 0.0) + tl.log(1 + tl.exp(-tl.abs(a))))), rows < num_rows)
    if done == 0:
        in_tail = in_head & (lines < TAPS - 1)
        tail = _inputs(new, old, lasting + (1 - TAPS) + lines, in_tail, oldest, WIDTH, CONV)
        tl.debug_barrier()  # other threads may still have to read what this one overwrites
        tl.store(states + target * STATE + lines * CONV + channels, tail, in_tail)


@triton.jit
def _scan(
    results: tl.tensor,
    mixed: tl.tensor,
    gates: tl.tensor,
    states: tl.tensor,
    chunks: tl.tensor,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    CONV: tl.constexpr,
    STATE: tl.constexpr,
    PADDED: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    head, chunk = tl.program_id(1), chunks + tl.program_id(2) * CHUNK_FIELDS
    first_row, num_rows = tl.load(chunk).to(tl.int64), tl.load(chunk + 1)
    source, target, lasting = tl.load(chunk + 2).to(tl.int64), tl.load(chunk + 3).to(tl.int64), tl.load(chunk + 4)
    if num_rows == 0:
        return
    lines, columns = tl.arange(0, PADDED), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    in_key, in_value = lines < KEY_DIM, columns < VALUE_DIM
    exists = in_key[:, None] & in_value[None, :]
    places = (STATE - VALUE_HEADS * KEY_DIM * VALUE_DIM) + (head * KEY_DIM + lines)[:, None] * VALUE_DIM + columns
    stored = exists & (lines < tl.where(source >= 0, KEY_DIM, 0))[:, None]
    state = tl.load(states + source * STATE + places, stored, 0)

    queries, values = head // (VALUE_HEADS // KEY_HEADS) * KEY_DIM + lines, head * VALUE_DIM + columns
    row, pair = mixed + first_row * CONV, gates + (first_row * VALUE_HEADS + head) * 2
    result = results + first_row * VALUE_HEADS * VALUE_DIM
    query, key = tl.load(row + queries, in_key, 0), tl.load(row + KEY_HEADS * KEY_DIM + queries, in_key, 0)
    value = tl.load(row + 2 * KEY_HEADS * KEY_DIM + values, in_value, 0)
    strength, decay = tl.load(pair), tl.load(pair + 1)
    for guessed in tl.static_range(2):
        for turn in range(lasting if guessed else 0, num_rows if guessed else lasting):
            # The next row is asked for first, so that it arrives while this one is computed.
            goes_on = (turn + 1 < num_rows).to(tl.int32)
            row, pair = row + goes_on * CONV, pair + goes_on * 2 * VALUE_HEADS
            next_query = tl.load(row + queries, in_key, 0)
            next_key = tl.load(row + KEY_HEADS * KEY_DIM + queries, in_key, 0)
            next_value = tl.load(row + 2 * KEY_HEADS * KEY_DIM + values, in_value, 0)
            next_strength, next_decay = tl.load(pair), tl.load(pair + 1)
            state *= decay
            state += key[:, None] * (strength * (value - tl.sum(state * key[:, None], 0)))[None, :]
            tl.store(result + values, tl.sum(state * query[:, None], 0), in_value)
            result += VALUE_HEADS * VALUE_DIM
            query, key, value, strength, decay = next_query, next_key, next_value, next_strength, next_decay
        if not guessed:
            tl.store(states + target * STATE + places, state, exists)


@triton.jit
def _gate(
    target: tl.tensor,
    results: tl.tensor,
    x: tl.tensor,
    gains: tl.tensor,
    count: tl.tensor,
    EPS: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    CONV: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)[None, :]
    heads = tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)[:, None]
    exists, places = (heads < HEADS) & (columns < DIM), heads * DIM + columns
    is_real = exists & (heads < tl.where(row < tl.load(count), HEADS, 0))
    own = tl.load(results + row * HEADS * DIM + places, is_real, 0)
    z = tl.load(x + row * WIDTH + CONV + places, is_real, 0).to(tl.float32)
    own *= tl.rsqrt(tl.sum(own * own, 1, keep_dims=True) / DIM + EPS)
    own *= tl.load(gains + columns, columns < DIM, 0).to(tl.float32)
    tl.store(target + row * HEADS * DIM + places, own * z * tl.sigmoid(z), exists)


def recur(x: Tensor, spec: DeltaNet, weights: list[Tensor], states: Tensor, chunks: Chunks, count: Tensor) -> Tensor:
    """As the reference's. Rows from `count` on are padding, and become zeros.

    `weights` are the convolutions of q, k and v, decay_log, decay_bias and the norm's.
    """
    *mixing, gains = weights
    x, (num_rows, width), heads = x.contiguous(), x.shape, spec.num_value_heads
    mixed, gates, results = (
        x.new_empty(num_rows, size, dtype=torch.float32) for size in (spec.conv_size, 2 * heads, spec.value_size)
    )
    sizes = (spec.num_key_heads, heads, spec.key_dim, spec.value_dim, spec.conv_size, spec.state_values)
    keys, values = triton.next_power_of_2(spec.key_dim), triton.next_power_of_2(spec.value_dim)
    _convolve[(2 * spec.num_key_heads + heads, len(chunks.tiles))](
        mixed,
        gates,
        x,
        states,
        chunks.tiles,
        *mixing,
        *sizes,
        width,
        spec.conv_width,
        spec.key_dim**-0.5,
        LENGTH_EPS,
        max(keys, values),
        tile_rows(spec),
    )
    columns = min(max(_STATE_VALUES_PER_PROGRAM // keys, 1), values)
    _scan[(triton.cdiv(spec.value_dim, columns), heads, len(chunks.whole))](
        results, mixed, gates, states, chunks.whole, *sizes, keys, columns, num_warps=1, num_stages=1
    )
    gated = x.new_empty(num_rows, spec.value_size)
    _gate[(num_rows, triton.cdiv(heads, _HEADS_PER_PROGRAM))](
        gated,
        results,
        x,
        gains,
        count,
        spec.norm_eps,
        heads,
        spec.value_dim,
        spec.conv_size,
        width,
        values,
        _HEADS_PER_PROGRAM,
    )
    return gated
