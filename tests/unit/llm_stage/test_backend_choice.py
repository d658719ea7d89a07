"""Which back end serves, and at what width. ARM is only a name here: no ARM code runs."""

import dataclasses
import json
import platform
import shutil

import pytest
import torch

from support import tiny
from support.paths import GOLDEN
from support.stages import Stages
from vlmesh import kernels
from vlmesh.cli.commands.plan import make_report
from vlmesh.cli.settings import PlanSettings
from vlmesh.common import host
from vlmesh.common.devices import Gpu
from vlmesh.common.errors import VlmeshError
from vlmesh.llm_stage.capacity import set_up
from vlmesh.llm_stage.settings import StageSettings
from vlmesh.models import open_model

INT8_IR = GOLDEN / "openvino-int8-2026"
needs_kernels = pytest.mark.skipif(bool(kernels.unavailable()), reason=kernels.unavailable())


@pytest.fixture
def machine(request, monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "aarch64" if "arm" in request.param else "x86_64")
    monkeypatch.setattr(host, "has_sve", lambda: "sve" in request.param)
    monkeypatch.setattr(host, "has_fast_bfloat16", lambda: False)
    monkeypatch.setattr(kernels, "unavailable", lambda: "no compiler" if "unbuilt" in request.param else "")


def setup(folder, gpus=(), **flags):
    return set_up(StageSettings(**flags), gpus, open_model(str(folder))[1])


def plan(folder, **flags):
    return make_report(PlanSettings(device="cpu", **flags), open_model(str(folder))[1])


@pytest.mark.parametrize(
    ("machine", "flags", "for_safetensors", "for_an_int8_ir"),
    [
        ("x86", {}, "native", "openvino"),
        ("x86", {"dtype": "float16"}, "native", "openvino"),
        ("x86", {"dtype": "float32"}, "openvino", "openvino"),
        ("x86", {"quantization": "int8"}, "native", "openvino"),
        ("x86", {"quantization": "int8", "dtype": "float32"}, "openvino", "openvino"),
        ("x86", {"quantization": "int4"}, "native", "native"),
        ("x86", {"quantization": "int4", "dtype": "float32"}, "torch", "torch"),
        ("x86", {"quantization": "int4", "tensor_parallel_size": 2}, "torch", "torch"),
        ("x86", {"tensor_parallel_size": 2}, "torch", "torch"),
        ("x86 unbuilt", {}, "openvino", "openvino"),
        ("x86 unbuilt", {"dtype": "bfloat16"}, "torch", "openvino"),
        ("x86 unbuilt", {"quantization": "int8"}, "openvino", "openvino"),
        ("arm", {}, "native", "torch"),
        ("arm", {"quantization": "int8"}, "native", "native"),
        ("arm sve", {"dtype": "float32"}, "torch", "torch"),
        ("arm sve", {"dtype": "float32", "backend": "openvino"}, "openvino", "openvino"),
        ("arm unbuilt", {}, "torch", "torch"),
        ("arm unbuilt", {"quantization": "int8"}, "torch", "torch"),
    ],
    indirect=["machine"],
    ids=str,
)
def test_a_stage_and_the_plan_make_the_same_choice(machine, tiny_text, flags, for_safetensors, for_an_int8_ir):
    for folder, expected in ((tiny_text, for_safetensors), (INT8_IR, for_an_int8_ir)):
        planned = {stage["backend"] for stage in plan(folder, **flags)["stages"]}
        assert planned == {setup(folder, **flags).backend} == {expected}


@pytest.mark.parametrize(
    ("machine", "flags", "cause"),
    [
        ("x86", {"backend": "native", "dtype": "float32"}, "float32 needs the openvino or the torch back end"),
        ("x86 unbuilt", {"backend": "native"}, "no compiler. Try without --backend"),
        ("x86 unbuilt", {"kv_cache_dtype": "int8"}, "no compiler. Try without --kv-cache-dtype"),
        ("arm", {"backend": "openvino", "dtype": "float32"}, "on ARM its paged attention needs"),
        ("arm sve", {"backend": "openvino"}, "on ARM its paged attention needs"),
    ],
    indirect=["machine"],
    ids=str,
)
def test_a_choice_that_cannot_work_is_refused_before_weights_are_read(machine, tiny_text, flags, cause):
    for ask in (setup, plan):
        with pytest.raises(VlmeshError, match=cause):
            ask(tiny_text, **flags)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"quantization": "int4", "backend": "openvino"}, "int4 needs the native or the torch back end, not openvino"),
        ({"kv_cache_dtype": "int8", "tensor_parallel_size": 2}, "so no --tensor-parallel-size"),
        ({"backend": "native", "device": "cuda"}, "--device cuda needs the torch back end, not native"),
    ],
    ids=str,
)
def test_flags_that_no_back_end_serves_are_refused_as_they_are_read(flags, cause):
    with pytest.raises(ValueError, match=cause):
        StageSettings(**flags)


