"""Lists of operations: the same layers through the kernels and through numpy."""

import dataclasses

import numpy as np
import pytest

from support.named_weights import NamedWeights
from vlmesh import kernels
from vlmesh.common.errors import BadInputError
from vlmesh.common.rpc.tensors import BFLOAT16
from vlmesh.kernels.library import Kernels
from vlmesh.layers.native.buffers import assign_buffers
from vlmesh.layers.native.low_ranks import LowRankPacker
from vlmesh.layers.native.operations import Value
from vlmesh.layers.native.packing import Packer
from vlmesh.layers.native.program import Program
from vlmesh.layers.native.recorder import Recorder
from vlmesh.layers.native.step import Step
from vlmesh.layers.ops import Linear, Mlp, Norm
from vlmesh.layers.transformer import Layer
from vlmesh.models.layer_spec import Attention, Dense, LayerSpec, NormSpec

pytestmark = pytest.mark.skipif(bool(kernels.unavailable()), reason=kernels.unavailable())

TILE = LayerSpec(40, NormSpec("layer", 0.3), Attention(2, 2, 12, "tile", qkv_bias=True), Dense(72, bias=True))
NUM_ROWS = 401  # three slices


class Weights(NamedWeights):
    def __init__(self, shapes, dtype=np.float32):
        random = np.random.default_rng(0)
        for name, shape in shapes.items():
            self[name] = (random.standard_normal(shape) / (shape[1] ** 0.5 if shape[1:] else 1.5)).astype(dtype)


class Numpy:
    """Has only what these tests use: layer norms, gated SiLU, and attention within a tile."""

    def __init__(self, weights):
        self._weights = {name: tensor.astype(np.float64) for name, tensor in weights.items()}

    def norm(self, x, norm):
        x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + norm.spec.eps)
        return x * self._weights[f"{norm.module}.weight"] + self._weights[f"{norm.module}.bias"]

    def linear(self, x, linear, norm=None, add_to=0):
        x = self.norm(x, norm) if norm else x
        return add_to + np.hstack([self._product(x, module) for module in linear.modules])

    def _product(self, x, module):
        bounds = self._weights.get(f"{module}.bounds", [-np.inf, np.inf] * 2)
        product = x.clip(*bounds[:2]) @ self._weights[f"{module}.weight"].T
        return (product + self._weights.get(f"{module}.bias", 0)).clip(*bounds[2:])

    def mlp(self, x, mlp, norm=None, add_to=0):
        gate, up = np.hsplit(self.linear(x, mlp.up, norm), 2)
        return self.linear(gate / (1 + np.exp(-gate)) * up, mlp.down, add_to=add_to)

    def attend(self, qkv, heads):
        queries, keys, values = qkv.reshape(len(qkv), 3, heads.spec.num_heads, -1).transpose(1, 2, 0, 3)
        shares = np.exp(queries @ keys.transpose(0, 2, 1) / heads.spec.head_dim**0.5)
        return np.hstack(list(shares / shares.sum(2, keepdims=True) @ values))


def stack(spec, num_layers):
    def build(ops, x):
        for number in range(num_layers):
            x = Layer(spec, number)(ops, x)
        return x

    shapes = {f"layers.{n}.{name}": shape for n in range(num_layers) for name, shape in spec.shapes().items()}
    return Weights(shapes), build


def record(weights, width, build, storage="stored"):
    return Program(Kernels(2), weights, width, build, lambda _: storage)


def rows(count, width):
    return np.random.default_rng(count).standard_normal((count, width), np.float32)


def worst_error(program, weights, build, x):
    ours, expected = program(x), build(Numpy(weights), x.astype(np.float64))
    return (np.linalg.norm(ours - expected, axis=1) / np.linalg.norm(expected, axis=1)).max()


def test_tiles_of_several_slices_pass_through_layers():
    weights, build = stack(TILE, 3)
    program = record(weights, 40, build)
    for count in (5, NUM_ROWS, 193):
        x = rows(count, 40)
        assert worst_error(program, weights, build, x) < 1e-3
        assert np.array_equal(x, rows(count, 40))


def test_no_value_is_overwritten_while_it_is_needed():
    """Values of several widths, which outlive other operations, other slices and a tile's attention."""
    sizes = {"narrow": (8, 40), "wide": (72, 40), "back": (72, 8), "qkv": (72, 72), "out": (72, 24), "last": (99, 72)}
    weights = Weights({f"{name}.weight": shape for name, shape in sizes.items()})
    narrow, wide, back, qkv, out, last = (Linear((name,)) for name in sizes)

    def build(ops, x):
        kept, other = ops.linear(x, narrow), ops.linear(x, wide)
        other = ops.linear(other, qkv, add_to=ops.linear(kept, back))
        attended = ops.attend(ops.linear(other, qkv), Layer(TILE, 0).mixer.heads)
        return ops.linear(ops.linear(kept, back, add_to=ops.linear(attended, out, add_to=other)), last)

    assert worst_error(record(weights, 40, build), weights, build, rows(NUM_ROWS, 40)) < 1e-3


@pytest.mark.parametrize(("sees", "expected"), [("past", [40, 72]), ("tile", [40, 72, 24])])
def test_all_layers_share_a_few_buffers(sees, expected):
    weights, build = stack(dataclasses.replace(TILE, mixer=dataclasses.replace(TILE.mixer, sees=sees)), 5)
    packers = Packer(library := Kernels(1), weights, lambda _: "int8"), LowRankPacker(library, weights, ())
    recorder, first = Recorder(*packers, lambda _: 1), Value(40)
    last = build(recorder, first)
    buffers = dict.fromkeys(assign_buffers(recorder.operations, first, last).values())
    assert [buffer.width for buffer in buffers] == expected


