"""Each fused operation against the torch reference in float32."""

import dataclasses

import numpy as np
import pytest
import torch

from support.gpu import ANYWHERE, DEVICE, DTYPES, TOLERANCES, batch_of, launches
from vlmesh.layers.ops import Heads, Linear, Mlp, Norm, Recurrence
from vlmesh.llm_stage.backends.torch.cuda.ops import FusedOps
from vlmesh.llm_stage.backends.torch.cuda.tables import Room, TableMaker
from vlmesh.llm_stage.backends.torch.cuda.tasks import Gpu
from vlmesh.llm_stage.backends.torch.ops import Memory, TorchOps
from vlmesh.models.layer_spec import Attention, DeltaNet, NormSpec

pytestmark = ANYWHERE

BLOCK = 32
RMS = NormSpec("rms", 0.1)
HEADS = {
    "groups of 4": Attention(8, 2, 32, qk_norm=RMS),
    "groups of 3, odd heads": Attention(3, 1, 24),
    "no groups": Attention(2, 2, 16),
    "one group of 20": Attention(20, 1, 8),
    "a window": Attention(2, 1, 16, window=50),
}
MIXED = list(zip(HEADS, ["float16", "float32"] * 2 + ["float32"], strict=True))  # the interpreter is slow
if DEVICE != "cpu":
    MIXED = [(heads, dtype) for heads in HEADS for dtype in TOLERANCES]
PLUS_ONE = NormSpec("rms", 0.1, plus_one=True)
FORMS = {
    "two-way, partial rope": Attention(2, 1, 24, qk_norm=PLUS_ONE, rope=range(4, 16), two_way_images=True),
    "two-way in a window": Attention(2, 1, 16, qk_norm=RMS, value_norm=True, window=5, two_way_images=True),
    "shared keys, scaled": Attention(2, 1, 16, qk_norm=RMS, score_scale=0.4, window=40, kv_from=0),
    "one norm, no rope": Attention(2, 2, 16, qk_norm=RMS, norm_spans_heads=True, rope=range(0), value_norm=True),
}
REAL_HEADS = {
    "Qwen3": Attention(32, 8, 128, qk_norm=RMS),
    "Phi-3": Attention(32, 32, 96),
    "Qwen3.5": Attention(24, 4, 256, qk_norm=RMS, rope=range(64)),
    "Gemma 3": Attention(8, 4, 256, qk_norm=RMS, window=1024, two_way_images=True),
    "Gemma 4": Attention(32, 4, 512, qk_norm=RMS, rope=range(256, 768), value_norm=True),
}


def random(*shape, dtype):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(DEVICE, getattr(torch, dtype))


def memory_of(dtype, cache=None):
    return Memory(torch.device(DEVICE), dtype, 1, BLOCK, None, {0: cache})


def both(tensors, batch, cache=None, tables=None):
    """Ours, and the reference on the same values in float32."""
    dtype = next(iter(tensors.values())).dtype
    wide = None if cache is None else cache.to(torch.float32, copy=True)
    ours, reference = FusedOps(memory_of(dtype, cache), batch, tables), TorchOps(memory_of(torch.float32, wide), batch)
    ours.enter(tensors)
    reference.enter({name: tensor.float() for name, tensor in tensors.items()})
    return ours, reference, wide


def check(ours, expected, dtype):
    torch.testing.assert_close(ours.float(), expected, atol=TOLERANCES[dtype], rtol=TOLERANCES[dtype], equal_nan=True)


def tables_for(spec, batch, dtype, padded):
    """With the number of their rows."""
    is_real = getattr(spec, "head_dim", 0) > 32
    maker = TableMaker([spec], BLOCK, getattr(torch, dtype), Gpu(132, 227 << 10) if is_real else Gpu(8, 100 << 10))
    num_rows = len(batch.cos) + 3 * padded
    packed, layout = maker.pack(batch, Room(num_rows, has_prompts=True) if padded else None)
    return maker.unpack(torch.from_numpy(packed).to(DEVICE), layout), num_rows


def check_rows(ours, expected, dtype):
    """What follows the expected rows is padding."""
    assert expected.isfinite().all()
    check(ours[: len(expected)], expected, dtype)
    assert not ours[len(expected) :].any()


