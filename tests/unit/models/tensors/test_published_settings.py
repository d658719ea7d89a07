"""Tiny checkpoints with the settings and the tensors' names that published ones are known to have."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from support import families, tiny
from support.internvl import GOLDENS
from support.quantised import DECODER_MATRICES
from support.stored_weights import assert_same_weights, pair, take_modules, weights_of
from vlmesh.common.errors import VlmeshError
from vlmesh.models import open_model
from vlmesh.models.tensors.shards import Shards

LAYERS = "model.language_model.layers"
UP = "model.layers.0.mlp.up_proj"


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return tiny.llama(tmp_path_factory.mktemp("dense"), num_hidden_layers=2)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return families.save(tmp_path_factory.mktemp("qwen"), "qwen3.5-moe")


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return families.save(tmp_path_factory.mktemp("gemma"), "gemma4-moe")


def check(folders, settings):
    """Returns the schemes, which the settings alone must tell too: a single file on the hub is planned by them."""
    tiny.edit_config(folders[0], quantization_config=settings)
    assert assert_same_weights(*folders)
    schemes = open_model(str(folders[0]))[1].schemes
    bare = shutil.copytree(folders[0], folders[0].with_name("bare"), ignore=shutil.ignore_patterns("*.safetensors"))
    assert open_model(str(bare))[1].schemes == schemes
    return schemes


def test_qwen3_5s_gptq_names_the_first_form_of_zero_points_and_has_the_second(qwen, tmp_path):
    folders = pair(qwen, tmp_path, "gptq", 16, modules=r".*\.experts\.")

    def edit(tensors):
        tensors.update({name: t + 0x11111111 for name, t in tensors.items() if name.endswith("qzeros")})
        tensors["mtp.layers.0.mlp.experts.0.up_proj.qweight"] = torch.ones(8, 8, dtype=torch.int32)

    tiny.edit_tensors(folders[0], edit)
    dynamic = {"lm_head": {}, "model.language_model.embed_tokens": {}}
    dynamic |= {f"-:.*{part}.*": {} for part in ("attn", "shared_expert", "mtp", "visual")}
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 16, "sym": True, "desc_act": False}
    check(folders, settings | {"dynamic": dynamic, "modules_to_not_convert": []})


def test_a_zero_point_of_0_has_borrowed_from_its_neighbour(dense, tmp_path):
    """GPTQModel and AutoRound take 0x11111111 from each word."""
    folder, _ = pair(dense, tmp_path, "gptq-rows")
    tiny.edit_tensors(folder, lambda tensors: tensors[f"{UP}.qzeros"][0, 0].fill_(0x76043021 - 0x11111111))
    zeros = weights_of(folder).read_quantised("layers.0.up.weight", range(8)).zeros
    assert zeros[:, 0].tolist() == [1, 2, 0, 3, 4, 0, 6, 7]


def test_qwen3_5s_fp8(qwen, tmp_path):
    kept = ["lm_head", "model.visual", "linear_attn.conv1d", "in_proj_a", "in_proj_b", "mlp.shared_expert_gate"]
    folders = pair(qwen, tmp_path, "fp8-block", 16, modules=r"(?!.*in_proj_[ab]$)" + DECODER_MATRICES)
    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [16, 16]}
    check(folders, settings | {"modules_to_not_convert": kept})


def test_modelopts_mixed_precision(qwen, tmp_path):
    folders = pair(qwen, tmp_path / "a", "modelopt-nvfp4", modules=r".*\.experts\.|lm_head")
    take_modules(folders, pair(qwen, tmp_path / "b", "modelopt-fp8"), projection := f"{LAYERS}.0.linear_attn.out_proj")
    narrow = ["lm_head", *(f"{LAYERS}.{n}.mlp.experts" for n in range(open_model(str(qwen))[1].decoder.num_layers))]
    layers = {name: {"quant_algo": "W4A16_NVFP4", "group_size": 16} for name in narrow}
    settings = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "ignore": ["mtp*"]}
    schemes = check(folders, settings | {"quantized_layers": layers | {projection: {"quant_algo": "FP8"}}})
    assert [schemes[f"layers.0.{name}.weight"].bits for name in ("delta_out", "experts_up")] == [8, 4]


@pytest.mark.parametrize(
    ("packing", "kind"),
    [("auto_round:auto_gptq", "gptq"), ("auto_round:auto_awq", "awq"), ("auto_round", "gptq-v2")],
)
def test_auto_round(dense, tmp_path, packing, kind):
    folders = pair(dense, tmp_path / "a", kind, modules=r"(?!.*k_proj)" + DECODER_MATRICES)
    take_modules(folders, pair(dense, tmp_path / "b", kind, 16), UP)
    tiny.edit_tensors(folders[0], lambda tensors: [tensors.pop(name) for name in list(tensors) if "g_idx" in name])
    extra = {UP: {"group_size": 16, "act_bits": 16, "sym": None}, r"self_attn\.k_proj": {"bits": 16, "data_type": "fp"}}
    settings = {"quant_method": "auto-round", "bits": 4, "group_size": 32, "data_type": "int", "sym": kind != "gptq-v2"}
    schemes = check(folders, settings | {"packing_format": packing, "extra_config": extra})
    assert [schemes[f"layers.{number}.up.weight"].block[1] for number in (0, 1)] == [16, 32]


def test_lmdeploy_puts_the_settings_under_llm_config(tmp_path):
    folders = pair(GOLDENS[0], tmp_path, "awq", 16)
    settings = {"quant_method": "awq", "bits": 4, "group_size": 16, "version": "gemm", "zero_point": True}
    decoder = open_model(str(folders[1]))[0].json("config.json")["llm_config"]
    tiny.edit_config(folders[0], llm_config=decoder | {"quantization_config": settings})
    check(folders, None)


@pytest.mark.parametrize("kind", ["w4a16", "w4a16-asym", "w4a16-act-order", "nvfp4", "fp8-rows"])
def test_compressed_tensors_may_stack_the_experts(gemma, tmp_path, kind):
    """As in gate_up_proj_packed and gate_up_proj_scale."""
    folders = pair(gemma, tmp_path, kind, 16, modules=r".*\.experts\.", stacks_experts=True)
    assert f"{LAYERS}.0.experts.gate_up_proj_scale" in load_file(folders[0] / "model.safetensors")
    assert "layers.0.experts_up.weight" in assert_same_weights(*folders, num_ranks=2)


def test_modelopt_may_put_gemma_4s_experts_under_moe(gemma, tmp_path):
    folders = pair(gemma, tmp_path, "modelopt-nvfp4", modules=r".*\.experts\.")
    tiny.edit_tensors(folders[0], lambda t: t.update({n.replace(".experts.", ".moe.experts."): t.pop(n) for n in [*t]}))
    assert "layers.0.experts_up.weight" in assert_same_weights(*folders)


def test_one_expert_shows_how_all_are_stored_unless_they_have_act_order(gemma, tmp_path, monkeypatch):
    name, mapped, read = "layers.0.experts_down.weight", Shards.mapped, []
    monkeypatch.setattr(Shards, "mapped", lambda self, tensor: read.append(tensor) or mapped(self, tensor))
    assert len(weights_of(pair(gemma, tmp_path / "a", "gptq", 16)[0]).samples(name)) == 1
    assert read and all(".experts.0." in tensor for tensor in read)

    weights = weights_of(folder := pair(gemma, tmp_path / "b", "gptq-act-order", 16)[0])
    own = [weights.read_quantised(name, expert=number).groups for number in range(weights.shape(name)[0])]
    np.testing.assert_array_equal([sample.groups for sample in weights.samples(name)], own)
    tiny.edit_config(folder, quantization_config={"quant_method": "gptq", "bits": 4, "group_size": 16})
    with pytest.raises(VlmeshError, match=r"experts\.1\.down_proj\.g_idx has act-order, but the settings"):
        weights_of(folder).read_quantised(name, expert=1)


def test_experts_whose_scales_differ_in_type_are_not_of_one_format(gemma, tmp_path):
    folder, scales = pair(gemma, tmp_path, "awq", 16)[0], f"{LAYERS}.0.experts.1.up_proj.scales"
    tiny.edit_tensors(folder, lambda tensors: tensors.update({scales: tensors[scales].float()}))
    weights = weights_of(folder)
    assert [weights.is_quantised(f"layers.0.experts_{name}.weight") for name in ("gate", "up")] == [True, False]
