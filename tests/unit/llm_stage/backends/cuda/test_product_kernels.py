"""The kernels for packed matrices and for experts, against the weights as numpy dequantises them."""

import ml_dtypes
import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter

from support.gpu import ANYWHERE, DEVICE, DTYPES, TOLERANCES, batch_of, launches
from support.packed import KINDS, exact, joined, random_matrix
from vlmesh.layers.ops import Linear, Mixture, Mlp
from vlmesh.llm_stage.backends.torch.cuda.kernels import products, routing
from vlmesh.llm_stage.backends.torch.cuda.kernels.codes import levels
from vlmesh.llm_stage.backends.torch.cuda.ops import FusedOps
from vlmesh.llm_stage.backends.torch.ops import Memory, TorchOps
from vlmesh.llm_stage.backends.torch.quantised.packed import mapped
from vlmesh.models.layer_spec import Experts
from vlmesh.models.tensors.quantised_matrix import BITS, LEVELS, MIDDLE, QuantisedMatrix

pytestmark = [*ANYWHERE, *[pytest.mark.slow] * (DEVICE == "cpu")]

MIXED = list(zip(KINDS, ["float16", "float32"] * 4 + ["float16"], strict=True))  # the interpreter is slow
if DEVICE != "cpu":
    MIXED = [(kind, dtype) for kind in KINDS for dtype in ("float32", "bfloat16")][1::2] + MIXED[:2]
ROW_COUNTS = (1, products.SHORT_ROWS + 19, products.MAX_ROWS + 1)
MLP = Mlp(Linear(("gate", "up")), "silu", Linear(("down",), True))


@pytest.fixture(autouse=True)
def new_memory_holds_rubbish(monkeypatch):
    def new_empty(like, *shape, **options):
        tensor = like.new_zeros(*shape, **options)
        return tensor.fill_(torch.nan if tensor.is_floating_point() else -1)

    monkeypatch.setattr(torch.Tensor, "new_empty", new_empty)


def random(*shape, dtype, seed=0):
    """What lies after it is NaN."""
    values = torch.randn(2, *shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE, getattr(torch, dtype))
    values[1] = torch.nan
    return values[0]


def on_device(*matrices, dtype):
    return mapped(joined(*matrices, dtype=getattr(torch, dtype), device=DEVICE), lambda tensor: tensor.to(DEVICE))


def check(ours, expected, dtype):
    torch.testing.assert_close(ours.float().cpu(), expected.cpu(), atol=TOLERANCES[dtype], rtol=TOLERANCES[dtype])


def check_products(matrices, dtype, row_counts=ROW_COUNTS):
    weight, plain = on_device(*matrices, dtype=dtype), torch.cat([*map(exact, matrices)]).to(DEVICE)
    for count in row_counts:
        x, add_to = (random(count, size, dtype=dtype, seed=size) for size in reversed(plain.shape))
        bias, expected = random(len(plain), dtype=dtype), x.float() @ plain.T
        check(products.multiply(x, weight, None, None), expected, dtype)
        if len(matrices) > 1:
            expected += add_to.float() + bias
            check(products.multiply(x, weight, bias, add_to), expected, dtype)