def check_attention(spec, dtype, past, rows, padded=False, first_block=0):
    """The first two sequences share a block. Padding is NaN, as is all that was not written or lies before the window.

    Each chunk has an image from its second row to its last but one.
    """
    counts = [-(-(before + new) // BLOCK) for before, new in zip(past, rows, strict=True)]
    order = first_block + np.random.default_rng(0).permutation(sum(counts) + 2)
    blocks = np.split(order, np.cumsum(counts))[:-1]
    blocks[1][0] = blocks[0][0]
    ends = [
        before + (max(i + 1, new - 1) if i else 1) for before, new in zip(past, rows, strict=True) for i in range(new)
    ]
    batch = batch_of(past, rows, blocks, spec.rope_columns, visible_ends=np.array(ends, np.int32))
    pools = batch.block_ids, batch.block_ids[::-1]
    batch = dataclasses.replace(batch, block_ids=pools[bool(spec.window)], window_block_ids=pools[not spec.window])
    shape = (2, (order.max() + 1) * BLOCK, spec.num_kv_heads, spec.head_dim)
    cache = torch.full(shape, torch.nan, dtype=getattr(torch, dtype), device=DEVICE)
    for chunk, before in enumerate(past):
        seen = slice(max(before + 1 - spec.window, 0) if spec.window else 0, before if spec.has_cache else None)
        written = batch.slots(chunk, BLOCK, bool(spec.window))[seen]
        cache[:, written] = random(2, len(written), *shape[2:], dtype=dtype)
    widths = {"q": spec.query_size, "k": spec.key_size} if spec.norm_spans_heads else dict.fromkeys("qk", spec.head_dim)
    gains = {f"{name}.weight": 1 + 0.3 * random(n, widths[name], dtype=dtype)[0] for n, name in enumerate("qk", 1)}
    tables, num_rows = tables_for(spec, batch, dtype, padded)
    ours, reference, wide = both(gains, batch, cache, tables)
    norms = [Norm(name, spec.qk_norm) for name in spec.projections[:2] if spec.qk_norm]
    heads = Heads(0 if spec.has_cache else 1, spec, *norms)
    qkv = random(num_rows, spec.query_size + 2 * spec.key_size * spec.has_cache, dtype=dtype)
    qkv[sum(rows) :] = torch.nan
    expected = reference.attend(qkv[: sum(rows)].float(), heads)
    check_rows(ours.attend(qkv, heads), expected, dtype)
    check(cache[:, first_block * BLOCK :], wide[:, first_block * BLOCK :], dtype)


@launches("cache._fill_cache", "attention._attend", "attention._join")
@pytest.mark.parametrize(("heads", "dtype"), MIXED)
def test_attention_and_the_cache_on_a_mixed_step(heads, dtype):
    """Streams with and without guesses, of which some cross into a new stretch, beside prompts new and continued."""
    past, rows = [300, 126, 0, 0, 61, 255], [1, 7, 1, 9, 70 if heads != "one group of 20" else 10, 1]
    check_attention(HEADS[heads], dtype, past, rows, padded=dtype == "float16")


@pytest.mark.parametrize("dtype", DTYPES if DEVICE != "cpu" else ["float32"])
@pytest.mark.parametrize("heads", FORMS)
def test_further_forms_of_attention(heads, dtype):
    """An image that spans two tiles and ends in a later turn of the loop, and one that spans two stretches."""
    check_attention(FORMS[heads], dtype, [70, 124, 15], [1, 7, 20], padded=True)


def check_delta_rule(spec, dtype, chunks, padded=False):
    """A chunk is its rows, the slots that it starts from and ends in, and its guesses. Other slots are NaN."""
    rows, sources, targets, guesses = np.array(chunks, np.int32).T
    more = {"states_in": sources, "states_out": targets, "num_lasting": rows - guesses}
    batch = batch_of(0 * rows, rows, [[0] * -(-count // BLOCK) for count in rows], **more)
    states = torch.full((targets.max() + 2, spec.state_values), torch.nan, device=DEVICE)
    used = np.unique(sources[sources >= 0])
    states[used] = random(len(used), spec.state_values, dtype="float32")
    shapes = {name: shape for name, shape in spec.shapes(1).items() if len(shape) != 2}
    weights = {name: random(n, *shape, dtype=dtype)[0] / 2 for n, (name, shape) in enumerate(shapes.items(), 1)}
    weights["decay_bias.weight"][:2] = torch.tensor([-12, 100])  # one head forgets nothing, and one everything
    tables, num_rows = tables_for(spec, batch, dtype, padded)
    ours, reference, wide = both(weights, batch, states, tables)
    x, recurrence = random(num_rows, sum(spec.widths.values()), dtype=dtype), Recurrence(0, spec, "")
    x[rows.sum() :] = torch.nan
    check_rows(ours.recur(x, recurrence), reference.recur(x[: rows.sum()].float(), recurrence), dtype)
    check(states, wide, "float32")


@launches("delta._convolve", "delta._scan", "delta._gate")
@pytest.mark.parametrize(
    ("spec", "dtype"),
    [
        (DeltaNet(2, 4, 12, 20, 4, 0.01), "float32"),
        (DeltaNet(1, 2, 128, 24, 3, 0.01), "float16"),
        pytest.param(DeltaNet(2, 4, 16, 32, 4, 0.01), "bfloat16", marks=pytest.mark.cuda),
    ],
)
def test_the_delta_rule_on_a_mixed_step(spec, dtype):
    """Streams with and without guesses, two of them from one snapshot, beside prompts new and continued."""
    chunks = [(1, 3, 3, 0), (4, 1, 1, 2), (1, -1, 4, 0), (10, -1, 5, 0), (2, 0, 6, 1), (11, 0, 7, 2)]
    check_delta_rule(spec, dtype, chunks, padded=dtype != "float16")


@pytest.mark.cuda
def test_the_delta_rule_at_a_real_size():
    chunks = [(700, -1, 0, 0), (333, 1, 1, 0), (5, 2, 3, 4), *((1, slot, slot, 0) for slot in range(4, 60))]
    check_delta_rule(DeltaNet(16, 32, 128, 128, 4, 1e-6), "bfloat16", chunks)


@pytest.mark.cuda
@pytest.mark.parametrize(("heads", "dtype"), [*((heads, "bfloat16") for heads in REAL_HEADS), ("Qwen3", "float32")])
def test_attention_at_real_sizes(heads, dtype):
    check_attention(REAL_HEADS[heads], dtype, [30000, 1021, 0, 2000, *[500] * 20], [1, 5, 700, 333, *[1] * 20])


@pytest.mark.cuda
def test_attention_past_two_billion_values():
    if torch.cuda.mem_get_info()[0] < 40 << 30:
        pytest.skip("needs 40 GiB")
    check_attention(REAL_HEADS["Qwen3"], "bfloat16", [100, 40], [1, 50], first_block=2**31 // (BLOCK * 8 * 128) + 1)


@launches("rows._norm")
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("kind", "plus_one"), [("rms", False), ("rms", True), ("layer", False)])
def test_norms(kind, plus_one, dtype):
    tensors = {"n.weight": random(200, dtype=dtype)} | (
        {"n.bias": random(1, 200, dtype=dtype)[0]} if kind != "rms" else {}
    )
    ours, reference, _ = both(tensors, batch_of([0], [1], [[0]]))
    x, norm = 0.4 * random(3, 200, dtype=dtype) + 0.3, Norm("n", NormSpec(kind, 0.1, plus_one))
    check(ours.norm(x, norm), reference.norm(x.float(), norm), dtype)


@launches("rows._activate")
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("num_rows", [1, 5])
@pytest.mark.parametrize(("activation", "up"), [("silu", ("gate", "up")), ("gelu", ("up",)), ("gelu_tanh", ("up",))])
def test_mlps(activation, up, num_rows, dtype):
    tensors = {
        f"{'+'.join(up)}.weight": random(1100 * len(up), 40, dtype=dtype) / 5,
        "down.weight": random(40, 1100, dtype=dtype) / 50,
        "n.weight": 1 + random(40, dtype=dtype) / 4,
    }
    if len(up) == 1:
        tensors |= {"up.bias": random(1100, dtype=dtype), "down.bias": random(40, dtype=dtype)}
    ours, reference, _ = both(tensors, batch_of([0], [1], [[0]]))
    x, mlp, norm = (
        random(num_rows, 40, dtype=dtype),
        Mlp(Linear(up), activation, Linear(("down",), True)),
        Norm("n", RMS),
    )
    expected = reference.mlp(x.float(), mlp, norm, x.float())
    check(ours.mlp(x, mlp, norm, x), expected, dtype)
