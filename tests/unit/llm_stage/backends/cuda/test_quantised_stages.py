"""Whole stages with packed weights on the kernels and graphs, against plain torch on the same weights."""

import numpy as np
import pytest
import torch

from support import random_decoders, tiny
from support.gpu import ANYWHERE, DEVICE, Tape, intercepting
from support.quantised import quantised_copy
from support.stages import Stages, largest_error
from vlmesh.llm_stage.backends.torch.cuda.graphs import ROW_COUNTS
from vlmesh.llm_stage.backends.torch.cuda.kernels import products

pytestmark = [*ANYWHERE, *[pytest.mark.slow] * (DEVICE == "cpu")]

SEQUENCES = [np.random.default_rng(length).integers(0, tiny.VOCAB_SIZE, length).tolist() for length in (4, 2, 600)]


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return random_decoders.save(tmp_path_factory.mktemp("plain"), "qwen3-moe", num_hidden_layers=1, mlp_only_layers=[])


@pytest.fixture(scope="module")
def packed(plain, tmp_path_factory):
    """Its head too, and each expert has an order of its own."""
    folder, modules = tmp_path_factory.mktemp("packed") / "model", r"lm_head|model\.layers\.\d\.(?!mlp\.gate$)"
    return quantised_copy(plain, folder, "gptq-act-order", 16, modules=modules)


@pytest.fixture(scope="module")
def deeper(tmp_path_factory):
    """A last layer has no int4."""
    return random_decoders.save(tmp_path_factory.mktemp("deeper"), "qwen3-moe", num_hidden_layers=2, mlp_only_layers=[])


def on_kernels(folder, dtype="float32", num_layers=1, **options):
    stages = Stages(folder, ["torch"], [num_layers], dtype, devices=(DEVICE,), **options)
    decoder = stages.runners[0].backend
    if DEVICE == "cpu":
        decoder.use_kernels()
    return stages, decoder


def test_graphs_give_plain_torchs_logits_and_no_step_needs_another_kernel(packed, monkeypatch):
    at_start, later = set(), set()
    with intercepting(lambda launch: (at_start.add(launch.variant), launch.run())):
        stages, decoder = on_kernels(packed)
    if DEVICE == "cpu":
        with torch.inference_mode():
            decoder.fused.capture(Tape, [4])
    assert decoder.fused.graphs and not decoder.fallbacks
    ours, expected = (each.logits(SEQUENCES[:2], 3) for each in (stages, Stages(packed, ["torch"], [1])))
    assert max(map(largest_error, ours, expected)) < 1e-4

    monkeypatch.setattr(torch.Tensor, "new_empty", torch.Tensor.new_zeros)  # from here on the kernels do not run
    decoder.fused.graphs = None
    with intercepting(lambda launch: at_start.add(launch.variant)), torch.inference_mode():
        decoder.fused.warm_up(ROW_COUNTS)
    with intercepting(lambda launch: later.add(launch.variant)):
        for chunk_size in (24, 199, 600):
            stages.logits(SEQUENCES, chunk_size)
        stages.logits([[1]] * 20, 1)
    assert later and later <= at_start


@pytest.mark.parametrize("fault", ["long steps", "tall tiles of experts", "the head"])
def test_the_trial_finds_a_fault_in(packed, monkeypatch, fault):
    unpacked, by_experts, multiply = products._unpacked, products.multiply_by_experts, products.multiply
    if fault == "long steps":
        monkeypatch.setattr(products, "_unpacked", lambda *given: unpacked(*given).flip(0))
    elif fault == "the head":
        monkeypatch.setattr(
            products, "multiply", lambda *given: (y := multiply(*given)) * (y.shape[1] != tiny.VOCAB_SIZE)
        )
    else:
        monkeypatch.setattr(products, "multiply_by_experts", lambda x, *a, **b: by_experts(x, *a, **b) * (len(x) < 25))
    _, decoder = on_kernels(packed, may_fall_back=True)
    assert decoder.fused is None and "is off by" in decoder.fallbacks[0]


@pytest.mark.cuda
@pytest.mark.parametrize(("stored", "quantization"), [("packed", None), ("deeper", "int4"), ("plain", "int8")])
def test_bfloat16_has_no_fall_back_and_stays_close(request, stored, quantization):
    folder, num_layers = request.getfixturevalue(stored), 2 if stored == "deeper" else 1
    stages, decoder = on_kernels(folder, "bfloat16", num_layers, quantization=quantization)
    assert decoder.fused.graphs and not decoder.fallbacks
    for size in (7, 100, 590):
        (ours,) = stages.logits(SEQUENCES[2:], size)
        (expected,) = Stages(folder, ["torch"], [num_layers], quantization=quantization).logits(SEQUENCES[2:], size)
        assert np.median([np.corrcoef(row, expected[position])[0, 1] for position, row in ours.items()]) > 0.99
