"""What int4 gains from its levels and from the sizes of inputs that it reads off the weights."""

import numpy as np
import pytest
import torch

from support import tiny
from support.packed import HeldWeights
from support.stages import Stages
from vlmesh import kernels
from vlmesh.kernels.library import Kernels
from vlmesh.layers.branches import ExpertsBranch, linear_of, mlp_of
from vlmesh.layers.native.program import Program
from vlmesh.llm_stage.backends.torch.quantised.loading import MatrixLoader
from vlmesh.llm_stage.backends.torch.quantised.product import multiply
from vlmesh.llm_stage.capacity import set_up
from vlmesh.llm_stage.rounding.importance import Importance
from vlmesh.llm_stage.rounding.widths import rounding_of
from vlmesh.llm_stage.settings import StageSettings
from vlmesh.models import open_model
from vlmesh.models.layer_spec import Dense, Experts
from vlmesh.planning.footprint import layer_bytes

HIDDEN, SIZE, NUM_ROWS, LARGE = 200, 328, 300, [5, 70, 135, 195]

needs_kernels = pytest.mark.skipif(bool(kernels.unavailable()), reason=kernels.unavailable())


@pytest.fixture(params=kernels.instruction_sets())
def instruction_set(request, monkeypatch):
    monkeypatch.setenv(kernels.VARIABLE, request.param)


def layer(seed=0):
    random, shapes = np.random.default_rng(seed), Dense(SIZE).shapes(HIDDEN)
    shapes |= {"q.weight": (128, HIDDEN), "v.weight": (64, HIDDEN)} | Experts(2, 1, SIZE).shapes(HIDDEN)
    weights = {name: random.standard_normal(shape, np.float32) / shape[-1] ** 0.5 for name, shape in shapes.items()}
    return HeldWeights(weights), random.standard_normal((NUM_ROWS, HIDDEN), np.float32)


def with_large_inputs():
    """As in a trained model, the modules that carry them on have small weights for them."""
    weights, x = layer()
    x[:, LARGE] *= 20
    for module in ("v", "up", "experts_up"):
        weights[f"{module}.weight"][..., LARGE] /= 5
    return weights, x


def with_large_neurons():
    weights, x = layer()
    for module in ("gate", "up"):
        weights[f"{module}.weight"][LARGE] *= 4
        for expert, matrix in enumerate(weights[f"experts_{module}.weight"]):
            matrix[np.add(LARGE, expert)] *= 4
    return weights, x


BUILDS = {
    "q": lambda ops, x: ops.linear(x, linear_of("", "q")),
    "down": lambda ops, x: ops.linear(x, linear_of("", "down")),
    "mlp": lambda ops, x: ops.mlp(x, mlp_of("", Dense(SIZE))),
    "experts": lambda ops, x: ExpertsBranch.of("", Experts(2, 1, SIZE))(ops, x, None, None),
}


def error(weights, x, build, rounded, is_guided):
    """Where the modules with these endings are int4."""

    def run(storage, column_scales=None):
        return Program(Kernels(2), weights, x.shape[1], BUILDS[build], storage, column_scales=column_scales)(x)

    exact, column_scales = run(lambda _: "float32"), Importance(weights).column_scales if is_guided else None
    ours = run(lambda module: "int4" if module.endswith(rounded) else "float32", column_scales)
    return np.linalg.norm(ours - exact) / np.linalg.norm(exact)


@needs_kernels
def test_normal_weights_are_rounded_better_than_a_symmetric_grid_can(instruction_set):
    """With a searched scale for 64, its best is 8.3%."""
    weights = HeldWeights({"q.weight": np.random.default_rng(0).standard_normal((1024, 256), np.float32)})
    rounded = Program(Kernels(2), weights, 256, BUILDS["q"], lambda _: "int4")(np.eye(256, dtype=np.float32)).T
    assert np.std(rounded - weights["q.weight"]) < 0.0825


