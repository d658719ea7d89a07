"""Quantised checkpoints give each stage and rank its part of the very weights that they stand for."""

import numpy as np
import pytest

from support import families, tiny
from support.internvl import GOLDENS
from support.quantised import DECODER_MATRICES, FORMATS, quantised_copy
from vlmesh.llm_stage.weights import StageWeights
from vlmesh.models import open_model


def weights_of(folder, layers=None, rank=0, num_ranks=1):
    checkpoint, model = open_model(str(folder))
    return StageWeights(checkpoint, model, layers or range(model.decoder.num_layers), rank, num_ranks)


def assert_same_weights(folder, exact, num_ranks=1):
    """Returns the names of the quantised tensors."""
    _, model = open_model(str(folder))
    names = [name for name, _ in model.decoder.tensors(range(model.decoder.num_layers))]
    for rank in range(num_ranks):
        ours, theirs = (weights_of(each, None, rank, num_ranks) for each in (folder, exact))
        for name in names:
            expected = theirs.read(name).astype(np.float32)
            # NVFP4's two scales are combined in float32, which may round either way.
            np.testing.assert_allclose(ours.read(name).astype(np.float32), expected, 3e-7, err_msg=name)
            if ours.is_quantised(name):
                expert = len(expected) - 1 if expected.ndim == 3 else None
                part = ours.read_quantised(name, range(3, 13), expert).dequantised()
                np.testing.assert_allclose(part, (expected if expert is None else expected[-1])[3:13], 3e-7)
    quantised = set(filter(ours.is_quantised, names))
    assert quantised == model.schemes.keys()
    return quantised


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    """Groups of 32 end short in `down`, and two ranks meet inside one."""
    return tiny.llama(tmp_path_factory.mktemp("dense"), num_hidden_layers=2, intermediate_size=112)


@pytest.mark.parametrize("kind", FORMATS)
def test_each_rank_reads_its_part_of_each_format(dense, tmp_path, kind):
    modules = f"{DECODER_MATRICES}(?!self_attn.k_proj)|lm_head"
    quantised_copy(dense, tmp_path / "q", kind, 32, exact=tmp_path / "exact", modules=modules)
    quantised = assert_same_weights(tmp_path / "q", tmp_path / "exact", num_ranks=2)
    assert len(quantised) == 13 and "head.weight" in quantised and "layers.0.k.weight" not in quantised
    matrix, form = weights_of(tmp_path / "q").read_quantised("layers.1.down.weight", range(1)), FORMATS[kind]
    assert (matrix.code, matrix.scales.dtype) == (form.code, form.scale_type)
    assert (matrix.zeros is None, matrix.order is not None) == (form.symmetric, form.act_order)


@pytest.mark.parametrize("kind", ["awq", "gptq-act-order", "fp8-block", "nvfp4"])
def test_fused_modules_are_taken_apart(tmp_path, kind):
    phi = tiny.text_model(tmp_path / "phi", "phi3", num_hidden_layers=1)
    for source in (phi, GOLDENS[0]):
        folder, exact = tmp_path / f"{source.name}-q", tmp_path / f"{source.name}-exact"
        quantised_copy(source, folder, kind, 16, exact=exact)
        assert {"layers.0.q.weight", "layers.0.v.weight"} < assert_same_weights(folder, exact, num_ranks=2)


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return families.save(tmp_path_factory.mktemp("mixture"), "qwen3-vl-moe")


@pytest.mark.parametrize("kind", ["awq", "gptq-act-order", "w4a16", "fp8-block"])
def test_experts_are_read_one_by_one_or_from_their_stack(mixture, tmp_path, kind):
    quantised_copy(mixture, tmp_path / "q", kind, 32, exact=tmp_path / "exact")
    quantised = assert_same_weights(tmp_path / "q", tmp_path / "exact", num_ranks=2)
    assert "layers.0.experts_up.weight" in quantised and "layers.0.router.weight" not in quantised
