"""Quantised checkpoints give each stage and rank its part of the very weights that they stand for."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from support import families, tiny
from support.hub import MockHub
from support.internvl import GOLDENS
from support.quantised import DECODER_MATRICES, FORMATS, quantised_copy
from support.stored_weights import assert_same_weights, pair, take_modules, weights_of
from vlmesh.models import open_model
from vlmesh.vision_encoder.towers import load_tower

EXPERTS = "model.language_model.layers.0.mlp.experts"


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
    assert (matrix.zeros is None, matrix.is_shuffled) == (form.symmetric, form.act_order)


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


def test_a_stack_and_its_scales_may_lie_the_other_way_round(mixture, tmp_path):
    """As in Qwen's own Qwen3-VL-MoE."""
    turned = shutil.copytree(mixture, tmp_path / "turned")
    tiny.edit_tensors(turned, lambda t: t.update({n: t[n].mT.contiguous() for n in t if ".experts." in n}))
    folder, exact = pair(turned, tmp_path, "fp8-block")
    assert load_file(folder / "model.safetensors")[f"{EXPERTS}.gate_up_proj_scale_inv"].shape == (6, 2, 3)
    assert "layers.0.experts_up.weight" in assert_same_weights(folder, exact, num_ranks=2)


def settings_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def test_gptqs_dynamic_settings_hold_for_the_modules_that_they_match(dense, tmp_path):
    mixed = pair(dense, tmp_path / "a", "gptq")
    take_modules(mixed, pair(dense, tmp_path / "b", "gptq-int8", 16), "model.layers.1.mlp")
    dynamic = {r"+:.*\.1\.mlp\..*": {"bits": 8, "group_size": 16, "sym": False}}
    tiny.edit_config(mixed[0], quantization_config=settings_of(mixed[0]) | {"dynamic": dynamic})
    assert_same_weights(*mixed)
    assert [open_model(str(mixed[0]))[1].schemes[f"layers.{n}.up.weight"].bits for n in (0, 1)] == [4, 8]


@pytest.mark.parametrize(
    "target", ["re:.*self_attn", "re:model.language_model.*self_attn"], ids=["stored", "in memory"]
)
def test_config_groups_may_differ_whatever_they_call_the_modules(dense, tmp_path, target):
    mixed, other = pair(dense, tmp_path / "a", "nvfp4"), pair(dense, tmp_path / "b", "fp8-rows")
    take_modules(mixed, other, "model.layers.0.self_attn")
    take_modules(mixed, other, "model.layers.1.self_attn")
    settings = settings_of(mixed[0]) | {"format": "mixed-precision"}
    settings["config_groups"]["group_1"] = settings_of(other[0])["config_groups"]["group_0"] | {"targets": [target]}
    tiny.edit_config(mixed[0], quantization_config=settings)
    assert_same_weights(*mixed)
    assert [weights_of(mixed[0]).read_quantised(f"layers.0.{m}.weight").code for m in ("q", "up")] == ["fp8", "fp4"]


def test_experts_that_are_not_all_quantised_come_in_float32(mixture, tmp_path):
    folders = pair(mixture, tmp_path, "w4a16")
    module = f"{EXPERTS}.0.down_proj."
    matrix = torch.from_numpy(weights_of(folders[1]).read_expert("layers.0.experts_down.weight", 0).copy()).bfloat16()

    def leave_one(tensors):
        for name in [name for name in tensors if name.startswith(module)]:
            del tensors[name]
        tensors[module + "weight"] = matrix.contiguous()

    tiny.edit_tensors(folders[0], leave_one)
    ours, exact = (weights_of(folder).read("layers.0.experts_down.weight") for folder in folders)
    assert not weights_of(folders[0]).is_quantised("layers.0.experts_down.weight")
    np.testing.assert_array_equal(ours, [matrix.float().numpy(), *exact[1:]])


