"""The kernels' matrix product."""

import math

import numpy as np
import pytest

from support.named_weights import NamedWeights
from vlmesh import kernels
from vlmesh.common.rpc.tensors import BFLOAT16
from vlmesh.kernels.api import constants, ffi
from vlmesh.kernels.library import Kernels
from vlmesh.layers.native.program import Program
from vlmesh.layers.ops import Linear, Mlp

FIRST, SECOND = Linear(("first",)), Linear(("second",))

needs_kernels = pytest.mark.skipif(bool(kernels.unavailable()), reason=kernels.unavailable())
every_format = pytest.mark.parametrize(
    ("bits", "dtype"), [(4, np.float32), (8, np.float32), (16, BFLOAT16), (16, np.float16), (32, np.float32)], ids=str
)


@pytest.fixture(params=kernels.instruction_sets())
def instruction_set(request, monkeypatch):
    monkeypatch.setenv(kernels.VARIABLE, request.param)
    return request.param


def record(tensors, bits, build=lambda ops, x: ops.linear(x, FIRST), num_threads=2):
    weights = NamedWeights({name: tensor for name, tensor in tensors.items() if tensor is not None})
    storage = {4: "int4", 8: "int8", 16: "stored", 32: "float32"}[bits]
    return Program(Kernels(num_threads), weights, weights.shape("first.weight")[1], build, lambda _: storage)


def product(rows, weights, biases=None, bits=8, scales=None):
    return record({"first.weight": weights, "first.bias": biases, "first.scale": scales}, bits)(rows)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def exact(rows, weights):
    return rows.astype(np.float64) @ weights.astype(np.float64).T


def error(ours, expected):
    return np.linalg.norm(ours - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("shape", [(1, 576, 960), (200, 130, 33), (7, 3, 500)], ids=str)
def test_a_product_is_as_close_as_its_rounding_allows(instruction_set, shape, bits):
    rows, weights, biases = normal(*shape[:2]), normal(shape[2], shape[1]), normal(shape[2])
    # Steps of peak / limit leave an error of a step / sqrt(12). A row of weights peaks at about 3.3 deviations, and a
    # group of activations at 2.6. Sixteen levels cannot do better than 9.7% on a normal distribution.
    of_weights = 3.3 / 127 / 12**0.5 if bits == 8 else 0.097
    of_rows = 2.6 / (64 if instruction_set in ("avx2", "avx512") else 127) / 12**0.5
    ours = product(rows, weights, biases, bits)
    assert error(ours, rows @ weights.T + biases) < 1.1 * math.hypot(of_weights, of_rows)


@pytest.mark.parametrize(("bits", "dtype"), [(16, BFLOAT16), (16, np.float16), (32, np.float32)], ids=str)
@pytest.mark.parametrize("shape", [(1, 576, 960), (200, 130, 33), (7, 3, 500), (9, 1100, 40)], ids=str)
def test_stored_weights_lose_only_what_the_arithmetic_must(instruction_set, shape, bits, dtype):
    rows, weights, biases = normal(*shape[:2]), normal(shape[2], shape[1]).astype(dtype), normal(shape[2])
    if (instruction_set, dtype) == ("avx512_bf16", BFLOAT16):
        expected, limit = rows.astype(BFLOAT16), 1e-6
    else:
        # Rows are scaled to a deviation of about 4,000 and weights to at least 3,000; each is off by 1 / sqrt(12).
        expected, limit = rows, 1.3e-4 if bits == 16 else 1e-6
    assert error(product(rows, weights, biases, bits), exact(expected, weights) + biases) < limit


@pytest.mark.parametrize("dtype", [BFLOAT16, np.float16], ids=str)
@pytest.mark.parametrize("of_rows", [1, 30, 1000, 30_000])
@pytest.mark.parametrize("of_weights", [1, 30])
def test_outliers_cost_16_bits_no_more_than_they_cost_bfloat16(instruction_set, dtype, of_rows, of_weights):
    rows, weights = normal(20, 1024), normal(64, 1024)
    rows[:, [5, 700]] *= of_rows
    weights[:, [5, 300]] *= [0.1, of_weights]
    weights = weights.astype(dtype)
    expected = exact(rows, weights)
    of_bfloat16 = error(exact(rows.astype(BFLOAT16), weights), expected)
    assert error(product(rows, weights, bits=16), expected) < 1.001 * of_bfloat16


@every_format
def test_a_rows_result_does_not_depend_on_its_batch(instruction_set, bits, dtype):
    rows, weights = normal(200, 1100), normal(40, 1100).astype(dtype)
    rows[::7, ::200] *= 100  # these send their tiles the slower way, where there is one
    together = product(rows, weights, bits=bits)
    for count in range(1, 18):
        assert np.array_equal(product(rows[count : 2 * count], weights, bits=bits), together[count : 2 * count])


@every_format
def test_no_sum_wraps_where_a_row_equals_its_weights(instruction_set, bits, dtype):
    """Their products all have one sign. Rotated, few values are flat and many are uneven, so all lengths occur."""
    weights = normal(256, 64) * (np.abs(normal(64, 256).T) < np.geomspace(0.03, 3, 256)[:, None])
    weights[:, 0] += 1
    weights = weights.astype(dtype)
    for sign in (1, -1):
        ours = product(sign * weights.astype(np.float32), weights, bits=bits)
        assert np.allclose(ours.diagonal(), sign * exact(weights, weights).diagonal(), rtol=0.05)


@every_format
def test_a_scale_multiplies_an_output_and_its_bias(instruction_set, bits, dtype):
    rows, weights, biases, scales = normal(3, 70), normal(40, 70).astype(dtype), normal(40), normal(2, 40)[0]
    ours = product(rows, weights, biases, bits, scales=scales)
    assert np.allclose(ours, product(rows, weights, biases, bits) * scales, atol=1e-5)


def test_an_outlier_does_not_drown_its_group(instruction_set):
    """With one scale for the group and no rotation, all its other values would round to zero: an error of 1."""
    rows, weights = normal(50, 64), normal(200, 64)
    rows[:, 5], weights[:, 5] = 1000, 0
    rounded_weights = product(np.eye(64, dtype=np.float32), weights)
    assert error(product(rows, weights), rows @ rounded_weights) < 0.7


def test_the_largest_values_do_not_saturate(instruction_set):
    """One column each rotates to the limit in every place, with equal signs where the columns are the same."""
    identity = np.eye(64, dtype=np.float32)
    assert np.allclose(product(identity, identity), identity, atol=1e-6)


@every_format
def test_zeros_stay_zeros(instruction_set, bits, dtype):
    rows, weights = normal(3, 128), normal(4, 128).astype(dtype)
    rows[1], weights[2], weights[3, :64] = 0, 0, 0
    ours = product(rows, weights, bits=bits)
    assert np.isfinite(ours).all()
    assert not ours[1].any()
    assert np.abs(ours[:, 2]).max() < 1e-20


@every_format
def test_a_value_that_is_not_finite_shows_in_its_outputs(instruction_set, bits, dtype):
    rows, weights = normal(3, 128), normal(4, 128)[:3].astype(dtype)
    rows[1, 9], rows[2, 70], weights[0, 37], weights[2, 100] = np.nan, np.inf, np.nan, np.inf
    assert np.argwhere(np.isfinite(product(rows, weights, bits=bits))).tolist() == [[0, 1]]


@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16, np.float64])
def test_weights_of_any_type_are_rounded_alike(instruction_set, dtype):
    rows, weights = normal(3, 100), normal(40, 100).astype(dtype)
    assert np.array_equal(product(rows, weights), product(rows, weights.astype(np.float32)))


