"""LoRA adapters in the kernels' products, against numpy with each row's adapter merged into the weights."""

import numpy as np
import pytest

from support.named_weights import NamedWeights
from vlmesh import kernels
from vlmesh.common.errors import BadInputError
from vlmesh.common.rpc.tensors import BFLOAT16
from vlmesh.kernels.library import Kernels
from vlmesh.layers.native.program import Program
from vlmesh.layers.native.step import Step
from vlmesh.layers.ops import Linear, Mlp, Norm
from vlmesh.models.layer_spec import NormSpec

pytestmark = pytest.mark.skipif(bool(kernels.unavailable()), reason=kernels.unavailable())

WIDTH, INNER = 43, 75
# No module ends where a vector does.
SHAPES = {"q": (21, WIDTH), "k": (3, WIDTH), "v": (19, WIDTH), "down": (WIDTH, INNER)}
SHAPES |= dict.fromkeys(("gate", "up"), (INNER, WIDTH))
NORM = Norm("norm", NormSpec("rms", 0.3))


class Adapter(dict):
    read = dict.__getitem__


def normal(seed, *shape, dtype=np.float32):
    return (np.random.default_rng(seed).standard_normal(shape) / shape[-1] ** 0.5).astype(dtype).astype(np.float32)


def adapter(seed, dtype, **ranks):
    pairs = {name: ((rank, SHAPES[name][1]), (SHAPES[name][0], rank)) for name, rank in ranks.items()}
    return Adapter(
        (f"{name}.weight", tuple(normal([seed, number, part], *shape, dtype=dtype) for part, shape in enumerate(pair)))
        for number, (name, pair) in enumerate(pairs.items())
    )


WEIGHTS = NamedWeights({f"{name}.weight": normal(seed, *shape) for seed, (name, shape) in enumerate(SHAPES.items())})
WEIGHTS |= {"norm.weight": 1 + 2 * normal(7, WIDTH), "down.bias": normal(8, WIDTH)}
ADAPTERS = [
    adapter(1, np.float32, q=5, k=1, v=16, gate=3, up=8, down=7),
    adapter(2, BFLOAT16, q=8, v=2, up=33, down=4),
    adapter(3, np.float16, k=6, gate=12, down=1),
    adapter(4, np.float32, gate=2),
    adapter(5, np.float32),
]


def build(ops, x):
    x = ops.linear(x, Linear(("q", "k", "v")), NORM)
    return ops.mlp(x, Mlp(Linear(("gate", "up")), "silu", Linear(("down",))), NORM, add_to=x)


def merged(x, chosen):
    def product(x, module):
        a, b = (ADAPTERS[chosen] if chosen >= 0 else {}).get(f"{module}.weight", (np.zeros((1, 1)),) * 2)
        return (WEIGHTS[f"{module}.weight"] + b.astype(np.float64) @ a) @ x

    def normed(x):
        return x / np.sqrt(np.mean(x * x) + NORM.spec.eps) * WEIGHTS["norm.weight"]

    x = np.concatenate([product(normed(x), module) for module in "qkv"])
    gate = product(normed(x), "gate")
    return x + product(gate / (1 + np.exp(-gate)) * product(normed(x), "up"), "down") + WEIGHTS["down.bias"]


def record(storage="stored", num_threads=2, adapters=ADAPTERS):
    return Program(Kernels(num_threads), WEIGHTS, WIDTH, build, lambda _: storage, adapters=adapters)


def mixed(count):
    random = np.random.default_rng(count)
    return random.standard_normal((count, WIDTH), np.float32), random.integers(-1, len(ADAPTERS), count)


def worst_error(ours, x, chosen):
    expected = np.array(list(map(merged, x, chosen)))
    return (np.linalg.norm(ours - expected, axis=1) / np.linalg.norm(expected, axis=1)).max()


@pytest.mark.parametrize(("storage", "bound"), [("stored", 1e-5), ("float16", 3e-3), ("int8", 0.1)])
@pytest.mark.parametrize("count", [7, 201])
def test_each_row_gets_its_own_adapter(storage, bound, count):
    x, chosen = mixed(count)
    program = record(storage)
    assert worst_error(program(x, Step(adapters=chosen)), x, chosen) < bound
    assert worst_error(program(x), x, chosen) > 0.5


def test_wanted_rows_keep_their_adapters_as_they_close_ranks():
    (x, chosen), wanted = mixed(201), [3, 4, 90, 150, 151, 152, 200]
    assert worst_error(record()(x, Step(adapters=chosen), wanted)[wanted], x[wanted], chosen[wanted]) < 1e-5


@pytest.mark.parametrize("storage", ["stored", "bfloat16", "int8", "int4"])
def test_a_row_depends_neither_on_its_batch_nor_on_the_threads(storage):
    (x, chosen), alone = mixed(40), record(storage, 1)
    together = record(storage, 3)(x, Step(adapters=chosen))
    for row in range(len(x)):
        assert np.array_equal(alone(x[[row]], Step(adapters=chosen[[row]]))[0], together[row])
    assert np.array_equal(record(storage, adapters=())(x)[chosen < 0], together[chosen < 0])


def test_factors_are_held_in_16_bits_only_where_that_is_exact():
    def num_bytes(dtype):
        return record(adapters=[adapter(1, dtype, up=32)]).weight_bytes - record(adapters=()).weight_bytes

    assert num_bytes(np.float32) == 2 * num_bytes(BFLOAT16) == 2 * num_bytes(np.float16) > 4 * 32 * (WIDTH + INNER)


@pytest.mark.parametrize("chosen", [[0, len(ADAPTERS)], [-2, 0], [0]])
def test_a_step_that_names_no_adapter_for_a_row_is_refused(chosen):
    with pytest.raises(BadInputError, match="adapter"):
        record()(mixed(2)[0], Step(adapters=np.array(chosen)))


def test_factors_that_do_not_fit_are_refused():
    with pytest.raises(ValueError, match=r"do not fit k\.weight"):
        record(adapters=[Adapter({"k.weight": ADAPTERS[0]["q.weight"]})])