def test_what_older_tools_wrote_loads_too(dense, tmp_path):
    folder, exact = pair(dense, tmp_path / "gptq", "gptq")
    (folder / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 32, "damp_percent": 0.01}))
    tiny.edit_config(folder, quantization_config=None)
    tiny.edit_tensors(folder, lambda t: t.update({"model.layers.1.mlp.up_proj.bias": torch.zeros(112).half()}))
    (folder / "model.safetensors").rename(folder / "gptq_model-4bit-32g.safetensors")
    assert assert_same_weights(folder, exact)

    folder, exact = pair(dense, tmp_path / "awq", "awq")
    (folder / "quant_config.json").write_text(json.dumps({"w_bit": 4, "q_group_size": 32, "version": "GEMM"}))
    tiny.edit_config(folder, quantization_config=None)
    assert assert_same_weights(folder, exact)

    folder, exact = pair(dense, tmp_path / "w4a16", "w4a16")
    idle = {"mlp.up_proj.weight_zero_point": torch.zeros(112, 2, dtype=torch.int8), "self_attn.k_scale": torch.ones(1)}
    idle |= {"mlp.up_proj.weight_g_idx": torch.full([64], -1), "mlp.up_proj.input_scale": torch.ones(1)}
    tiny.edit_tensors(folder, lambda t: t.update({f"model.layers.0.{name}": value for name, value in idle.items()}))
    tiny.edit_config(folder, quantization_config=None, compression_config=settings_of(folder))
    assert assert_same_weights(folder, exact)


def test_four_bit_values_may_lie_in_bytes(dense, tmp_path):
    assert assert_same_weights(*pair(dense, tmp_path, replace(FORMATS["w4a16"], packs=False)))


def test_a_quantised_table_and_tower_load_dequantised(tiny_vlm, tmp_path):
    folders = pair(tiny_vlm, tmp_path, "w8a16", modules="(?!.*position)")
    assert "embedding.weight" in assert_same_weights(*folders)
    tiles = list(np.random.default_rng(0).integers(0, 256, (1, 64, 64, 3), np.uint8))
    opened = [open_model(str(folder)) for folder in folders]
    ours, theirs = (load_tower(checkpoint, model.vision, "float32", 1) for checkpoint, model in opened)
    np.testing.assert_array_equal(ours.encode(tiles), theirs.encode(tiles))
    assert [model.vision.is_quantised for _, model in opened] == [True, False]
    before = ours.checksum()
    tiny.edit_tensors(folders[0], lambda t: t["model.vision_model.encoder.layers.0.mlp.fc1.weight_scale"].mul_(2))
    checkpoint, model = open_model(str(folders[0]))
    assert load_tower(checkpoint, model.vision, "float32", 1).checksum() != before


def test_a_stage_downloads_only_the_shards_of_its_modules(tmp_path, monkeypatch):
    folder = quantised_copy(tiny.llama(tmp_path / "plain", max_shard_size="100KB"), tmp_path / "q", "gptq", 32)
    shard_of = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    own = {shard for name, shard in shard_of.items() if ".layers.1." in name}
    with MockHub() as hub:
        hub.add("org/model", folder)
        hub.patch(monkeypatch, tmp_path / "cache")
        assert len(open_model("org/model")[1].schemes) == 28
        assert not [name for name in hub.downloads("org/model") if name.endswith(".safetensors")]
        assert weights_of("org/model", range(1, 2)).checksums(1).keys() == {"layers.1"}
        assert {name for name in hub.downloads("org/model") if name.endswith(".safetensors")} == own
    assert len(own) < len(set(shard_of.values())) / 2


@pytest.mark.parametrize("change", ["qweight", "scales", "qzeros", "g_idx", "format"])
def test_checksums_cover_all_that_decides_the_weights(dense, tmp_path, change):
    folder = quantised_copy(dense, tmp_path / "q", "gptq-act-order", 32)
    before, name = weights_of(folder).checksums(1), f"model.layers.1.mlp.up_proj.{change}"
    if change == "format":
        tiny.edit_config(folder, quantization_config=settings_of(folder) | {"checkpoint_format": "gptq_v2"})
    else:
        tiny.edit_tensors(folder, lambda tensors: tensors.update({name: tensors[name].flip(0)}))
    after = weights_of(folder)
    changed = {part for part, value in after.checksums(1).items() if value != before[part]}
    assert changed == ({"layers.0", "layers.1"} if change == "format" else {"layers.1"})
    assert folder / "config.json" in after.parts["layers.1"].paths  # by whose stamps checksums are cached