@pytest.mark.parametrize(
    ("dtypes", "storage", "width"),
    [
        ((BFLOAT16, BFLOAT16), "stored", 2),
        ((np.float16, np.float16), "stored", 2),
        ((np.float32, np.float32), "stored", 4),
        ((BFLOAT16, np.float16), "stored", 4),
        ((np.float32, np.float32), "bfloat16", 2),
        ((BFLOAT16, np.float32), "float16", 2),
    ],
    ids=str,
)
def test_weights_are_rounded_only_when_asked(dtypes, storage, width):
    weights = Weights({"a.weight": (128, 256), "b.weight": (128, 256)})
    weights.update({name: weights[name].astype(dtype) for name, dtype in zip(weights, dtypes, strict=True)})

    def build(ops, x):
        return ops.linear(x, Linear(("a", "b")))

    program = record(weights, 256, build, storage)
    held = {name: tensor if storage == "stored" else tensor.astype(storage) for name, tensor in weights.items()}
    limit = 1e-6 if width == 4 else 2e-4  # products in int16; rounding to bfloat16 costs 1.6e-3
    assert worst_error(program, held, build, np.eye(3, 256, dtype=np.float32)) < limit
    assert program.weight_bytes == pytest.approx(width * 256 * 256, rel=0.1)


@pytest.mark.parametrize(
    "build",
    [
        lambda ops, x: ops.linear(x, Linear(("layers.0.down",))),
        lambda ops, x: ops.linear(x, Linear(("layers.0.up",)), add_to=x),
        lambda ops, x: ops.mlp(x, Mlp(Linear(("layers.0.up",)), "silu", Linear(("layers.0.out",)))),
        lambda ops, x: ops.norm(ops.linear(x, Linear(("layers.0.up",))), Norm("layers.0.mlp_norm", TILE.norm)),
        lambda ops, x: ops.attend(x, Layer(TILE, 0).mixer.heads),
    ],
)
def test_operations_that_do_not_fit_are_refused(build):
    with pytest.raises(ValueError, match=r"40|72"):
        record(stack(TILE, 1)[0], 40, build)


def test_rows_of_another_width_are_refused():
    weights, build = stack(TILE, 1)
    with pytest.raises(BadInputError, match="40 wide"):
        record(weights, 40, build)(rows(2, 1))


@pytest.mark.parametrize("wanted", [[], [0], [400], [3, 5, 9, 60, 133, 134, 300]], ids=str)
def test_rows_that_are_not_wanted_stop_early_and_change_no_other(wanted):
    weights, build = stack(dataclasses.replace(TILE, mixer=Attention(4, 2, 12)), 2)
    rows = np.random.default_rng(0).standard_normal((NUM_ROWS + 1, 40), np.float32)

    def run(wanted):
        """The step, and one more row that reads its keys and values."""
        program, blocks, results = record(weights, 40, build), np.arange(13), []
        program.allocate(len(blocks))
        for start, end, own in ((0, NUM_ROWS, wanted), (NUM_ROWS, NUM_ROWS + 1, None)):
            rope = np.ones((end - start, 12), np.float32)
            step = Step(rope, rope, np.array([start]), np.array([0, end - start]), blocks, np.array([0, len(blocks)]))
            results.append(program(rows[start:end], step, own).copy())
        return np.concatenate(results)

    is_equal = (run(wanted) == run(None)).all(axis=1)
    assert is_equal[[*wanted, NUM_ROWS]].all()
    assert not is_equal[200:300].any()


@pytest.mark.parametrize("width", [1, 75])
def test_sums_scales_gates_caps_and_side_rows(width):
    def build(ops, x):
        x = ops.gate(ops.add(ops.scale(ops.side(range(3, 78)), "scalar"), x), ops.side(range(width)), "sigmoid")
        return ops.cap(ops.scale(ops.gate(x, ops.side(range(5, 80)), "silu"), 3), 2)

    x, side = rows(NUM_ROWS + 500, 75), rows(NUM_ROWS + 500, 80) * 2
    gated = (x - 0.5 * side[:, 3:78]) / (1 + np.exp(-side[:, :width])) * side[:, 5:] / (1 + np.exp(-side[:, 5:]))
    program = record(NamedWeights({"scalar.weight": np.float32([-0.5])}), 75, build)
    np.testing.assert_allclose(program(x, Step(side=side)), 2 * np.tanh(1.5 * gated), atol=2e-5)
    for wrong in (None, side[1:], side[:, 1:]):
        with pytest.raises(BadInputError, match="side"):
            program(x, Step(side=wrong))


def test_modules_with_bounds_clamp_their_inputs_and_outputs():
    weights, build = stack(TILE, 1)
    for index, module in enumerate(("q", "v", "out", "gate", "up", "down")):
        weights[f"layers.0.{module}.bounds"] = np.float32([-0.3, 0.5, -0.6, 0.4 if index else np.inf]) * (1 + index / 5)
    assert worst_error(record(weights, 40, build), weights, build, rows(NUM_ROWS, 40)) < 1e-3


def test_the_modules_of_one_product_may_be_held_differently():
    weights = Weights({"a.weight": (50, 128), "b.weight": (3, 128), "c.weight": (40, 128)})
    storage, x = {"a": "int8", "b": "stored", "c": "int4"}.get, rows(NUM_ROWS, 128)

    def product(*modules):
        return Program(Kernels(2), weights, 128, lambda ops, x: ops.linear(x, Linear(modules)), storage)(x)

    assert np.array_equal(product(*"abc"), np.hstack([product(module) for module in "abc"]))
