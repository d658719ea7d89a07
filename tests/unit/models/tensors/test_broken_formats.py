"""A quantised checkpoint that is broken stops the start and is named. One of another kind gets advice."""

import json
import shutil

import pytest
import torch

from support import tiny
from support.hub import MockHub
from support.quantised import FORMATS, quantised_copy
from support.quantised import settings as settings_for
from support.stored_weights import weights_of
from vlmesh.common.errors import VlmeshError
from vlmesh.models import open_model
from vlmesh.models.files.header import read_header
from vlmesh.verify.comparison import Comparison
from vlmesh.verify.settings import VerifySettings

UP = "model.layers.0.mlp.up_proj"
ADVICE = "are not supported: download the model's original safetensors instead, or its AWQ"
NAN, INF = float("nan"), float("inf")


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return tiny.llama(tmp_path_factory.mktemp("plain"), num_hidden_layers=1)


def load(folder):
    weights_of(folder).read("layers.0.up.weight")


def edit_settings(folder, **changes):
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    tiny.edit_config(folder, quantization_config=settings | changes)


def first(value):
    def change(tensor):
        tensor.view(-1)[0] = value
        return tensor

    return change


@pytest.mark.parametrize(
    ("kind", "part", "change", "fault"),
    [
        ("awq", "qweight", lambda t: t[:-1], r"has shape \[63, 16\]; .* implies \[64, 16\]"),
        ("w4a16", "weight_packed", lambda t: t[:, :-1], "has shape"),
        ("fp8-block", "weight", lambda t: t[:-1], "has shape"),
        ("gptq", "qweight", lambda t: t.to(torch.int16), "is stored as I16"),
        ("fp8-rows", "weight", lambda t: t.bfloat16(), "is stored as BF16"),
        ("awq", "scales", None, "is missing"),
        ("awq", "qzeros", None, "is missing"),
        ("gptq-act-order", "g_idx", None, "is missing"),
        ("w4a16-act-order", "weight_g_idx", None, "is missing"),
        ("w4a16-asym", "weight_zero_point", None, "is missing"),
        ("w8a8", "weight_scale", None, "is missing"),
        ("fp8-block", "weight_scale_inv", None, "is missing"),
        ("nvfp4", "weight_global_scale", None, "is missing"),
        ("gptq", "scales", first(INF), "holds scales that are no numbers"),
        ("nvfp4", "weight_scale", first(NAN), "holds scales that are no numbers"),
        ("nvfp4", "weight_global_scale", first(0), "is 0"),
        ("fp8-rows", "weight", first(NAN), "holds weights that are no numbers"),
        ("fp8-rows", "weight", first(-NAN), "holds weights that are no numbers"),
        ("gptq-act-order", "g_idx", first(2), "names a group outside 0 to 1"),
        ("gptq-act-order", "g_idx", first(-1), "names a group outside 0 to 1"),
        ("gptq", "g_idx", first(1), "does not form groups of 32"),
        ("gptq", "qzeros", lambda t: t + 1, "is not that of symmetric gptq weights"),
    ],
)
def test_a_broken_tensor_is_named(plain, tmp_path, kind, part, change, fault):
    def edit(tensors):
        tensor = tensors.pop(f"{UP}.{part}")
        tensors.update({f"{UP}.{part}": change(tensor).contiguous()} if change else {})

    tiny.edit_tensors(folder := quantised_copy(plain, tmp_path / "q", kind, 32), edit)
    with pytest.raises(VlmeshError, match=rf"tensor {UP}\.{part} {fault}"):
        load(folder)


@pytest.mark.parametrize(("kind", "part"), [("gptq", "bias"), ("w4a16", "qzeros"), ("modelopt-fp8", "pre_quant_scale")])
def test_a_tensor_that_would_change_the_answers_is_not_ignored(plain, tmp_path, kind, part):
    folder = quantised_copy(plain, tmp_path / "q", kind, 32)
    tiny.edit_tensors(folder, lambda tensors: tensors.update({f"{UP}.{part}": torch.ones(128)}))
    with pytest.raises(VlmeshError, match=rf"unexpected tensor {UP}\.{part}"):
        load(folder)


def test_a_lost_zero_point_does_not_pass_for_a_symmetric_groups_module(plain, tmp_path):
    folder, symmetric = quantised_copy(plain, tmp_path / "q", "w4a16-asym", 32), FORMATS["w4a16"].with_group(32)
    own = json.loads((folder / "config.json").read_text())["quantization_config"]["config_groups"]
    other = settings_for(symmetric, [])["config_groups"]["group_0"] | {"targets": ["lm_head"]}
    edit_settings(folder, config_groups=own | {"group_1": other})
    tiny.edit_tensors(folder, lambda tensors: tensors.pop(f"{UP}.weight_zero_point"))
    with pytest.raises(VlmeshError, match=rf"tensor {UP}\.weight_zero_point is missing"):
        load(folder)


