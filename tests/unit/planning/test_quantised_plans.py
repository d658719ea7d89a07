"""A quantised checkpoint is planned at its stored size, module by module."""

import shutil

import pytest
import torch

from support import tiny
from support.quantised import DECODER_MATRICES, quantised_copy
from vlmesh.cli.commands.plan import make_report, run
from vlmesh.cli.settings import PlanSettings
from vlmesh.common import host
from vlmesh.common.devices import Gpu
from vlmesh.common.errors import VlmeshError
from vlmesh.llm_stage.capacity import set_up
from vlmesh.llm_stage.settings import StageSettings
from vlmesh.models import open_model
from vlmesh.models.files.header import read_header

GPU = (Gpu(0, "GPU", 1 << 34),)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    sizes = {"hidden_size": 512, "intermediate_size": 512, "num_key_value_heads": 4}
    return tiny.llama(tmp_path_factory.mktemp("plain"), dtype=torch.bfloat16, **sizes)


@pytest.fixture(scope="module")
def awq(plain, tmp_path_factory):
    return quantised_copy(plain, tmp_path_factory.mktemp("awq") / "copy", "awq")


def stages(folder, **flags):
    return make_report(PlanSettings(device="cpu", **flags), open_model(str(folder))[1])["stages"]


def setup(folder, gpus=(), **flags):
    return set_up(StageSettings(**flags), gpus, open_model(str(folder))[1])


@pytest.mark.parametrize("kind", ["awq", "gptq", "w4a16", "nvfp4", "fp8-block"])
def test_each_stage_counts_what_is_stored_with_or_without_the_weights(plain, tmp_path, kind):
    folder = quantised_copy(plain, tmp_path / "q", kind, modules=DECODER_MATRICES + r"(?<!\.3\.)")
    if kind == "gptq":
        settings = open_model(str(folder))[0].json("config.json")["quantization_config"]
        tiny.edit_config(folder, quantization_config=settings | {"dynamic": {r"-:.*\.3\.": {}}})
    tensors = read_header(folder / "model.safetensors").values()
    last = sum(len(t.span) for t in tensors if ".3." in t.name or "lm_head" in t.name)
    planned = [stage["weight_bytes"] for stage in stages(folder, layer_split="3,1")]
    assert planned == pytest.approx([sum(len(t.span) for t in tensors) - last, last], rel=0.05)
    (folder / "model.safetensors").unlink()
    assert [stage["weight_bytes"] for stage in stages(folder, layer_split="3,1")] == planned


def test_the_plan_names_the_format(awq, capsys):
    run(PlanSettings(model=str(awq), device="cpu"))
    assert "Stored as: awq (int4, groups of 128, zero points)." in capsys.readouterr().out


def test_a_back_end_that_widens_the_weights_is_planned_so(plain, awq):
    assert [setup(awq).backend, setup(awq, GPU).backend] == ["native", "torch"]
    assert max(setup(awq, gpus).capacity.bytes_per_weight for gpus in ((), GPU)) < 0.6
    assert setup(awq, dtype="float32", backend="torch").capacity.bytes_per_weight < 0.6
    for flags in ({"dtype": "float32"}, {"backend": "openvino"}):
        capacity = setup(awq, **flags).capacity
        assert (capacity.bytes_per_weight, list(capacity.layer_bytes_per_weight)) == (4, [])


def test_the_split_weighs_a_head_that_stays_wide(plain, awq, tmp_path):
    def first_stage(source):
        folder = shutil.copytree(source, tmp_path / source.name)
        tiny.edit_config(folder, vocab_size=4096)
        return stages(folder, pipeline_parallel_size=2)[0]["layers"]

    assert (first_stage(plain), first_stage(awq)) == ([0, 2], [0, 3])


def test_the_table_stays_on_disk_beside_compressed_layers(plain, awq, monkeypatch):
    monkeypatch.setattr(host, "has_temporary_disk", lambda: True)
    setups = setup(awq), setup(plain, quantization="int4"), setup(plain), setup(awq, GPU)
    assert [each.capacity.embedding_on_disk for each in setups] == [True, True, False, False]


def test_the_flag_never_rounds_stored_values_again(awq):
    usual, compressed = setup(awq).capacity, setup(awq, quantization="int4").capacity
    assert compressed.layer_bytes_per_weight == usual.layer_bytes_per_weight
    assert 1 < compressed.head_bytes_per_weight < usual.head_bytes_per_weight
    with pytest.raises(VlmeshError, match="--quantization int8 of a quantised checkpoint"):
        setup(awq, quantization="int8", backend="openvino")
    assert setup(awq, quantization="int8", dtype="float32").backend == "torch"


def test_vllms_names_of_formats_must_match_the_checkpoint(plain, awq):
    for name in ("awq", "awq_marlin", "moe_wna16"):
        assert not StageSettings(quantization=name, tensor_parallel_size=2).needs_cpu(None)
        assert setup(awq, GPU, quantization=name) == setup(awq, GPU)
    with pytest.raises(
        VlmeshError, match=r"gptq names a stored format, and this checkpoint is awq; leave the flag out"
    ):
        setup(awq, quantization="gptq")
    with pytest.raises(VlmeshError, match=r"is not quantised; .* or give int8"):
        setup(plain, quantization="fp8")
