"""Products with weights that a checkpoint has quantised, against the same weights in float32."""

from dataclasses import replace

import numpy as np
import pytest

from support.quantised_weights import FLOAT8, QuantisedWeights, random_matrix
from vlmesh import kernels
from vlmesh.common.rpc.tensors import BFLOAT16
from vlmesh.kernels.library import Kernels
from vlmesh.layers.native.program import Program
from vlmesh.layers.native.step import Step
from vlmesh.layers.ops import Linear, Mixture, Mlp, Norm
from vlmesh.models.layer_spec import Experts, NormSpec
from vlmesh.models.tensors.quantised_matrix import BITS

pytestmark = pytest.mark.skipif(bool(kernels.unavailable()), reason=kernels.unavailable())

KINDS = {
    "symmetric": {},
    "zeros": {"zeros": True, "group": 64, "scales": BFLOAT16},
    "act-order": {"zeros": True, "act_order": True},
    "groups of 32": {"zeros": True, "group": 32, "scales": np.float32},
    "groups of 96": {"group": 96},
    "groups of 24": {"group": 24, "zeros": True},
    "a short first group": {"offset": 50},
    "a whole row": {"group": 10**6, "zeros": True},
    "nvfp4": {"code": "fp4", "group": 16, "scales": FLOAT8},
    "fp4": {"code": "fp4"},
    "int8": {"code": "int8", "group": 10**6, "scales": BFLOAT16},
    "int8 in groups": {"code": "int8", "group": 32, "zeros": True, "act_order": True},
    "int8 in groups of 16": {"code": "int8", "group": 16},
    "fp8": {"code": "fp8", "scales": np.float32},
}
every_kind = pytest.mark.parametrize("kind", KINDS)
MLP = Mlp(Linear(("gate", "up")), "silu", Linear(("down",)))
# Of 64 normal values the third largest is about 2 deviations. A step is that / 127, and leaves an error of / sqrt(12).
# At 8 bits the steps are those of 16-bit weights (test_kernels.py).
LIMITS = {4: 0.0055, 8: 1.5e-4}


@pytest.fixture(params=kernels.instruction_sets(), autouse=True)
def instruction_set(request, monkeypatch):
    monkeypatch.setenv(kernels.VARIABLE, request.param)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def error(ours, expected):
    return np.linalg.norm(ours - expected) / np.linalg.norm(expected)


def record(tensors, width, build, storage="stored", num_threads=2):
    weights = QuantisedWeights({name if "." in name else f"{name}.weight": value for name, value in tensors.items()})
    return Program(Kernels(num_threads), weights, width, build, lambda _: storage)


def product(matrix, storage="stored", **vectors):
    tensors = {"only": matrix} | {f"only.{name}": vector for name, vector in vectors.items()}
    return record(tensors, matrix.shape[1], lambda ops, x: ops.linear(x, Linear(("only",))), storage)


def of_kind(kind, *shape, seed=0):
    return (
        normal(seed + 1, *shape)[0] / shape[1] ** 0.5
        if kind == "floats"
        else random_matrix(shape, **KINDS[kind], seed=seed)
    )


@every_kind
@pytest.mark.parametrize("shape", [(1, 576, 200), (13, 1100, 33), (7, 3, 70), (3, 4200, 33)], ids=str)
def test_a_product_loses_only_what_its_rows_must(kind, shape):
    rows, matrix = normal(*shape[:2]), of_kind(kind, shape[2], shape[1])
    biases, scales = normal(2, shape[2])
    ours = product(matrix, bias=biases, scale=scales)(rows)
    assert error(ours, (rows @ matrix.dequantised().T + biases) * scales) < LIMITS[BITS[matrix.code]]


@every_kind
@pytest.mark.parametrize("storage", ["stored", "int4"])
def test_every_weight_is_multiplied_as_it_is_stored(kind, storage):
    """Only e4m3's smallest numbers lose bits, beside its largest."""
    matrix = of_kind(kind, 40, 150)
    weights, ours = matrix.dequantised(), product(matrix, storage)(np.eye(150, dtype=np.float32)).T
    assert np.allclose(ours, weights, rtol=1e-4, atol=np.abs(weights).max() * (5e-5 if kind == "fp8" else 0))


def test_subnormal_weights_and_scales_count():
    small = np.uint8([*range(8), *range(128, 136)])
    of_codes = replace(of_kind("fp8", 4, 16), codes=np.tile(small, (4, 1)))
    of_scales = replace(of_kind("nvfp4", 16, 16), scales=small[:, None].view(FLOAT8))
    for matrix in (of_codes, of_scales):
        assert np.allclose(product(matrix)(np.eye(16, dtype=np.float32)).T, matrix.dequantised(), rtol=1e-4, atol=0)


@pytest.mark.parametrize(
    ("kind", "columns"), [("zeros", [2, 7]), ("groups of 32", [5, 62]), ("nvfp4", [0, 19, 45, 50])]
)
@pytest.mark.parametrize("size", [30, 3000, 1e6])
def test_outliers_do_not_drown_the_other_values(kind, columns, size):
    """Their own products are exact, and are taken away. Past 16 bits' range they do set the others' scale."""
    rows, matrix = normal(100, 64), of_kind(kind, 100, 64)
    outliers, weights = np.zeros_like(rows), matrix.dequantised().astype(np.float64)
    outliers[:, columns] = size * np.sign(rows[:, columns])
    limit = max(0.0065, 0.35 * size / 16380)
    assert error(product(matrix)(rows + outliers) - outliers @ weights.T, rows @ weights.T) < limit


