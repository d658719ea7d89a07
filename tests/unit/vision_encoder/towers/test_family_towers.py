"""Each vision family's prompt ids, pixels and embeddings against transformers' processor and model."""

import functools
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

from support import families, tiny
from support.pictures import noise, user
from vlmesh import kernels
from vlmesh.common.errors import VlmeshError
from vlmesh.llm_stage.weights import StageWeights
from vlmesh.models import open_model
from vlmesh.models.tower_spec import Pooling
from vlmesh.tokenizer.prompts import Prompts
from vlmesh.v1.tokenizer_pb2 import RenderRequest
from vlmesh.vision_encoder.tiles.tile import Tile
from vlmesh.vision_encoder.towers import load_tower
from vlmesh.vision_encoder.towers.compute import native_vit, torch_vit
from vlmesh.vision_encoder.towers.pixels import normalize

needs_kernels = pytest.mark.skipif(bool(kernels.unavailable()), reason=kernels.unavailable())

PICTURES = [noise(150, 70), noise(37, 61, 1)]
CHAT = [user(PICTURES[0], "what is in this"), {"role": "assistant", "content": "a fox"}, user(PICTURES[1], "and this")]
TOWERS = ["qwen2.5-vl", "qwen3-vl", "qwen3.5", "gemma3", "gemma4-e", "gemma4-dense"]
CROPS = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 20, "pan_and_scan_max_num_crops": 3}
OPTIONS = [
    ("qwen2.5-vl", {"min_pixels": 9000, "max_pixels": 20000}),
    ("qwen3-vl", {"size": {"shortest_edge": 64, "longest_edge": 700}}),
    ("gemma3", CROPS),
    ("gemma4-e", {"max_soft_tokens": 140}),
    ("internvl3.5", {"max_patches": 9, "min_patches": 7}),
    ("internvl3.5-original", {"crop_to_patches": False}),
    ("smolvlm2", {"size": {"longest_edge": 90}}),
    ("smolvlm2", {"size": {"longest_edge": 30}}),
    ("smolvlm2", {"do_image_splitting": False}),
]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def save(name, dtype=torch.float32):
        folder = families.save(tmp_path_factory.mktemp(name), name, dtype)
        return *open_model(str(folder)), families.Oracle(folder)

    return save


def cut(tower, vision, pictures=PICTURES):
    return [tile for picture in pictures for tile in tower.cut(picture, vision.layout(*picture.size, None))]


