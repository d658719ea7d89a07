import json
import shutil

import pytest
import torch

from support import tiny
from vlmesh.common.errors import VlmeshError
from vlmesh.llm_stage.weights import StageWeights
from vlmesh.models import open_model


@pytest.fixture
def folder(tiny_text, tmp_path):
    return shutil.copytree(tiny_text, tmp_path / "copy")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda t: t.pop("model.layers.2.mlp.up_proj.weight"), r"model.layers.2.mlp.up_proj.weight is missing"),
        (lambda t: t.update({"model.layers.0.self_attn.q_proj.bias": torch.ones(64)}), r"unexpected.*q_proj.bias"),
        (lambda t: t.update({"model.norm.weight": torch.ones(65)}), r"model.norm.weight has shape \[65\].*\[64\]"),
        (lambda t: t.update({"model.norm.weight": torch.ones(64, dtype=torch.int8)}), r"norm.weight is stored as I8"),
    ],
)
def test_a_wrong_tensor_is_named(folder, edit, message):
    tiny.edit_tensors(folder, edit)
    with pytest.raises(VlmeshError, match=message):
        StageWeights(*open_model(str(folder)), range(4))


def test_a_truncated_file_is_named(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(VlmeshError, match=r"model\.safetensors is cut short: .* tensor model\.norm\.weight "):
        StageWeights(*open_model(str(folder)), range(4))


def test_a_stage_needs_only_the_shards_with_its_own_tensors(tmp_path):
    tiny.llama(tmp_path, max_shard_size="60KB")
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    others = set(index.values()) - {shard for name, shard in index.items() if ".layers.1." in name}
    assert len(others) > 3
    for shard in others:
        (tmp_path / shard).unlink()
    assert StageWeights(*open_model(str(tmp_path)), range(1, 2)).read("layers.1.q.weight").shape == (64, 64)


def test_no_stage_can_read_vision_weights_or_the_layers_of_another(tiny_vlm):
    checkpoint, model = open_model(str(tiny_vlm))
    middle = StageWeights(checkpoint, model, range(1, 3))
    held = {name.rsplit(".", 2)[0] for name, _ in model.decoder.tensors(range(4)) if name in middle}
    assert held == {"layers.1", "layers.2"}
    with pytest.raises(KeyError):
        middle.read("model.vision_model.post_layernorm.weight")


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"model_type": "gpt2"}, "'gpt2' is not supported. .*All model types: .*llama"),
        ({"hidden_size": -1}, "config.json: hidden_size"),
        ({"num_key_value_heads": 3}, "3 KV heads do not divide 4"),
        ({"rope_scaling": {"type": "ntk"}}, "'ntk' is not supported"),
        ({"quantization_config": {"quant_method": "hqq"}}, "hqq"),
    ],
)
def test_a_config_that_we_cannot_serve_is_refused(folder, values, message):
    tiny.edit_config(folder, **values)
    with pytest.raises(VlmeshError, match=message):
        open_model(str(folder))


def test_a_config_saved_on_windows_reads_the_same(folder, tiny_text):
    path = folder / "config.json"
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert open_model(str(folder))[1].decoder == open_model(str(tiny_text))[1].decoder


def test_a_folders_revision_follows_its_content(folder, tiny_text):
    original = open_model(str(tiny_text))[0].revision
    assert open_model(str(folder))[0].revision == original
    assert open_model(str(tiny.llama(folder, seed=1)))[0].revision != original


@pytest.mark.parametrize(
    ("values", "defaults"),
    [
        ({"top_k": None, "max_length": 20}, {}),
        ({"do_sample": True, "temperature": 0.6, "top_k": 20}, {"temperature": 0.6, "top_k": 20}),
        ({"do_sample": False, "temperature": 0.6, "min_p": 0.1}, {"temperature": 0, "min_p": 0.1}),
        ({"top_p": 0, "top_k": -1}, {"temperature": 0, "top_k": 0}),
    ],
)
def test_sampling_defaults_come_from_the_generation_config(folder, values, defaults):
    (folder / "generation_config.json").write_text(json.dumps(values))
    assert open_model(str(folder))[1].sampling_defaults == defaults


def test_an_impossible_sampling_default_is_named(folder):
    tiny.edit_config(folder, "generation_config.json", top_p=7)
    with pytest.raises(VlmeshError, match=r"generation_config\.json: top_p"):
        open_model(str(folder))