@pytest.mark.parametrize(("kind", "dtype"), MIXED)
@launches("products._product", "products._finish", "products._unpack")
def test_products_of_any_number_of_rows(kind, dtype):
    check_products([random_matrix(kind, 72)], dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_modules_that_differ_with_a_bias_and_a_residual(dtype, monkeypatch):
    monkeypatch.setattr(products, "_MIN_SPLIT", 32)  # more splits than some have steps
    monkeypatch.setattr(products, "_num_cores", lambda device: 6)
    monkeypatch.setattr(products, "_UNPACKED_VALUES", 1)
    ordered = random_matrix("a rank's part of NVFP4", 264)
    shuffled = random_matrix("act-order", 20).columns(slice(ordered.shape[1]))
    check_products([shuffled, random_matrix("fp8 blocks", 6).dequantised()[:, :144].copy(), ordered], dtype, [3, 257])


def test_our_own_int4_scales_its_inputs():
    values = np.random.default_rng(0).normal(0, 0.1, (24, 160)) * np.geomspace(0.2, 2, 160)
    weight = joined(values, device=DEVICE, rounding="int4")
    (matrix,) = weight.parts
    assert matrix.input_scales.min() < 0.5
    for count in (1, products.MAX_ROWS + 1):
        x = random(count, 160, dtype="float32")
        expected = x @ (matrix.dequantised(slice(None)) * matrix.input_scales).T
        check(products.multiply(x, weight, None, None), expected, "float32")


@triton.jit
def _levels(target, words, zeros, CODE: tl.constexpr, PLANES: tl.constexpr):
    rows = tl.arange(0, 16)[:, None]
    own = None if zeros is None else tl.load(zeros + rows)
    values = levels(tl.load(words + rows * 8 + tl.arange(0, 8)), own, 0, PLANES, CODE, tl.bfloat16)
    tl.store(target + rows * 16 * PLANES + tl.arange(0, 16 * PLANES), values.to(tl.int16, bitcast=True))


def lend_the_interpreter_bfloat16(monkeypatch):
    """It holds such values as their bits."""
    builder = interpreter.InterpreterBuilder
    compute = builder.binary_op

    def handle(values):
        return interpreter.TensorHandle(np.atleast_1d(values).astype(ml_dtypes.bfloat16).view(np.uint16), tl.bfloat16)

    def binary_op(self, left, right, operator):
        if left.dtype.scalar != tl.bfloat16:
            return compute(self, left, right, operator)
        return handle(operator(left.data.view(ml_dtypes.bfloat16), right.data.view(ml_dtypes.bfloat16)))

    monkeypatch.setattr(builder, "binary_op", binary_op)
    monkeypatch.setattr(builder, "get_bf16", lambda self, value: handle(np.float32(value)), raising=False)
    monkeypatch.setattr(builder, "create_fp_trunc", lambda self, values, kind: handle(values.data))


@pytest.mark.parametrize(("code", "has_zeros"), [*((code, False) for code in BITS), ("int4", True), ("int8", True)])
def test_every_code_is_exact_in_bfloat16(code, has_zeros, monkeypatch):
    if DEVICE == "cpu":
        lend_the_interpreter_bfloat16(monkeypatch)
    planes, count = 16 // BITS[code], 2 ** BITS[code]
    codes = (np.arange(256 * planes).reshape(-1, 16).T * 7 % count).astype(np.uint8)
    codes[np.isnan(LEVELS[code][codes])] = 0
    zeros = np.linspace(0, count - 1, 16).astype(np.uint8)[:, None] if has_zeros else None
    matrix = QuantisedMatrix(code, codes, np.zeros(16 * planes, np.int32), np.ones((16, 1), np.float32), zeros)
    (packed,) = on_device(matrix, dtype="bfloat16").parts
    ours = torch.zeros(codes.shape, dtype=torch.int16, device=DEVICE)
    _levels[(1,)](ours, packed.words.view(torch.uint32), packed.zeros, code, planes)
    expected = LEVELS[code][codes] - (zeros if has_zeros else MIDDLE[code])
    np.testing.assert_array_equal(ours.view(torch.bfloat16).float().cpu(), expected)


def experts_in(ops_class, dtype, tensors):
    ops = ops_class(Memory(torch.device(DEVICE), dtype, 1, 32, None), batch_of([0], [1], [[0]]))
    ops.enter(tensors)
    return ops.experts


def check_experts(kinds, spec, dtype, row_counts, has_scales=False):
    """The first expert gets no row and the second all. Two rows of padding hold NaN, and one an infinite score."""

    def stack(kind, height, width, seed):
        matrices = [random_matrix(kind or "8 bits, a scale for each row", height, seed + n) for n in range(spec.count)]
        matrices = [matrix.columns(slice(width)) for matrix in matrices]
        return matrices if kind else [3 * matrix.dequantised() for matrix in matrices]

    width, mixture = 136, Mixture(spec, MLP, "scale" if has_scales else None)
    gates, ups, downs = map(stack, kinds, (spec.size, spec.size, width), (width, width, spec.size), (0, 100, 200))
    scales = {"scale.weight": 1 + random(spec.count, dtype=dtype) / 2}
    packed = {"gate+up.weight": on_device(gates, ups, dtype=dtype), "down.weight": on_device(downs, dtype=dtype)}
    plain = {"gate+up.weight": torch.cat([exact(gates), exact(ups)], 1), "down.weight": exact(downs)}
    ours = experts_in(FusedOps, getattr(torch, dtype), packed | scales)
    reference = experts_in(
        TorchOps, torch.float32, {k: v.to(DEVICE, torch.float32) for k, v in (plain | scales).items()}
    )
    for count in row_counts:
        x, add_to = (random(count + 2, width, dtype=dtype, seed=seed) for seed in (1, 2))
        scores = random(count + 2, spec.count, dtype="float32").argsort(1).to(x.dtype) / 4
        scores[:, 0], scores[:, 1] = -1, spec.count / 4
        x[count:], scores[count], scores[-1, 2] = torch.nan, torch.nan, torch.inf
        expected = reference(x[:count].float(), scores[:count].float(), mixture)
        assert expected.abs().mean() > 0.03
        if count % 2:
            check(ours(x, scores, mixture)[:count], expected, dtype)
        else:
            expected += add_to[:count]
            check(ours(x, scores, mixture, add_to)[:count], expected, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@launches("routing._choose", "routing._sort", "routing._combine")
def test_experts(dtype, monkeypatch):
    monkeypatch.setattr(routing, "_PICKS", 64)
    check_experts([None] * 3, Experts(5, 3, 40, renormalises=dtype != "float32"), dtype, [1, 68], has_scales=True)


@pytest.mark.parametrize(
    "kinds",
    [
        ["zero points", "zero points", "a rank's part of NVFP4"],
        ["a rank's part of act-order", None, "a rank's part of act-order"],
    ],
    ids=["alike", "each in its own order"],
)
def test_quantised_experts(kinds):
    check_experts(kinds, Experts(4, 2, 48), "float16" if DEVICE == "cpu" else "bfloat16", [2, 19])


def test_long_steps_may_go_to_torchs_grouped_product(monkeypatch):
    """On a GPU, `test_experts` takes that way wherever it exists."""
    monkeypatch.setattr(products, "_torch_groups", lambda stack: True)
    monkeypatch.setattr(products, "_launch", None)
    check_experts([None] * 3, Experts(4, 2, 48), "float32" if DEVICE == "cpu" else "bfloat16", [20])


@pytest.mark.cuda
def test_experts_past_two_billion_values():
    if torch.cuda.mem_get_info()[0] < 10 << 30:
        pytest.skip("needs 10 GiB")
    stack, x = torch.zeros(130, 4096, 4096, dtype=torch.float16, device=DEVICE), random(1, 4096, dtype="float16")
    stack[-1] = random(4096, 4096, dtype="float16") / 64
    picks = routing.route(torch.arange(130.0, device=DEVICE)[None], Experts(130, 1, 4096), None)
    check(products.multiply_by_experts(x, stack, picks, gathers=True), x.float() @ stack[-1].float().T, "float16")


@pytest.mark.cuda
def test_a_product_of_a_real_size_is_the_same_each_time():
    values = np.random.default_rng(0).normal(0, 0.01, (4096, 12288))
    weight = joined(values, dtype=torch.bfloat16, device=DEVICE, rounding="int4")
    (matrix,) = weight.parts
    for count in ROW_COUNTS:
        x = random(count, 12288, dtype="bfloat16")
        first, *others = (products.multiply(x, weight, None, None) for _ in range(5))
        check(first, matrix.inputs(x).float() @ matrix.dequantised(slice(None)).T, "bfloat16")
        assert all(map(first.equal, others))