def test_a_file_that_is_cut_short_names_the_tensor(plain, tmp_path):
    path = quantised_copy(plain, tmp_path / "q", "awq", 32) / "model.safetensors"
    path.write_bytes(path.read_bytes()[: read_header(path)[f"{UP}.qweight"].span.stop - 1])
    with pytest.raises(VlmeshError, match=rf"cut short: .* tensor {UP}\.qweight ends"):
        load(path.parent)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [("awq", {"group_size": 16}), ("gptq", {"group_size": -1}), ("fp8-block", {"weight_block_size": [16, 16]})],
)
def test_a_wrong_group_size_is_named(plain, tmp_path, kind, changes):
    edit_settings(folder := quantised_copy(plain, tmp_path / "q", kind, 32), **changes)
    with pytest.raises(
        VlmeshError, match=r"_proj\.\w*scale\w* has shape .*; config.json \(.*(16|each row).*\) implies"
    ):
        load(folder)


@pytest.mark.parametrize(("kind", "part"), [("awq", "qweight"), ("w4a16", "weight_packed"), ("w8a8", "weight_scale")])
def test_quantised_tensors_need_their_settings(plain, tmp_path, kind, part):
    tiny.edit_config(folder := quantised_copy(plain, tmp_path / "q", kind, 32), quantization_config=None)
    with pytest.raises(
        VlmeshError, match=rf"_proj\.{part} is that of a quantised module, but .* no quantization_config"
    ):
        load(folder)


def compressed(**settings):
    return {"quant_method": "compressed-tensors"} | settings


def transform(location):
    return compressed(transform_config={"config_groups": {"R": {"apply": [{"location": location}]}}})


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "bitsandbytes"),
        ({"load_in_8bit": True}, "bitsandbytes"),
        ({"quant_method": "mxfp4"}, "mxfp4"),
        ({"quant_method": "exl2", "bits": 4.5}, "exl2"),
        ({"bits": 4}, "without a quant_method"),
        ({"quant_method": "awq", "version": "GEMV"}, "gemv layout"),
        ({"quant_method": "awq", "version": "marlin"}, "marlin layout"),
        ({"quant_method": "gptq", "bits": 3}, "3-bit GPTQ"),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {".*up_proj": {"bits": 2}}}, "2-bit GPTQ"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "marlin layout"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        ({"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}, "MIXED_PRECISION"),
        ({"quant_method": "auto-round", "bits": 4, "extra_config": {"lm_head": {"bits": 2}}}, "2-bit int"),
        ({"quant_method": "auto-round", "bits": 4, "data_type": "mx_fp"}, "mx_fp"),
        ({"quant_method": "auto-round", "bits": 4, "backend": "auto_round:exllamav2"}, "exllamav2"),
        (compressed(format="mxfp4-pack-quantized"), "mxfp4"),
        (compressed(config_groups={"a": {"targets": ["Linear"], "weights": {"num_bits": 2}}}), "2-bit"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparsity_config"),
        (transform("input"), "transform_config"),
    ],
)
def test_another_scheme_gets_one_sentence(plain, tmp_path, settings, name):
    shutil.copy(plain / "config.json", tmp_path)
    tiny.edit_config(tmp_path, quantization_config=settings)
    with pytest.raises(VlmeshError, match=f"{name}.* {ADVICE}") as error:
        open_model(str(tmp_path))
    assert ". " not in str(error.value)


@pytest.mark.parametrize("settings", [transform("weight_input"), compressed(sparsity_config={"format": "dense"})])
def test_settings_that_change_nothing_are_taken(plain, tmp_path, settings):
    tiny.edit_config(folder := shutil.copytree(plain, tmp_path / "copy"), quantization_config=settings)
    assert not weights_of(folder).is_quantised("layers.0.up.weight")


def test_gguf_and_mlx_get_one_sentence(plain, tmp_path, monkeypatch):
    (gguf := tmp_path / "repo").mkdir()
    (gguf / "model-Q4_K_M.gguf").write_bytes(b"GGUF")
    with MockHub() as hub:
        hub.add("org/bare", gguf)
        shutil.copytree(gguf, tmp_path / "other")
        shutil.copy(plain / "config.json", tmp_path / "other")
        hub.add("org/with-config", tmp_path / "other")
        hub.patch(monkeypatch, tmp_path / "cache")
        names = gguf, gguf / "model-Q4_K_M.gguf", "org/bare", "org/with-config", "org/bare/a.gguf", "org/a-GGUF:Q4_0"
        for name in names:
            with pytest.raises(VlmeshError, match=f"GGUF files {ADVICE}"):
                open_model(str(name))
    shutil.copytree(plain, gguf, dirs_exist_ok=True)
    open_model(str(gguf))
    tiny.edit_config(gguf, quantization={"group_size": 64, "bits": 4})
    with pytest.raises(VlmeshError, match=f"MLX weights {ADVICE}"):
        open_model(str(gguf))


def test_verify_wants_a_dequantised_reference(plain, tmp_path):
    folder = str(quantised_copy(plain, tmp_path / "q", "awq", 32, exact=tmp_path / "exact"))
    with pytest.raises(VlmeshError, match="no exact reference for awq weights"):
        Comparison(VerifySettings(model=folder, token_ids="5,6,7"))
    comparison = Comparison(VerifySettings(model=folder, token_ids="5,6,7", reference=str(tmp_path / "exact")))
    assert list(comparison.sections()) and comparison.end_to_end.largest < 1e-4