@pytest.mark.parametrize("kind", ["symmetric", "zeros", "groups of 32", "nvfp4", "fp4", "int8 in groups", "fp8"])
def test_no_sum_wraps_at_the_extremes(kind):
    matrix, rows = of_kind(kind, 4, 128), np.repeat(np.float32([[1], [-1]]), 128, 1)
    ends = {"int4": [0, 15], "fp4": [7, 15], "int8": [0, 255], "fp8": [126, 254]}[matrix.code]
    matrix.codes[:], matrix.scales[:] = np.uint8(ends * 2)[:, None], 1
    if matrix.zeros is not None:
        matrix.zeros[:] = np.uint8([*ends[::-1], 1, 1])[:, None]
    assert np.allclose(product(matrix)(rows), rows @ matrix.dequantised().T, rtol=2e-4)


@pytest.mark.parametrize("kind", ["act-order", "groups of 96", "nvfp4", "int8 in groups", "fp8"])
def test_a_rows_result_does_not_depend_on_its_batch(kind):
    rows, program = normal(200, 600) ** 3, product(of_kind(kind, 40, 600))
    together = program(rows).copy()
    for count in range(1, 19):
        assert np.array_equal(program(rows[count : 2 * count]), together[count : 2 * count])


@every_kind
def test_a_value_that_is_not_finite_shows_in_its_outputs_and_zeros_stay_zeros(kind):
    rows, matrix = normal(4, 200), of_kind(kind, 3, 200)
    rows[1, 9], rows[2, 170], rows[3], matrix.scales[0, -1] = np.nan, np.inf, 0, np.nan
    (matrix.codes.view(FLOAT8) if kind == "fp8" else matrix.scales)[2, 0] = np.nan
    ours = product(matrix)(rows)
    assert np.argwhere(np.isfinite(ours)).tolist() == [[0, 1], [3, 1]]
    assert ours[3, 1] == 0


@pytest.mark.parametrize(
    ("kind", "bits"), [("symmetric", 4.125), ("act-order", 4.1875), ("nvfp4", 4.5), ("int8", 8), ("fp8", 8.25)]
)
def test_weights_stay_near_their_stored_size(kind, bits):
    assert (
        bits
        <= product(of_kind(kind, 200, 2000).rows(np.arange(1056) % 200)).weight_bytes * 8 / 1056 / 2048
        < bits + 0.1
    )


def test_float32_holds_them_dequantised():
    rows, matrix = normal(3, 200), of_kind("act-order", 40, 200)
    assert error(product(matrix, "float32")(rows), rows @ matrix.dequantised().T) < 1e-6


@pytest.mark.parametrize(
    "kinds",
    [("zeros",) * 3, ("act-order",) * 3, ("symmetric", "floats", "groups of 32"), ("int8", "fp8", "nvfp4")],
    ids=str,
)
@pytest.mark.parametrize("norm", [NormSpec("rms", 1e-5), NormSpec("layer", 1e-5)], ids=["rms", "layer"])
def test_modules_that_are_multiplied_together_may_differ(kinds, norm):
    tensors = {"qkv"[seed]: of_kind(kind, 20 + seed, 200, seed=seed) for seed, kind in enumerate(kinds)}
    tensors |= {"norm": 1 + normal(200) / 4, "norm.bias": normal(2, 200)[0]}

    def build(ops, x):
        return ops.linear(x, Linear(("q", "k", "v")), Norm("norm", norm))

    ours, exact = (record(tensors, 200, build, storage)(normal(9, 200) + 1) for storage in ("stored", "float32"))
    assert error(ours, exact) < LIMITS[4]


MLPS = [
    ("zeros", "zeros", "zeros"),
    ("nvfp4", "nvfp4", "fp8"),
    ("act-order", "act-order", "act-order"),
    ("fp8", "floats", "groups of 24"),
    ("symmetric", "groups of 32", "int8"),
]


def mlp_tensors(kinds, shares_groups, seed=0):
    gate, up = (of_kind(kind, 150, 200, seed=seed + index) for index, kind in enumerate(kinds[:2]))
    if shares_groups and kinds[0] == kinds[1]:
        up = replace(up, groups=gate.groups)
    return {"gate": gate, "up": up, "down": of_kind(kinds[2], 200, 150, seed=seed + 2)}


@pytest.mark.parametrize("kinds", MLPS, ids=str)
@pytest.mark.parametrize("shares_groups", [False, True])
def test_an_mlp(kinds, shares_groups):
    tensors = mlp_tensors(kinds, shares_groups)
    ours, exact = (record(tensors, 200, lambda o, x: o.mlp(x, MLP), s)(normal(140, 200)) for s in ("stored", "float32"))
    assert error(ours, exact) < 2 * LIMITS[4]


@pytest.mark.parametrize("kinds", MLPS, ids=str)
@pytest.mark.parametrize("shares_groups", [False, True])
def test_experts_each_have_their_own_order(kinds, shares_groups):
    """The first has none, as one that no token chose while the model was calibrated."""
    experts = [mlp_tensors(kinds, shares_groups, 3 * expert) for expert in range(3)]
    tensors = {name: [expert[name] for expert in experts] for name in experts[0]}
    for name, (first, *others) in tensors.items():
        is_floats = isinstance(first, np.ndarray)
        tensors[name] = (
            np.stack(tensors[name]) if is_floats else [replace(first, groups=np.sort(first.groups)), *others]
        )

    def build(ops, x):
        return ops.experts(x, ops.side(range(3)), Mixture(Experts(3, 2, 150), MLP))

    rows, scores = normal(30, 200), normal(30, 3)
    ours, exact = (record(tensors, 200, build, storage, 3) for storage in ("stored", "float32"))
    together = ours(rows, Step(side=scores)).copy()
    assert error(together, exact(rows, Step(side=scores))) < 2 * LIMITS[4]
    assert np.array_equal(ours(rows[5:6], Step(side=scores[5:6])), together[5:6])