@pytest.mark.parametrize(
    ("activation", "function"),
    [
        ("silu", lambda x: x * (1 + math.tanh(x / 2)) / 2),
        ("gelu", lambda x: x * (1 + math.erf(x / 2**0.5)) / 2),
        ("gelu_tanh", lambda x: x * (1 + math.tanh((2 / math.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2),
    ],
)
def test_an_mlp_computes_its_activation(instruction_set, activation, function):
    points = np.float32([*np.linspace(-12, 12, 481), -1e4, -100, 100, 1e4])
    tensors = {"first.weight": np.zeros((len(points), 1)), "first.bias": points, "second.weight": np.eye(len(points))}
    (ours,) = record(tensors, 32, lambda ops, x: ops.mlp(x, Mlp(FIRST, activation, SECOND)))(np.zeros((1, 1)))
    assert np.allclose(ours, [function(x) for x in points.tolist()], rtol=1e-5, atol=1e-6)


@needs_kernels
def test_more_threads_than_cores_lose_no_task():
    program, rows = record({"first.weight": normal(640, 64)}, 8, num_threads=9), normal(2, 9, 64)
    expected = [product(some, normal(640, 64)) for some in rows]
    assert all(np.array_equal(program(rows[turn % 2]), expected[turn % 2]) for turn in range(2000))


@needs_kernels
def test_shapes_that_do_not_fit_are_refused():
    library, matrix = Kernels(1), ffi.new("Matrix *", {"num_outputs": 4, "num_inputs": 8, "bits": 8})
    library.place([matrix])
    for first_row, weights in ((1, normal(4, 8)), (0, normal(4, 9))):
        with pytest.raises(ValueError, match="no place"):
            library.pack(matrix, first_row, weights)
    matrix.bits, matrix.format = 16, constants.BFLOAT16
    with pytest.raises(ValueError, match="cannot hold float16"):
        library.pack(matrix, 0, normal(4, 8).astype(np.float16))
