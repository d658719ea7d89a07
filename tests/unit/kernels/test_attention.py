"""Attention and norms on their own, against numpy. No rounded product hides a small mistake here."""

import numpy as np
import pytest

from support.named_weights import NamedWeights
from vlmesh import kernels
from vlmesh.kernels.library import Kernels
from vlmesh.layers.native.program import Program, Step
from vlmesh.layers.ops import Heads, Norm
from vlmesh.models.layer_spec import Attention, NormSpec

pytestmark = pytest.mark.skipif(bool(kernels.unavailable()), reason=kernels.unavailable())

BLOCK, NUM_BLOCKS = 32, 40
RMS, LAYER = NormSpec("rms", 0.3), NormSpec("layer", 0.3)  # an epsilon that counts beside values of about 1

# The worst head's error, relative to its length. Rounding the inputs alone to bfloat16 gives 0.007. At 8 bits, steps of
# 2.6 / 127 deviations leave 0.6% in the values and 0.85% in the keys' differences, and the worst has twice the sum.
LIMITS = {16: 1e-3, 8: 0.03}


@pytest.fixture(params=kernels.instruction_sets(), autouse=True)
def instruction_set(request, monkeypatch):
    monkeypatch.setenv(kernels.VARIABLE, request.param)


class NormWeights(NamedWeights):
    def __init__(self, spec, width):
        shapes = spec.shapes("q", width) | spec.shapes("k", width) if spec else {}
        super().__init__({name: 1 + 0.3 * normal(width, seed=i) for i, name in enumerate(shapes)})


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def normalized(x, spec, module):
    if not spec:
        return x
    weights = NormWeights(spec, x.shape[-1])
    x = x - x.mean(-1, keepdims=True) * (spec.kind == "layer")
    x = x / np.sqrt((x * x).mean(-1, keepdims=True) + spec.eps)
    return x * weights[f"{module}.weight"] + weights.get(f"{module}.bias", 0)


def angles(spec, positions):
    half = np.asarray(positions)[:, None] * 1e6 ** (-np.arange(0, spec.head_dim, 2) / spec.head_dim)
    return np.concatenate([half, half], axis=1)


def projections(spec, num_rows):
    """[rows, query, key and value heads, head_dim]"""
    return normal(num_rows, spec.num_heads + 2 * spec.num_kv_heads, spec.head_dim)


