"""InternVL against outputs of its publisher's code, and its -hf format against transformers."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file

from support import tiny
from support.internvl import GOLDENS, real_config
from support.paths import GOLDEN
from support.pictures import noise
from support.stages import Stages, largest_error
from vlmesh.common.errors import VlmeshError
from vlmesh.models import open_model
from vlmesh.planning.layer_sizes import count_parameters
from vlmesh.tokenizer.prompts import Prompts
from vlmesh.v1.tokenizer_pb2 import RenderRequest
from vlmesh.vision_encoder.towers import load_tower
from vlmesh.vision_encoder.towers.pixels import normalize, to_levels

BACKENDS = ["openvino", "torch"]
each_golden = pytest.mark.parametrize("golden", GOLDENS, ids=lambda path: path.name)


def tower_of(folder, dtype="float32", device="cpu"):
    checkpoint, model = open_model(str(folder))
    return model.vision, load_tower(checkpoint, model.vision, dtype, 2, device)


def encode(vision, tower, pixel_values):
    return np.stack(tower.encode(to_levels(pixel_values, vision.pixel_scale)))


def stored_parameters(folder, vision, but=()):
    tensors = load_file(folder / "model.safetensors").items()
    return sum(t.size for n, t in tensors if n.startswith(vision.tensor_prefixes) and not any(b in n for b in but))


def from_config(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return open_model(str(folder))[1]


@pytest.fixture(scope="module")
def vision_2b(tmp_path_factory):
    return from_config(tmp_path_factory.mktemp("config"), real_config("2B")).vision


@each_golden
@pytest.mark.parametrize(
    ("key", "values"),
    [
        ("vision_embeddings", {}),
        ("vision_embeddings_ps_v1", {"ps_version": "v1"}),
        ("vision_embeddings_select_layer_minus2", {"select_layer": -2}),
        ("vision_embeddings_select_layer_minus2", {"select_layer": 2}),
    ],
)
def test_vision_embeddings_equal_the_publishers(golden, key, values, tmp_path):
    expected = load_file(golden / "expected.safetensors")
    tiny.edit_config(folder := shutil.copytree(golden, tmp_path / "copy"), **values)
    vision, tower = tower_of(folder)
    assert np.abs(encode(vision, tower, expected["pixel_values"]) - expected[key]).max() < 1e-4
    assert vision.num_parameters == stored_parameters(folder, vision, ["layers.2."] * ("select_layer" in values))


@each_golden
@pytest.mark.parametrize("backend", BACKENDS)
def test_logits_equal_the_publishers(golden, backend):
    expected = load_file(golden / "expected.safetensors")
    prompt, text = expected["input_ids"][0].tolist(), expected["text_input_ids"][0].tolist()
    rows = np.concatenate(encode(*tower_of(golden), expected["pixel_values"]))
    image = (rows, [position for position, token in enumerate(prompt) if token == expected["image_token_id"][0]])
    tokens = prompt + expected["greedy_tokens"][0, :-1].tolist()
    logits = np.concatenate([expected["logits"][0], expected["greedy_logits"][0, 1:]])
    stages = Stages(golden, [backend] * 2, [1, 3])
    for chunk_size in (1, 13):
        with_images, without = stages.logits([tokens, text], chunk_size, image)
        assert largest_error(with_images, logits) < 1e-4
        assert largest_error(without, expected["text_logits"][0]) < 1e-4


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda t: t.pop("vision_model.encoder.layers.1.ls2"), r"layers\.1\.ls2 is missing"),
        (lambda t: t.update({"vision_model.encoder.layers.3.ls1": torch.ones(48)}), r"unexpected.*layers\.3\.ls1"),
        (lambda t: t.update({"vision_model.encoder.layers.0.attn.qkv.bias": torch.ones(48)}), r"qkv.bias.*\[144\]"),
    ],
)
def test_a_wrong_tower_tensor_is_named(edit, message, tmp_path):
    tiny.edit_tensors(folder := shutil.copytree(GOLDENS[0], tmp_path / "copy"), edit)
    with pytest.raises(VlmeshError, match=message):
        tower_of(folder)


def test_tiling_is_the_publishers(tmp_path):
    for case in json.loads((GOLDEN / "internvl-tiling.json").read_text())["cases"]:
        vision = from_config(tmp_path, real_config("2B") | {"max_dynamic_patch": case["max_tiles"]}).vision
        layout = vision.layout(case["width"], case["height"], None)
        assert (layout.columns or 1, layout.rows or 1) == (case["columns"], case["rows"]), case
        assert (layout.num_tiles, layout.num_tokens) == (case["tile_count"], 256 * case["tile_count"]), case


@given(st.integers(1, 6000), st.integers(1, 6000), st.integers(1, 14))
def test_a_tile_limit_counts_the_thumbnail_and_changes_only_what_exceeds_it(vision_2b, width, height, limit):
    free, limited = vision_2b.layout(width, height, None), vision_2b.layout(width, height, limit)
    assert limited.num_tiles <= limit
    assert limited == free or free.num_tiles > limit


def test_a_tile_limit_coarsens_the_grid(vision_2b):
    assert [vision_2b.layout(1600, 1200, limit).num_tiles for limit in (13, 12, 5, 2, 1)] == [13, 7, 5, 1, 1]


def newer_names(tensors):
    for name in list(tensors):
        bare = name.removeprefix("model.").replace("language_model.model.", "language_model.")
        tensors["lm_head.weight" if "lm_head" in name else f"model.{bare}"] = tensors.pop(name)


def older_names(tensors):
    newer_names(tensors)
    for name in list(tensors):
        bare = name.removeprefix("model.").replace("language_model.", "language_model.model.")
        tensors[f"language_model.{name}" if "lm_head" in name else bare] = tensors.pop(name)


SIX_B = {"norm_type": "rms_norm", "use_qk_norm": True, "attention_bias": False}
HF_VARIANTS = {
    "300M kind": (older_names, {}),
    "6B kind, tied": (newer_names, {"tower": SIX_B, "tie_word_embeddings": True}),
    "interpolated positions, final norm": (newer_names, {"tower": {"image_size": 84, "use_mean_pooling": False}}),
    "an earlier layer": (older_names, {"tower": {"use_mean_pooling": False}, "vision_feature_layer": -2}),
}


@pytest.mark.parametrize("variant", HF_VARIANTS)
def test_the_hf_format_equals_transformers(variant, tmp_path):
    rename, options = HF_VARIANTS[variant]
    reference = transformers.AutoModelForImageTextToText.from_pretrained(tiny.internvl_hf(tmp_path, **options))
    tiny.edit_tensors(tmp_path, rename)
    picture, (vision, tower) = noise(300, 200), tower_of(tmp_path)
    processor = transformers.GotOcr2ImageProcessorPil.from_pretrained(tmp_path)
    pixels = processor(picture, crop_to_patches=True, return_tensors="pt")["pixel_values"]
    layout = vision.layout(*picture.size, None)
    tiles = tower.cut(picture, layout)
    np.testing.assert_allclose(normalize(np.stack(tiles), vision.pixel_scale), pixels, atol=1e-6)
    request = RenderRequest(messages=[{"role": "user", "parts": [{"image": layout}, {"text": "what is this"}]}])
    prompt = Prompts(*open_model(str(tmp_path))).render(request)
    tokens, ((run,),) = list(prompt.token_ids), [image.runs for image in prompt.images]
    text = f"<|im_start|>user\n<img>{'<IMG_CONTEXT>' * 7 * 4}</img>\nwhat is this<|im_end|>\n"
    assert tokens == transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path).encode(text)
    with torch.inference_mode():
        expected = reference(input_ids=torch.tensor([tokens]), pixel_values=pixels).logits[0].numpy()
    image = (np.concatenate(tower.encode(tiles)), range(run.start, run.start + run.length))
    for backend in BACKENDS:
        (ours,) = Stages(tmp_path, [backend], [4]).logits([tokens], 5, image)
        assert largest_error(ours, expected) < 1e-4


@pytest.mark.parametrize(("size", "billions"), [("2B", 2.21), ("26B", 25.51), ("40B", 40.07)])
def test_real_sizes_come_from_the_config_alone(size, billions, tmp_path):
    model = from_config(tmp_path, real_config(size))
    assert round(count_parameters(model)[0] / 1e9, 2) == billions


def test_other_vision_models_are_sized_from_the_config_alone(tiny_vlm, tmp_path):
    for folder in (tiny_vlm, tiny.internvl_hf(tmp_path / "hf")):
        vision = open_model(str(folder))[1].vision
        alone = from_config(tmp_path, json.loads((folder / "config.json").read_text())).vision
        assert alone.num_parameters == stored_parameters(folder, vision)
        assert alone.activation_values == vision.activation_values


@pytest.mark.parametrize(
    ("section", "values", "message"),
    [
        (None, {"quantization_config": {"quant_method": "hqq"}}, "hqq"),
        ("llm_config", {"quantization_config": {"quant_method": "awq", "version": "gemv"}}, "AWQ"),
        ("llm_config", {"architectures": ["Gemma2ForCausalLM"]}, "'Gemma2ForCausalLM' is not supported"),
        ("llm_config", {"architectures": []}, "llm_config.architectures"),
        ("vision_config", {"num_attention_heads": 7}, "7 heads"),
        (None, {"template": "vicuna_v1.1"}, "'vicuna_v1.1' is not supported; these are: Hermes-2"),
        (None, {"select_layer": -26}, "no layer -26"),
        (None, {"force_image_size": 450}, "450 pixels"),
        (None, {"downsample_ratio": 0.3}, "downsample_ratio"),
    ],
)
def test_a_config_that_we_cannot_serve_is_refused_without_weights(section, values, message, tmp_path):
    config = real_config("2B")
    config.get(section, config).update(values)
    with pytest.raises(VlmeshError, match=message):
        from_config(tmp_path, config)
