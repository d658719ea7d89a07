"""Tiles against those of transformers' processors, pixel for pixel."""

import numpy as np
import pytest
import transformers
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image

from support import mllama, tiny
from vlmesh.models import open_model
from vlmesh.vision_encoder.towers import load_tower, scaler
from vlmesh.vision_encoder.towers.pixels import normalize, split

SIDES = st.integers(1, 400) | st.integers(1, 8)
PROCESSORS = {
    "as saved": {},
    "a long side that is no whole number of tiles": {"size": {"longest_edge": 150}},
    "one tile": {"do_image_splitting": False},
    "other levels and filter": {"resample": 3, "image_mean": [0.1, 0.2, 0.3], "image_std": 0.4, "rescale_factor": 0.01},
}


def speckles(width, height):
    return Image.fromarray(np.random.default_rng(width).integers(0, 256, (height, width, 3), np.uint8))


def cutter(folder):
    checkpoint, model = open_model(str(folder))
    tower = load_tower(checkpoint, model.vision, "float32", 2)

    def cut(picture):
        pieces = tower.cut(picture, model.vision.layout(*picture.size, None))
        assert all(piece.dtype == np.uint8 and piece.flags.c_contiguous for piece in pieces)
        tiles = np.concatenate([split(piece, model.vision.tile_size) for piece in pieces])
        return normalize(tiles, model.vision.pixel_scale)

    return cut


@pytest.fixture(scope="module", params=PROCESSORS)
def idefics3(request, tmp_path_factory):
    folder = tiny.idefics3(tmp_path_factory.mktemp("idefics3"))
    processor = transformers.Idefics3Processor.from_pretrained(folder)
    values = processor.image_processor.to_dict() | PROCESSORS[request.param]
    processor.image_processor = transformers.Idefics3ImageProcessorPil.from_dict(values)
    processor.save_pretrained(folder)
    return cutter(folder), processor.image_processor


@given(SIDES, SIDES)
@example(191, 271)
@example(192, 64)
@example(1, 699)
def test_idefics3_cuts_as_its_processor(idefics3, width, height):
    (cut, processor), picture = idefics3, speckles(width, height)
    (expected,) = processor([[picture]], input_data_format="channels_last")["pixel_values"]
    np.testing.assert_allclose(cut(picture), expected, atol=1e-5)  # one level is 0.008 or more


@pytest.fixture(scope="module")
def llama_vision(tmp_path_factory):
    folder = mllama.checkpoint(tmp_path_factory.mktemp("mllama"))
    return cutter(folder), transformers.MllamaImageProcessorPil.from_pretrained(folder)


@given(st.integers(1, 150), st.integers(1, 150))
def test_mllama_cuts_as_its_processor(llama_vision, width, height):
    (cut, processor), picture = llama_vision, speckles(width, height)
    images = processor([[picture]], input_data_format="channels_last")
    np.testing.assert_allclose(cut(picture), images["pixel_values"][0][0][: images["num_tiles"][0][0]], atol=1e-5)


@given(SIDES, SIDES, SIDES, SIDES, st.integers(0, 5))
@example(168, 348, 25, 61, 1)  # Pillow 13 takes these columns first
@example(168, 348, 25, 62, 1)  # and these just not
def test_scaling_in_strips_gives_pillows_pixels(width, height, new_width, new_height, resample):
    picture, size = speckles(width, height), (new_width, new_height)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scaler, "_STRIP_PIXELS", 1)
        assert scaler.Scaler(resample, 2)(picture, size).tobytes() == picture.resize(size, resample).tobytes()