def expected(spec, qkv):
    q, k, v = np.split(qkv.astype(np.float64).swapaxes(0, 1), [spec.num_heads, -spec.num_kv_heads])
    q, k = normalized(q, spec.qk_norm, "q"), normalized(k, spec.qk_norm, "k")
    hidden = np.zeros((len(qkv), len(qkv)))
    if spec.sees == "past":
        turns, signs = angles(spec, range(len(qkv))), np.repeat([-1, 1], spec.head_dim // 2)
        q, k = (x * np.cos(turns) + np.roll(x, spec.head_dim // 2, -1) * signs * np.sin(turns) for x in (q, k))
        hidden = np.triu(hidden - np.inf, 1)
    k, v = (np.repeat(x, spec.num_heads // spec.num_kv_heads, axis=0) for x in (k, v))
    scores = q @ k.swapaxes(1, 2) / spec.head_dim**0.5 + hidden
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return (weights @ v / weights.sum(-1, keepdims=True)).swapaxes(0, 1)


def load(spec, bits=16, num_threads=2):
    heads = Heads(0, spec, *(Norm(module, spec.qk_norm) for module in "qk" if spec.qk_norm))
    width, weights = spec.query_size + 2 * spec.key_size, NormWeights(spec.qk_norm, spec.head_dim)
    program = Program(Kernels(num_threads), weights, width, lambda ops, x: ops.attend(x, heads), None, bits)
    if spec.sees == "past":
        program.allocate(NUM_BLOCKS)
    return program


def attend(program, spec, qkv, cuts=()):
    """One tile, or one sequence on scattered blocks, in steps that start at the cuts."""
    blocks, results = np.random.default_rng(0).permutation(NUM_BLOCKS), []
    for rows in np.split(np.arange(len(qkv)), cuts):
        turns = angles(spec, rows)
        step = Step(np.cos(turns), np.sin(turns), rows[:1], [0, len(rows)], blocks, [0, NUM_BLOCKS])
        results.append(program(qkv[rows].reshape(len(rows), -1), step).copy())
    return np.concatenate(results).reshape(len(qkv), spec.num_heads, spec.head_dim)


def worst_error(spec, qkv, bits=16):
    exact = expected(spec, qkv)
    off = attend(load(spec, bits), spec, qkv) - exact
    return (np.linalg.norm(off, axis=-1) / np.linalg.norm(exact, axis=-1)).max()


@pytest.mark.parametrize("width", [1, 7, 64, 203])
@pytest.mark.parametrize("spec", [RMS, LAYER], ids=["rms", "layer"])
def test_a_norm(spec, width):
    rows = (normal(4, width) + 2) * np.float32([[0], [0.1], [1], [100]])
    program = Program(Kernels(1), NormWeights(spec, width), width, lambda ops, x: ops.norm(x, Norm("q", spec)), None)
    np.testing.assert_allclose(program(rows), normalized(rows.astype(np.float64), spec, "q"), atol=1e-5)


@pytest.mark.parametrize("bits", [16, 8])
@pytest.mark.parametrize(
    ("num_rows", "spec"),
    [(530, Attention(3, 1, 64)), (70, Attention(2, 2, 118, qk_norm=RMS)), (290, Attention(7, 1, 26))],
    ids=["grouped", "normed", "narrow"],
)
def test_rows_see_their_past_and_themselves(num_rows, spec, bits):
    assert worst_error(spec, projections(spec, num_rows), bits) < LIMITS[bits]


@pytest.mark.parametrize(
    ("num_rows", "head_dim", "norm"),
    [(1025, 64, None), (300, 72, None), (256, 80, RMS), (33, 128, LAYER), (17, 13, None), (1, 12, None)],
)
def test_the_rows_of_a_tile_see_each_other(num_rows, head_dim, norm):
    spec = Attention(2, 2, head_dim, "tile", norm)
    assert worst_error(spec, projections(spec, num_rows)) < LIMITS[16]


def test_a_tile_does_not_depend_on_threads_or_the_tiles_before():
    spec = Attention(4, 2, 24, "tile")
    qkv, used = projections(spec, 270), load(spec, num_threads=3)
    for num_rows in (5, 400):
        attend(used, spec, projections(spec, num_rows) * np.nan)
    assert np.array_equal(attend(used, spec, qkv), attend(load(spec, num_threads=1), spec, qkv))


@pytest.mark.parametrize("bits", [16, 8])
def test_a_row_does_not_depend_on_steps_threads_or_what_the_cache_held(bits):
    spec = Attention(3, 1, 40)
    qkv, used = projections(spec, 530), load(spec, bits, num_threads=3)
    attend(used, spec, projections(spec, 560) * np.nan)
    in_steps = attend(used, spec, qkv, cuts=[1, 31, 33, 255, 256, 257, 500, 513, 514, 518])
    assert np.array_equal(in_steps, attend(load(spec, bits, num_threads=1), spec, qkv))


@pytest.mark.parametrize("bits", [16, 8])
def test_keys_with_huge_biases(bits):
    """As Qwen2 has them, in channels that rope turns slowly. At 8 bits a key's own steps would be of 2."""
    spec = Attention(2, 1, 64)
    qkv = projections(spec, 300)
    qkv[:, 2, [30, 31, 63]] += [-120, 250, 90]
    assert worst_error(spec, qkv, bits) < max(LIMITS[bits], 0.005)  # rounding these inputs to float16 gives 0.013


def test_sums_of_integers_do_not_overflow():
    """Every product has the same sign and is as large as can be, and then the weights are all equal too."""
    spec = Attention(1, 1, 128, "tile")
    qkv = np.ones((256, 3, 128), np.float32)
    assert worst_error(spec, qkv) < LIMITS[16]
    qkv[::2, 1:] *= -1
    assert worst_error(spec, qkv) < LIMITS[16]
    qkv[:, 1:] = np.eye(128)[0]
    assert worst_error(spec, qkv) < LIMITS[16]


def test_tokens_of_very_different_sizes():
    """A sink with tiny values takes most of the weight, some values are huge or zero, and some scores are far apart."""
    spec = Attention(1, 1, 64, "tile")
    qkv = projections(spec, 300)
    qkv[:, 0, 0], qkv[0, 1, 0] = 4, 20
    qkv[0, 2] *= 1e-3
    qkv[280, 2] *= 1e5
    qkv[10] = 0
    qkv[20, 0] *= 1e6
    assert worst_error(spec, qkv) < LIMITS[16]


@pytest.mark.parametrize("bits", [16, 8])
@pytest.mark.parametrize("part", range(3), ids=["query", "key", "value"])
def test_a_nan_shows_in_the_rows_that_see_it_and_no_others(part, bits):
    spec = Attention(1, 1, 16)
    qkv = projections(spec, 40)
    qkv[20, part, 3] = np.nan
    spoilt = np.isnan(attend(load(spec, bits), spec, qkv)).any(axis=(1, 2))
    assert np.flatnonzero(spoilt).tolist() == list(range(20, 40 if part else 21))