@needs_kernels
@pytest.mark.parametrize(
    ("make", "build", "rounded"),
    [
        (with_large_inputs, "q", "q"),
        (with_large_inputs, "mlp", ("gate", "up")),
        (with_large_inputs, "experts", ("gate", "up")),
        (with_large_neurons, "mlp", "down"),
        (with_large_neurons, "experts", "down"),
    ],
)
def test_outliers_cost_less_and_their_absence_nothing(instruction_set, make, build, rounded):
    def ratio(weights, x):
        return error(weights, x, build, rounded, True) / error(weights, x, build, rounded, False)

    assert ratio(*make()) < 0.7
    assert ratio(*layer()) < 1.03


@needs_kernels
def test_a_huge_neuron_does_not_ruin_the_rows_in_which_it_is_quiet():
    """With no limit to its column's scale, the error is over four times that of no scales."""
    weights, x = layer()[0], np.random.default_rng(1).standard_normal((NUM_ROWS, SIZE), np.float32)
    weights["gate.weight"][5] *= 30
    weights["up.weight"][5] *= 30
    assert error(weights, x, "down", "down", True) < 2.5 * error(weights, x, "down", "down", False)


@pytest.mark.parametrize(("module", "expert", "limit"), [("up", None, 0.7), ("experts_up", 1, 0.9)])
def test_outliers_cost_less_in_torch(module, expert, limit):
    """Under another name, nothing is guessed of a module's inputs. Experts have no column scales there."""
    weights, x = with_large_inputs()
    weights["other.weight"] = matrix = weights[f"{module}.weight"]
    load, exact = (
        MatrixLoader(weights, torch.float32, lambda _: "int4", torch.device("cpu")),
        x @ matrix.swapaxes(-1, -2),
    )
    results = (multiply(torch.from_numpy(x), load([f"{name}.weight"]), expert).numpy() for name in (module, "other"))
    ours, blind = (np.linalg.norm(result - (exact if expert is None else exact[expert])) for result in results)
    assert ours < limit * blind


@pytest.mark.parametrize("value", [0, np.nan, np.inf])
def test_scales_stay_finite(value):
    weights, _ = layer()
    weights["up.weight"][:, 3], weights["v.weight"][:], weights["down.weight"][:, 7] = value, value, value
    for modules in (["q"], ["gate", "up"], ["down"]):
        assert (abs(np.log10(Importance(weights).column_scales(modules))) < 2).all()


def test_each_module_gets_its_bits():
    modules = ["head", *(f"layers.{name}" for name in ("1.q", "1.k", "1.v", "1.down", "1.router", "10.down"))]
    assert [rounding_of(m, "int4", 11) for m in modules] == ["int8", "int4", "int8", "int8", "int4", None, "int8"]
    assert [rounding_of(f"layers.{name}", "int4", 2) for name in ("0.down", "0.up", "1.up")] == ["int8", "int4", "int8"]
    assert {rounding_of(module, "int8", 11) for module in modules} == {"int8", None}
    assert {rounding_of(module, None, 11) for module in modules} == {None}


@pytest.mark.parametrize("backend", [pytest.param("native", marks=needs_kernels), "torch"])
def test_each_layer_is_planned_at_the_size_that_it_takes(tmp_path, backend):
    folder = tiny.llama(tmp_path, hidden_size=576, intermediate_size=1216, num_key_value_heads=2)
    model = open_model(str(folder))[1]
    capacity = set_up(StageSettings(quantization="int4", backend=backend), (), model).capacity
    planned = layer_bytes(model.decoder, capacity, 1)
    planned[-1] += capacity.head_bytes_per_weight * model.decoder.head_parameters
    stages = Stages(folder, [backend] * len(planned), [1] * len(planned), "auto", "int4")
    assert [runner.backend.weight_bytes for runner in stages.runners] == pytest.approx(planned, rel=0.05)
