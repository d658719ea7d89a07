"""The decoder families as text models, and the slices that ranks read of them."""

import dataclasses
import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

from support import stages, tiny
from support.internvl import GOLDENS
from support.paths import GOLDEN
from support.reference import Reference
from support.stages import Stages, largest_error
from vlmesh import kernels
from vlmesh.common.errors import VlmeshError
from vlmesh.llm_stage.capacity import check_tensor_parallel_size
from vlmesh.llm_stage.weights import StageWeights
from vlmesh.models import open_model
from vlmesh.models.spec import EMBEDDING, HEAD
from vlmesh.models.tensors import tensor_files

BACKENDS = ["openvino", "torch"]
TOKENS = np.random.default_rng(0).integers(0, tiny.VOCAB_SIZE, 100).tolist()
FACTORS = {"short_factor": np.linspace(1, 2, 8).tolist(), "long_factor": np.linspace(1.5, 30, 8).tolist()}


def check_logits(folder, tokens, expected):
    for backend in BACKENDS:
        (ours,) = Stages(folder, [backend] * 2, [3, 1]).logits([tokens], 7)
        assert largest_error(ours, expected) < 1e-4


def plain_internlm2(folder):
    """The golden's decoder, as a text model."""
    tensors = load_file(GOLDENS[0] / "model.safetensors")
    prefix = "language_model."
    decoder = {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
    save_file(decoder, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(json.loads((GOLDENS[0] / "config.json").read_text())["llm_config"]))
    return folder


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen2", {}),
        ("qwen2", {"tie_word_embeddings": True}),
        ("phi3", {}),
        ("mistral", {"head_dim": 32, "sliding_window": None}),
        ("qwen3", {"head_dim": 32, "tie_word_embeddings": True}),
        ("qwen3", {"head_dim": 16, "attention_bias": True}),
    ],
)
def test_a_family_equals_transformers(family, options, tmp_path):
    check_logits(tmp_path, TOKENS, Reference(tiny.text_model(tmp_path, family, **options)).logits(TOKENS))


@pytest.mark.parametrize("length", [64, 65], ids=["short", "long"])
def test_longrope_takes_its_factors_from_the_context_length(length, tmp_path, monkeypatch):
    rope = {"rope_type": "longrope", "rope_theta": 1e4} | FACTORS
    tiny.text_model(tmp_path, "phi3", rope_parameters=rope, original_max_position_embeddings=64)
    expected = Reference(tmp_path).logits(TOKENS[:length])
    decoder = open_model(str(tmp_path))[1].decoder
    tiny.edit_config(tmp_path, rope_parameters=None, rope_scaling={"type": "su"} | FACTORS)
    checkpoint, model = open_model(str(tmp_path))
    assert model.decoder == decoder
    model = dataclasses.replace(model, decoder=model.decoder.for_context(length))
    monkeypatch.setattr(stages, "open_model", lambda _: (checkpoint, model))
    check_logits(tmp_path, TOKENS[:length], expected)


def test_internlm2_alone(tmp_path):
    expected = load_file(GOLDENS[0] / "expected.safetensors")
    check_logits(plain_internlm2(tmp_path), expected["text_input_ids"][0].tolist(), expected["text_logits"][0])


def test_internlm3_is_llama_with_other_keys(tmp_path):
    llama = open_model(str(tiny.llama(tmp_path, attention_bias=True, mlp_bias=True)))[1].decoder
    tiny.edit_config(tmp_path, model_type="internlm3", attention_bias=False, mlp_bias=False, qkv_bias=True, bias=True)
    assert open_model(str(tmp_path))[1].decoder == llama


def test_a_stored_head_overrules_a_claim_that_it_is_tied(tmp_path):
    tiny.edit_config(tiny.text_model(tmp_path, "qwen2"), tie_word_embeddings=True)
    head = StageWeights(*open_model(str(tmp_path)), range(4)).read(HEAD)
    np.testing.assert_array_equal(head, load_file(tmp_path / "model.safetensors")["lm_head.weight"])


