"""Quantised checkpoints on two native stages, against their dequantised weights at float32."""

import numpy as np
import pytest
import torch

from support import random_decoders, tiny
from support.quantised import DECODER_MATRICES, quantised_copy
from support.stages import Stages
from vlmesh import kernels
from vlmesh.models import open_model

pytestmark = pytest.mark.skipif(bool(kernels.unavailable()), reason=kernels.unavailable())

SEQUENCES = [np.random.default_rng(n).integers(0, tiny.VOCAB_SIZE, n).tolist() for n in (70, 25)]
MODULES = {"all": DECODER_MATRICES, "some": r"(?!.*(k_proj|1\.mlp\.gate_proj))" + DECODER_MATRICES}


def run(folder, dtype):
    num_layers = open_model(str(folder))[1].decoder.num_layers
    stages = Stages(folder, ["native"] * 2, [1, num_layers - 1], dtype)
    logits = np.array([row for rows in stages.logits(SEQUENCES, 5) for row in rows.values()])
    return torch.tensor(logits).log_softmax(-1), sum(runner.backend.weight_bytes for runner in stages.runners)


@pytest.mark.parametrize(
    ("name", "kind", "modules"),
    [
        ("mistral", "awq", "some"),
        ("mistral", "nvfp4", "all"),
        ("mistral", "fp8-block", "all"),
        ("qwen3.5-moe", "gptq-act-order", "all"),
    ],
)
def test_they_stay_small_and_only_their_activations_are_rounded(tmp_path, name, kind, modules):
    """The bound is half of int8's in test_cpu_layer_kinds.py, and on the median for the same reason."""
    plain = random_decoders.save(tmp_path / "plain", name, torch.bfloat16)
    folder = quantised_copy(plain, tmp_path / "packed", kind, 32, exact=tmp_path / "exact", modules=MODULES[modules])
    (ours, size), (exact, _) = run(folder, "auto"), run(tmp_path / "exact", "float32")
    assert (ours - exact).abs().mean(-1).median() < 0.05
    assert size < run(plain, "auto")[1]
