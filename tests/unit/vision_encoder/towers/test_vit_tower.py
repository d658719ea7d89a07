"""SigLIP and InternViT against transformers, natively and in torch, and where each runs."""

import hashlib
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file

from support import tiny
from support.internvl import GOLDENS
from support.pictures import noise
from vlmesh import kernels
from vlmesh.models import open_model
from vlmesh.vision_encoder.towers import checked, load_tower
from vlmesh.vision_encoder.towers.pixels import normalize, to_levels

needs_kernels = pytest.mark.skipif(bool(kernels.unavailable()), reason=kernels.unavailable())

SIGLIP = {"hidden_size": 40, "image_size": 35, "patch_size": 5}  # heads of 20 fill no whole vectors
MODELS = {
    "SigLIP": tiny.idefics3,
    "SigLIP with stretched positions and pixels left over": lambda folder: tiny.idefics3(folder, tower=SIGLIP),
    "InternViT-300M": lambda folder: tiny.internvl_hf(folder, {"image_size": 84, "use_mean_pooling": False}),
    "InternViT-6B": lambda folder: tiny.internvl_hf(folder, {"norm_type": "rms_norm", "use_qk_norm": True}),
}


def stored_as(folder, dtype):
    tiny.edit_tensors(folder, lambda tensors: tensors.update({name: t.to(dtype) for name, t in tensors.items()}))
    return folder


def open_tower(folder, dtype="auto", device="cpu"):
    checkpoint, model = open_model(str(folder))
    tower, picture = load_tower(checkpoint, model.vision, dtype, 2, device), noise(300, 200)
    return model.vision, tower, tower.cut(picture, model.vision.layout(*picture.size, None))


def in_transformers(folder, vision, tiles):
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32).model
    pixels = torch.from_numpy(normalize(np.stack(tiles), vision.pixel_scale))
    with torch.inference_mode():
        features = model.get_image_features(pixels[None] if vision.tower == "idefics3" else pixels, return_dict=True)
    return np.concatenate(list(features.pooler_output))


def relative_error(ours, theirs):
    """Of the worst row."""
    ours = np.concatenate(ours)
    return (np.linalg.norm(ours - theirs.reshape(ours.shape), axis=1) / np.linalg.norm(ours, axis=1)).max()


def limit():
    """With bfloat16 instructions the activations are rounded to 8 bits of mantissa, and elsewhere to 11 or more."""
    return 2e-2 if kernels.instruction_set() == "avx512_bf16" else 2e-3


def count_as_checked(folder, monkeypatch):
    weights = (folder / "model.safetensors").read_bytes()
    monkeypatch.setattr(checked, "CHECKED", {len(weights): hashlib.sha256(weights).hexdigest()})


@needs_kernels
@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("name", MODELS)
def test_embeddings_are_those_of_transformers_on_the_stored_weights(tmp_path, monkeypatch, name, stored):
    vision, tower, tiles = open_tower(stored_as(MODELS[name](tmp_path), stored))
    expected = in_transformers(tmp_path, vision, tiles)
    assert tower.arithmetic.startswith("stored")
    assert relative_error(tower.encode(tiles), expected) < limit()
    assert relative_error(open_tower(tmp_path, "float32")[1].encode(tiles), expected) < 1e-5
    count_as_checked(tmp_path, monkeypatch)
    rounded = open_tower(tmp_path)[1]
    assert rounded.arithmetic.startswith("int8")
    error = np.concatenate(rounded.encode(tiles)) - expected.reshape(-1, expected.shape[-1])
    assert np.linalg.norm(error) < 0.03 * np.linalg.norm(expected)  # a cosine of 0.9995 over the whole picture


@needs_kernels
@pytest.mark.parametrize("golden", GOLDENS, ids=lambda path: path.name)
def test_internvl_in_its_publishers_format(golden):
    expected, (vision, tower, _) = load_file(golden / "expected.safetensors"), open_tower(golden)
    ours = tower.encode(to_levels(expected["pixel_values"], vision.pixel_scale))
    assert relative_error(ours, expected["vision_embeddings"]) < limit()


@pytest.mark.parametrize("dtype", ["auto", "float32"])
def test_on_a_cpu_a_tiles_rows_do_not_depend_on_the_others(tiny_vlm, dtype):
    _, tower, tiles = open_tower(tiny_vlm, dtype)
    together = tower.encode(tiles)
    for tile, rows in zip(tiles[::-1], together[::-1], strict=True):
        np.testing.assert_array_equal(tower.encode([tile])[0], rows)
    with pytest.raises(ValueError, match=r"shape \[63, 64, 3\], and the tower takes \[64, 64, 3\]"):
        tower.encode([tiles[0][1:]])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("name", ["SigLIP", "InternViT-6B"])
def test_torch_takes_tiles_in_batches(tmp_path, name, device):
    vision, tower, tiles = open_tower(MODELS[name](tmp_path), "float32", device)
    assert tower.batch_size == (1 if device == "cpu" else 8)
    tower.batch_size = 4  # of seven
    expected = in_transformers(tmp_path, vision, tiles)
    assert relative_error(tower.encode(tiles), expected) < 1e-4
    if device != "cpu":
        assert relative_error(open_tower(tmp_path, "float16", device)[1].encode(tiles), expected) < 2e-2


@pytest.mark.parametrize(
    "options", [{"tower": {"hidden_act": "quick_gelu"}}, {"projector_hidden_act": "relu"}], ids=["layers", "projector"]
)
def test_an_activation_that_the_kernels_lack_goes_to_torch(tmp_path, options):
    vision, tower, tiles = open_tower(tiny.internvl_hf(tmp_path, **options))
    assert tower.arithmetic == "torch.float32"
    assert relative_error(tower.encode(tiles), in_transformers(tmp_path, vision, tiles)) < 1e-5


@needs_kernels
def test_int8_is_chosen_only_unasked_and_for_the_weights_that_were_checked(tmp_path, monkeypatch):
    published, tuned = (tiny.idefics3(tmp_path / str(seed), seed) for seed in (0, 1))
    count_as_checked(published, monkeypatch)
    cases = [(published, "auto"), (tuned, "auto"), (published, "bfloat16"), (published, "float32")]
    chosen = [open_tower(*case)[1].arithmetic.split()[0] for case in cases]
    assert chosen == ["int8", "stored", "bfloat16", "torch.float32"]


@needs_kernels
def test_by_default_the_encoder_imports_neither_torch_nor_transformers(tiny_vlm):
    program = """
import sys
from PIL import Image
import vlmesh.vision_encoder.service
from vlmesh.models import open_model
from vlmesh.vision_encoder.towers import load_tower
for folder in sys.argv[1:]:
    checkpoint, model = open_model(folder)
    tower = load_tower(checkpoint, model.vision, "auto", 2)
    assert tower.encode(tower.cut(Image.new("RGB", (90, 60)), model.vision.layout(90, 60, None)))
assert not {"torch", "transformers"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program, tiny_vlm, *GOLDENS], check=True, timeout=120)