@pytest.mark.parametrize(
    ("family", "values", "window"),
    [
        ("qwen2", {}, 0),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 4}, 0),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 3}, 50),
        ("qwen2", {"use_sliding_window": True, "layer_types": ["sliding_attention"] * 4}, 50),
        ("qwen3", {}, 0),
        ("qwen3", {"use_sliding_window": True, "max_window_layers": 3}, 50),
        ("mistral", {}, 50),
        ("mistral", {"sliding_window": None}, 0),
        ("phi3", {}, 50),
        ("phi3", {"sliding_window": 262144}, 0),
    ],
)
def test_a_window_in_effect_is_read_and_leaves_the_context_whole(family, values, window, tmp_path):
    (tmp_path / "config.json").write_text(
        json.dumps(tiny.DECODER | {"model_type": family, "sliding_window": 50} | values)
    )
    spec = open_model(str(tmp_path))[1].decoder
    assert (spec.sliding_window, spec.max_positions) == (window, 8192)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"model_type": "llama", "partial_rotary_factor": 0.75}, "partial_rotary_factor"),
        ({"rope_scaling": {"type": "su"}}, "8 entries"),
    ],
)
def test_a_rope_that_we_cannot_compute_is_refused(values, message, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(tiny.DECODER | {"model_type": "phi3"} | values))
    with pytest.raises(VlmeshError, match=message):
        open_model(str(tmp_path))


LAYOUTS = {
    "separate": lambda folder: tiny.llama(
        folder, dtype=torch.bfloat16, max_shard_size="60KB", attention_bias=True, mlp_bias=True, intermediate_size=127
    ),
    "blocks": lambda folder: tiny.text_model(folder, "phi3", intermediate_size=127),
    "interleaved": plain_internlm2,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_slices_of_the_ranks_make_up_the_whole(layout, tmp_path, monkeypatch):
    checkpoint, model = open_model(str(LAYOUTS[layout](tmp_path)))
    spec, layers = model.decoder, range(4)
    whole = {name: StageWeights(checkpoint, model, layers).read(name) for name, _ in spec.tensors(layers)}
    monkeypatch.setattr(tensor_files, "BLOCK_BYTES", 5000)
    assert spec.tensor_parallel_sizes() == [1, 2, spec.num_heads]
    for size in spec.tensor_parallel_sizes():
        ranks = [StageWeights(checkpoint, model, layers, rank, size) for rank in range(size)]
        for name, expected in whole.items():
            parts, module = [rank.read(name) for rank in ranks], name.split(".")[-2]
            if module in ("k", "v") and size > spec.num_kv_heads:
                heads = expected.reshape(spec.num_kv_heads, spec.head_dim, *expected.shape[1:])
                np.testing.assert_array_equal(parts, heads.repeat(size // spec.num_kv_heads, axis=0))
            elif module in ("q", "k", "v", "gate", "up", "head"):
                np.testing.assert_array_equal(np.concatenate(parts), expected)
            elif name.endswith(("out.weight", "down.weight")):
                np.testing.assert_array_equal(np.concatenate(parts, axis=1), expected)
            else:
                np.testing.assert_array_equal(parts, [expected] * size)
            assert parts[-1].dtype == expected.dtype
            np.testing.assert_array_equal(ranks[-1].read_rows(name, range(3, 40)), parts[-1][3:40])
        one = spec.for_rank(size)
        fused = ranks[-1].read(*(f"layers.0.{module}.weight" for module in "qkv"))
        assert len(fused) == (one.num_heads + 2 * one.num_kv_heads) * one.head_dim
    with pytest.raises(VlmeshError, match=f"these sizes do: 1, 2, {spec.num_heads}$"):
        check_tensor_parallel_size(spec, 3)


_MEASURE_READ = """
import re, sys
from vlmesh.llm_stage.weights import StageWeights
from vlmesh.models import open_model
def kilobytes(key):
    return int(re.search(key + r":\\s+(\\d+)", open("/proc/self/status").read())[1])
weights = StageWeights(*open_model(sys.argv[1]), range(1))
before = kilobytes("VmRSS")
size = weights.read(sys.argv[2]).nbytes
print((kilobytes("VmHWM") - before) * 1024 / size)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_large_tensor_is_never_in_memory_twice(tmp_path):
    tiny.edit_config(tiny.llama(tmp_path), vocab_size=800_000)
    tiny.edit_tensors(tmp_path, lambda t: t.update({"model.embed_tokens.weight": torch.ones(800_000, 64)}))
    output = subprocess.check_output([sys.executable, "-c", _MEASURE_READ, tmp_path, EMBEDDING])
    (tmp_path / "model.safetensors").unlink()
    assert float(output) < 1.3


@pytest.mark.skipif(bool(kernels.unavailable()), reason="needs the compiled kernels")
@pytest.mark.parametrize("name", ["codeshell", "openvino-int8-2026"])
def test_the_native_back_end_stays_close_to_a_golden(name):
    expected = load_file(GOLDEN / name / "expected.safetensors")
    (ours,) = Stages(GOLDEN / name, ["native"] * 2, [2, 2], "auto", "int8").logits(expected["input_ids"].tolist(), 7)
    assert min(np.corrcoef(row, expected["logits"][0, position])[0, 1] for position, row in ours.items()) > 0.99