@pytest.mark.parametrize("machine", ["x86 unbuilt"], indirect=True)
def test_a_stage_says_why_the_usual_back_end_gave_way(machine, tiny_text):
    assert setup(tiny_text).note == "no compiler"
    assert setup(tiny_text, dtype="float32").note == setup(tiny_text, backend="torch").note == ""
    model = open_model(str(tiny_text))[1]
    crossed = dataclasses.replace(model, decoder=dataclasses.replace(model.decoder, cross_layers=(1,)))
    chosen = set_up(StageSettings(backend="openvino"), (), crossed)
    assert (chosen.backend, chosen.note) == ("torch", "openvino has no cross-attention")
    assert set_up(StageSettings(), (), crossed).note == "native has no cross-attention"


@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_quantization_keeps_the_gpu(tiny_text, quantization):
    assert not StageSettings(quantization=quantization).needs_cpu(None)
    assert StageSettings(quantization=quantization).needs_cpu("torch, native")
    chosen = setup(tiny_text, (Gpu(0, "GPU", 1 << 34),), quantization=quantization)
    assert (chosen.backend, chosen.devices, chosen.precision.quantization) == ("torch", ("cuda:0",), quantization)


@needs_kernels
@pytest.mark.parametrize("stored", ["float32", "bfloat16", "float16"])
def test_the_plan_knows_how_wide_the_weights_are_stored(tmp_path, stored):
    folder = tmp_path / "model"
    sizes = {"hidden_size": 320, "intermediate_size": 576, "num_hidden_layers": 2, "head_dim": 64}
    tiny.llama(folder, dtype=getattr(torch, stored), tie_word_embeddings=False, **sizes)
    (runner,) = Stages(folder, ["native"], [2], "auto", num_blocks=1).runners
    assert runner.weight_bytes == pytest.approx((folder / "model.safetensors").stat().st_size, rel=0.05)

    def planned(folder):
        return sum(stage["weight_bytes"] for stage in plan(folder)["stages"])

    shutil.copytree(folder, tmp_path / "config", ignore=shutil.ignore_patterns("*.safetensors"))
    tiny.edit_config(folder, dtype="bfloat16" if stored == "float32" else "float32")
    assert json.loads((tmp_path / "config" / "config.json").read_text())["dtype"] == stored
    assert planned(folder) == planned(tmp_path / "config") == pytest.approx(runner.weight_bytes, rel=0.05)


@pytest.mark.parametrize("machine", ["x86 unbuilt"], indirect=True)
@pytest.mark.parametrize("stored", ["float32", "bfloat16", "float16"])
def test_a_lack_of_memory_rounds_no_weight(machine, tmp_path, stored):
    config = json.loads((INT8_IR / "config.json").read_text())
    wide = {"hidden_size": 4096, "intermediate_size": 65536, "num_hidden_layers": 4, "dtype": stored}
    (tmp_path / "config.json").write_text(json.dumps(config | wide))
    flags = {"memory": "9", "pipeline_parallel_size": 1}
    if stored == "float32":
        with pytest.raises(VlmeshError, match="does not fit"):
            plan(tmp_path, **flags)
    else:
        assert f"stay in {stored}" in plan(tmp_path, **flags)["note"]


def test_gemma_3_never_meets_float16(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gemma3_text"}')
    old, new = ((Gpu(0, "card", 1 << 34, has_bfloat16),) for has_bfloat16 in (False, True))
    for dtype in ("auto", "bfloat16"):
        found = [setup(tmp_path, gpus, dtype=dtype) for gpus in (old, new)]
        assert [(each.precision.arithmetic, bool(each.note)) for each in found] == [
            ("float32", True),
            ("bfloat16", False),
        ]
    for gpus in (old, new, ()):  # a CPU's links would carry it
        with pytest.raises(VlmeshError, match="float16 cannot hold"):
            setup(tmp_path, gpus, dtype="float16")