def as_processor_gives(tiles, vision):
    """Flat, in the order of transformers' tensor."""
    spec, pixels = vision.spec, [normalize(tile, vision.pixel_scale) for tile in tiles]
    size, merge = spec.patch_size, spec.merge_size
    if vision.tower == "qwen":
        cells = [x.reshape(3, 1, -1, merge, size, x.shape[2] // size // merge, merge, size) for x in pixels]
        pixels = [x.repeat(2, 1).transpose(2, 5, 3, 6, 0, 1, 4, 7) for x in cells]
    elif vision.tower == "gemma4":
        pixels = [(x.reshape(3, -1, size, x.shape[2] // size, size).transpose(1, 3, 2, 4, 0) + 1) / 2 for x in pixels]
    return np.concatenate([x.ravel() for x in pixels])


def error_of(rows, expected):
    """Of the worst row."""
    return (np.linalg.norm(np.concatenate(rows) - expected, axis=1) / np.linalg.norm(expected, axis=1)).max()


@pytest.mark.filterwarnings("ignore:Passing `min_pixels`")
@pytest.mark.parametrize(("name", "options"), [*((name, {}) for name in families.FAMILIES), *OPTIONS], ids=str)
def test_ids_pixels_and_embeddings_are_those_of_transformers(saved, name, options):
    checkpoint, model, oracle = saved(name)
    vision, inputs = model.vision.with_options(options), oracle.inputs(CHAT, **options)
    layouts = [vision.layout(*picture.size, None) for picture in PICTURES]
    assert (layouts != [model.vision.layout(*picture.size, None) for picture in PICTURES]) == bool(options)
    messages = [
        {"role": "user", "parts": [{"image": layouts[0]}, {"text": "what is in this"}]},
        {"role": "assistant", "parts": [{"text": "a fox"}]},
        {"role": "user", "parts": [{"image": layouts[1]}, {"text": "and this"}]},
    ]
    prompt = Prompts(checkpoint, model).render(RenderRequest(messages=messages, add_generation_prompt=True))
    assert list(prompt.token_ids) == inputs["input_ids"][0].tolist()
    grids = [[1, 2 * span.grid.rows, 2 * span.grid.columns] for span in prompt.images if span.HasField("grid")]
    assert grids == inputs.get("image_grid_thw", torch.empty(0)).tolist()

    tower, pixels = load_tower(checkpoint, model.vision, "float32", 1), inputs["pixel_values"]
    if "image_position_ids" in inputs:
        pixels = pixels[inputs["image_position_ids"][..., 0] >= 0]
    tiles = cut(tower, vision)
    np.testing.assert_allclose(as_processor_gives(tiles, vision), pixels.flatten(), atol=1e-6)
    assert error_of(tower.encode(tiles), oracle.image_rows(inputs)) < 2e-5
    StageWeights(checkpoint, model, range(model.decoder.num_layers))  # which knows every other tensor


# The worst row's relative error. With bfloat16 instructions, activations keep 8 bits of mantissa.
BOUNDS = {None: 3e-2 if not kernels.unavailable() and kernels.instruction_set() == "avx512_bf16" else 5e-3, "int8": 0.1}
MISTAKES = {
    "qwen2.5-vl": {"window_side": 2},
    "qwen3-vl": {"taps": (0, 2, 3)},
    "qwen3.5": {"rope_theta": 100.0},
    "gemma3": {"by_columns": True},
    "gemma4-e": {"rope_theta": 1e4},
    "gemma4-dense": {"pooling": Pooling(1.0, standardises=True)},
}


@needs_kernels
@pytest.mark.parametrize("quantization", BOUNDS)
@pytest.mark.parametrize("name", TOWERS)
def test_the_native_tower_keeps_a_bound_that_a_mistake_breaks(saved, monkeypatch, name, quantization):
    checkpoint, model, oracle = saved(name, torch.bfloat16)
    expected = oracle.image_rows(oracle.inputs(CHAT))

    def error():
        tower = load_tower(checkpoint, model.vision, "auto", 2, quantization=quantization)
        assert tower.arithmetic.startswith(quantization or "stored")
        return error_of(tower.encode(cut(tower, model.vision)), expected)

    right = error()
    monkeypatch.setattr(model.vision, "spec", replace(model.vision.spec, **MISTAKES[name]))
    assert right < BOUNDS[quantization] < error()


@pytest.mark.parametrize("dtype", [pytest.param("auto", marks=needs_kernels), "float32"])
def test_a_large_tile_goes_in_slices_and_leaves_the_tower_as_it_was(saved, monkeypatch, dtype):
    checkpoint, model, _ = saved("qwen3-vl")
    tower = load_tower(checkpoint, model.vision, dtype, 2)
    tiles = cut(tower, model.vision)
    expected = np.concatenate(tower.encode(tiles) * 2)
    for module in (native_vit, torch_vit):
        monkeypatch.setattr(module, "SLICE_ROWS", 7)
    assert error_of(tower.encode(tiles * 2), expected) < (1e-5 if dtype == "float32" else BOUNDS[None])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("name", TOWERS)
def test_torch_computes_in_16_bits_too(tmp_path, monkeypatch, name, device):
    """Against the CPU at float32, which other tests compare with transformers."""
    checkpoint, model = open_model(str(families.save(tmp_path, name, torch.bfloat16, has_oracle=False)))
    tower = load_tower(checkpoint, model.vision, "float32", 1, "cpu")
    expected = np.concatenate(tower.encode(cut(tower, model.vision)))
    for dtype, bound in (torch.float32, 1e-4), (torch.float16, 2e-2):
        monkeypatch.setattr(torch_vit, "configure_torch", lambda *_, dtype=dtype: (torch.device(device), dtype))
        tower = load_tower(checkpoint, model.vision, "float32", 1, device)
        assert error_of(tower.encode(cut(tower, model.vision)), expected) < bound


@pytest.mark.parametrize("name", ["qwen2.5-vl", "qwen3-vl"])
def test_a_qwen_tile_holds_two_frames(saved, name):
    checkpoint, model, oracle = saved(name)
    tower, frames = load_tower(checkpoint, model.vision, "float32", 1), [noise(64, 40, seed) for seed in (0, 1)]
    first, second = (oracle.inputs([user(frame, "what")]) for frame in frames)
    first["pixel_values"].unflatten(1, (3, 2, -1))[:, :, 1] = second["pixel_values"].unflatten(1, (3, 2, -1))[:, :, 1]
    tiles = tower.cut_group(frames, model.vision.layout(64, 40, None))
    sent = Tile.from_message(Tile.of(*tiles, 40, "", "tower").to_message(), "tower")  # as to another encoder
    assert error_of(tower.encode([sent.pixels]), oracle.image_rows(first)) < 2e-5


@pytest.mark.parametrize("shape", [(8, 12, 3), (3, 8, 8, 3), (8, 8 * 4097, 3), (0, 8, 3)], ids=str)
def test_a_tile_of_no_whole_tokens_or_too_many_is_refused(saved, shape):
    checkpoint, model, _ = saved("qwen3-vl")
    with pytest.raises(ValueError, match="the tower takes up to 4096 squares of 8 pixels"):
        load_tower(checkpoint, model.vision, "float32", 1).encode([np.zeros(shape, np.uint8)])


@pytest.mark.parametrize(
    ("name", "prefixes"),
    [
        ("qwen2.5-vl", {"visual.": "model.visual.", "model.": "model.language_model."}),
        (
            "gemma3",
            {
                "vision_tower.vision_model.": "model.vision_tower.",
                "vision_tower.": "model.vision_tower.vision_model.",
                "multi_modal_projector.": "model.multi_modal_projector.",
                "language_model.model.": "model.language_model.",
            },
        ),
    ],
)
def test_tensors_may_have_the_prefixes_of_other_versions(saved, tmp_path, name, prefixes):
    checkpoint, model, oracle = saved(name)

    def rename(tensors):
        for stored in list(tensors):
            if old := next(filter(stored.startswith, prefixes), None):
                tensors[prefixes[old] + stored.removeprefix(old)] = tensors.pop(stored)
        assert all(stored.startswith((*prefixes.values(), "lm_head.")) for stored in tensors)

    tiny.edit_tensors(shutil.copytree(checkpoint.folder, tmp_path / name), rename)
    checkpoint, model = open_model(str(tmp_path / name))
    StageWeights(checkpoint, model, range(model.decoder.num_layers))
    tower = load_tower(checkpoint, model.vision, "float32", 1)
    assert error_of(tower.encode(cut(tower, model.vision)), oracle.image_rows(oracle.inputs(CHAT))) < 2e-5


def test_a_missing_bound_is_named(saved, tmp_path):
    name = "model.vision_tower.encoder.layers.1.mlp.up_proj.output_min"
    tiny.edit_tensors(shutil.copytree(saved("gemma4-e")[0].folder, tmp_path / "e"), lambda tensors: tensors.pop(name))
    checkpoint, model = open_model(str(tmp_path / "e"))
    with pytest.raises(VlmeshError, match=f"{name} is missing"):
        load_tower(checkpoint, model.vision, "float32", 1)


def test_int8_is_refused_where_the_tower_runs_in_torch(saved):
    checkpoint, model, _ = saved("gemma3")
    with pytest.raises(VlmeshError, match="--mm-encoder-quantization needs the native kernels"):
        load_tower(checkpoint, model.vision, "float32", 1, quantization="int8")
