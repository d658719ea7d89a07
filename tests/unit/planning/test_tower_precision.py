"""The floating-point type of a vision tower, as the encoder loads it and as its memory is planned."""

import json

import pytest

from support import tiny
from support.internvl import real_config
from vlmesh import kernels
from vlmesh.cli.local.placement import Machine, place
from vlmesh.cli.settings import PlanSettings
from vlmesh.common import host
from vlmesh.common.devices import Gpu
from vlmesh.models import open_model
from vlmesh.vision_encoder.towers import load_tower


@pytest.mark.parametrize(
    ("published", "asked", "expected"),
    [
        ("bfloat16", "auto", "torch.bfloat16"),
        ("float32", "auto", "torch.float32"),
        ("float16", "auto", "torch.float32"),
        ("float32", "bfloat16", "torch.bfloat16"),
    ],
)
def test_without_kernels_a_cpu_takes_bfloat16_only_as_published_or_asked(
    tmp_path, monkeypatch, published, asked, expected
):
    monkeypatch.setattr(kernels, "unavailable", lambda: "they were not built")
    monkeypatch.setattr(host, "has_fast_bfloat16", lambda: True)
    tiny.edit_config(tiny.idefics3(tmp_path), dtype=published)
    checkpoint, model = open_model(str(tmp_path))
    assert load_tower(checkpoint, model.vision, asked, 2).arithmetic == expected


@pytest.mark.parametrize(
    ("published", "asked", "has_bfloat16", "width"),
    [
        ("bfloat16", "auto", True, 2),
        ("bfloat16", "auto", False, 4),
        ("bfloat16", "float16", False, 2),
        ("float16", "auto", False, 2),
        ("float32", "auto", True, 4),
    ],
)
def test_a_gpu_is_planned_for_the_publishers_type_or_float32(tmp_path, published, asked, has_bfloat16, width):
    (tmp_path / "config.json").write_text(json.dumps(real_config("2B") | {"torch_dtype": published}))
    model, machine = open_model(str(tmp_path))[1], Machine((Gpu(0, "card", 24 << 30, has_bfloat16),))
    _, encoder = place(PlanSettings(dtype=asked), machine, [], model.vision, model)
    assert encoder.weight_bytes == model.vision.num_parameters * width


@pytest.mark.skipif(bool(kernels.unavailable()), reason=kernels.unavailable())
@pytest.mark.parametrize(
    ("published", "asked", "backend", "width"),
    [
        ("bfloat16", "auto", "native", 2),
        ("float32", "bfloat16", "native", 2),
        ("float32", "auto", "native", 4),
        ("bfloat16", "float32", "torch", 4),
    ],
)
def test_a_cpu_is_planned_for_the_stored_weights(tmp_path, published, asked, backend, width):
    (tmp_path / "config.json").write_text(json.dumps(real_config("26B") | {"torch_dtype": published}))
    model = open_model(str(tmp_path))[1]
    _, encoder = place(PlanSettings(dtype=asked), Machine(cpu_pools=(64 << 30,)), [], model.vision, model)
    assert (encoder.backend, encoder.weight_bytes) == (backend, model.vision.num_parameters * width)
    assert encoder.runtimes == (("torch",) if backend == "torch" else ())
