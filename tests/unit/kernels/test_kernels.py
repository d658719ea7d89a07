"""The kernels' matrix product."""

import math

import numpy as np
import pytest

from vlmesh import kernels
from vlmesh.common.rpc.tensors import BFLOAT16
from vlmesh.kernels.api import constants, new_matrix
from vlmesh.kernels.library import Kernels

needs_kernels = pytest.mark.skipif(bool(kernels.unavailable()), reason=kernels.unavailable())


@pytest.fixture(params=kernels.instruction_sets())
def instruction_set(request, monkeypatch):
    monkeypatch.setenv(kernels.VARIABLE, request.param)
    return request.param


def product(rows, weights, biases=None, bits=8, epilogue=constants.STORE):
    library, matrix = Kernels(2), new_matrix(*weights.shape, bits)
    library.place([matrix])
    library.pack(matrix, 0, weights, biases)
    return library.linear(rows, matrix, epilogue)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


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


@pytest.mark.parametrize("bits", [8, 4])
def test_zeros_stay_zeros(instruction_set, bits):
    rows, weights = normal(3, 128), normal(4, 128)
    rows[1], weights[2], weights[3, :64] = 0, 0, 0
    ours = product(rows, weights, bits=bits)
    assert np.isfinite(ours).all()
    assert not ours[1].any()
    assert np.abs(ours[:, 2]).max() < 1e-20


@pytest.mark.parametrize("bits", [8, 4])
def test_a_weight_that_is_not_finite_shows_in_its_output(instruction_set, bits):
    weights = normal(3, 128)
    weights[0, 37], weights[2, 100] = np.nan, np.inf
    assert np.isfinite(product(normal(1, 128), weights, bits=bits)).tolist() == [[False, True, False]]


@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16, np.float64])
def test_weights_of_any_type_are_rounded_alike(instruction_set, dtype):
    rows, weights = normal(3, 100), normal(40, 100).astype(dtype)
    assert np.array_equal(product(rows, weights), product(rows, weights.astype(np.float32)))


@pytest.mark.parametrize(
    ("epilogue", "function"),
    [
        (constants.SILU, lambda x: x * (1 + math.tanh(x / 2)) / 2),
        (constants.GELU, lambda x: x * (1 + math.erf(x / 2**0.5)) / 2),
        (constants.GELU_TANH, lambda x: x * (1 + math.tanh((2 / math.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2),
    ],
)
def test_an_epilogue_computes_its_activation(instruction_set, epilogue, function):
    points = np.float32([*np.linspace(-12, 12, 481), -1e4, -100, 100, 1e4])
    (ours,) = product(np.zeros((1, 1)), np.zeros((len(points), 1)), points, epilogue=epilogue)
    assert np.allclose(ours, [function(x) for x in points.tolist()], rtol=1e-5, atol=1e-6)


@needs_kernels
def test_more_threads_than_cores_lose_no_task():
    library, matrix, rows = Kernels(9), new_matrix(640, 64, 8), normal(2, 9, 64)
    library.place([matrix])
    library.pack(matrix, 0, normal(640, 64))
    expected = [product(some, normal(640, 64)) for some in rows]
    assert all(np.array_equal(library.linear(rows[turn % 2], matrix), expected[turn % 2]) for turn in range(2000))


@needs_kernels
def test_shapes_that_do_not_fit_are_refused():
    library, matrix = Kernels(1), new_matrix(4, 8, 8)
    library.place([matrix])
    for first_row, weights in ((1, normal(4, 8)), (0, normal(4, 9))):
        with pytest.raises(ValueError, match="no place"):
            library.pack(matrix, first_row, weights)
    with pytest.raises(ValueError, match="8 inputs"):
        library.linear(normal(2, 9), matrix)
