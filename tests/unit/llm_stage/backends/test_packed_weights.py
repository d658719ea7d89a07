"""Quantised weights in plain torch: a checkpoint's stay exact and small, and --quantization rounds the others."""

import numpy as np
import pytest
import torch

from support import random_decoders, tiny
from support.packed import KINDS, exact, joined, random_matrix
from support.quantised import quantised_copy
from support.reference import Reference
from support.stages import Stages, largest_error
from vlmesh.llm_stage.backends.torch.quantised import product
from vlmesh.llm_stage.backends.torch.quantised.packed import Packed, tensors_of

TOKENS = np.random.default_rng(0).integers(0, tiny.VOCAB_SIZE, 20).tolist()


def weights_of(weight, width, expert=None):
    return product.multiply(torch.eye(width), weight, expert).T


def error(stages, folder):
    (ours,) = stages.logits([TOKENS], 19)
    return largest_error(ours, Reference(folder).logits(TOKENS))


@pytest.mark.parametrize("kind", KINDS)
def test_packing_changes_no_weight(kind, monkeypatch):
    monkeypatch.setattr(product, "WIDENED_VALUES", 4000)
    first, second = random_matrix(kind, 40), random_matrix(kind, 8, seed=1)
    width = first.shape[1]
    modules = [first, first.rows(slice(8)), second, exact(second).numpy(), first]
    assert weights_of(joined(*modules), width).equal(torch.cat([*map(exact, modules)]))
    assert len(joined(*modules[:2]).parts) == 1

    experts = [random_matrix(kind, 8, seed) for seed in range(3)]
    stack = joined(experts, experts)
    assert all(weights_of(stack, width, n).equal(exact(experts[n]).repeat(2, 1)) for n in range(3))


@pytest.mark.parametrize(("kind", "most"), [("zero points", 1.03), ("a rank's part of act-order", 1.5)])
def test_a_packed_matrix_is_about_as_large_as_it_is_stored(kind, most):
    matrix = random_matrix(kind, 512)
    stored = matrix.codes.size / 2 + matrix.scales.nbytes + matrix.zeros.size / 2
    assert stored < sum(tensor.nbytes for tensor in tensors_of(joined(matrix))) < most * stored


@pytest.mark.parametrize(("rounding", "bound"), [("int8", 0.007), ("int4", 0.089)])
def test_rounding_loses_what_its_bits_must(rounding, bound):
    """Without the search for its range, int4 is off by 0.091."""
    weights = np.random.default_rng(0).normal(0, 1, (64, 1000)).astype(np.float32)
    weights *= np.geomspace(1e-7, 100, 64, dtype=np.float32)[:, None]
    weights[0] = 0
    ours = weights_of(joined(weights, rounding=rounding), 1000).numpy()
    assert not ours[0].any()
    errors = np.linalg.norm((ours - weights)[1:], axis=1) / np.linalg.norm(weights[1:], axis=1)
    assert bound / 2 < errors.mean() < bound and errors.max() < 1.2 * bound


def test_offloaded_layers_and_a_head_stay_packed_and_exact(tiny_text, tmp_path):
    modules, twin = r"lm_head|model\.layers\.\d\.(?!.*k_proj)", tmp_path / "exact"
    folder = quantised_copy(tiny_text, tmp_path / "packed", "gptq-act-order", 32, exact=twin, modules=modules)
    stages = Stages(folder, ["torch"], [4], num_offloaded_layers=3)
    assert error(stages, twin) < 1e-4
    sizes = [each.runners[0].backend.weight_bytes for each in (stages, Stages(twin, ["torch"], [4]))]
    assert sizes[0] < 0.3 * sizes[1]


@pytest.mark.slow
def test_ranks_split_groups_and_experts(tmp_path):
    """All is stored quantised, so the flag has nothing to round."""
    source, twin = random_decoders.save(tmp_path / "plain", "qwen3-moe", num_hidden_layers=2), tmp_path / "exact"
    modules = r"lm_head|model\.layers\.\d\.(?!mlp\.gate$)"
    folder = quantised_copy(source, tmp_path / "packed", "gptq-act-order", 16, exact=twin, modules=modules)
    stages = Stages(folder, ["torch"], [2], quantization="int4", devices=("cpu",) * 2)
    try:
        assert error(stages, twin) < 1e-4
    finally:
        stages.close()


@pytest.mark.parametrize(("quantization", "least", "share"), [("int8", 0.99, 0.32), ("int4", 0.9, 0.27)])
def test_the_flag_rounds_all_matrices_but_the_router(tmp_path, quantization, least, share):
    folder = random_decoders.save(tmp_path, "qwen3-moe", num_hidden_layers=2)
    plain, stages = (Stages(folder, ["torch"], [2], quantization=each) for each in (None, quantization))
    (expected,), (ours,) = plain.logits([TOKENS], 4), stages.logits([TOKENS], 4)
    assert least < np.median([np.corrcoef(row, expected[position])[0, 1] for position, row in ours.items()])
    backend = stages.runners[0].backend
    assert backend.weight_bytes < share * plain.runners[0].backend.weight_bytes
    tensors = next(iter(backend._layers))[1]
    assert isinstance(tensors["experts_down.weight"], Packed) and not isinstance(tensors["router.weight"], Packed)
