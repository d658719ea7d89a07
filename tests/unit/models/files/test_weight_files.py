"""Which of a checkpoint's files are loaded, and what happens when they change or cannot be copied."""

import json
import os
import shutil
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
from huggingface_hub import constants

from support import tiny
from support.hub import MockHub
from support.paths import GOLDEN, TESTS
from support.reference import Reference
from support.stages import Stages, largest_error
from vlmesh.common.errors import VlmeshError
from vlmesh.llm_stage.backend_info import BACKENDS
from vlmesh.llm_stage.backends.base import BackendConfig
from vlmesh.llm_stage.precision import Wanted
from vlmesh.llm_stage.runner import Runner
from vlmesh.llm_stage.sampling.grammar import Grammars
from vlmesh.llm_stage.weights import StageWeights
from vlmesh.models import open_model
from vlmesh.models.checkpoint import INDEX_FILE, SINGLE_FILE, Checkpoint
from vlmesh.models.spec import EMBEDDING
from vlmesh.models.tensors.tensor_files import TensorFiles

TOKENS = list(range(20, 40))


@pytest.fixture
def folder(tiny_text, tmp_path):
    return shutil.copytree(tiny_text, tmp_path / "copy")


@pytest.fixture
def ir_folder(tmp_path):
    return shutil.copytree(GOLDEN / "openvino-int8-2026", tmp_path / "ir")


@pytest.fixture(scope="module")
def other_weights(tmp_path_factory):
    return tiny.llama(tmp_path_factory.mktemp("other"), seed=1) / SINGLE_FILE


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with MockHub() as hub:
        hub.patch(monkeypatch, tmp_path / "cache")
        yield hub


def error_against(name, reference):
    return largest_error(Stages(name, ["torch"], [4]).logits([TOKENS], 8)[0], reference.logits(TOKENS))


def flip_bit(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


def test_a_folders_fingerprint_is_the_one_that_other_components_compute(tmp_path):
    (tmp_path / "config.json").write_bytes(b'\xef\xbb\xbf{\r\n  "model_type": "llama"\r\n}\r\n')
    (tmp_path / "tokenizer_config.json").write_bytes(b"{}\n")
    for name in ("tokenizer.json", INDEX_FILE, "openvino_model.xml", "chat_template.jinja"):
        (tmp_path / name).write_bytes(b"not part of it")
    for name, size in {SINGLE_FILE: 3_000_001, "a.safetensors": 5000, "openvino_model.bin": 1_500_000}.items():
        (tmp_path / name).write_bytes((bytes(range(251)) * (size // 251 + 1))[:size])
    assert Checkpoint.open(str(tmp_path)).revision == "f14a391794251591ed67689264c44a0ccfe8a21d"  # by 0.1.0


def test_weights_replaced_after_the_start_are_refused_until_they_are_put_back(folder, other_weights, tiny_text):
    checkpoint, model = open_model(str(folder))
    shutil.copy(other_weights, folder)
    with pytest.raises(VlmeshError, match=f"have changed.*the mesh serves {checkpoint.revision}"):
        StageWeights(checkpoint, model, range(2, 4))
    shutil.copy(tiny_text / SINGLE_FILE, folder)
    StageWeights(checkpoint, model, range(2, 4)).read("layers.2.q.weight")


def test_an_ir_replaced_after_the_start_is_refused(ir_folder):
    checkpoint, model = open_model(str(ir_folder))
    flip_bit(ir_folder / "openvino_model.bin", 0)
    with pytest.raises(VlmeshError, match="have changed"):
        StageWeights(checkpoint, model, range(1))


def test_weights_overwritten_in_the_middle_of_loading_are_refused(folder, other_weights, ir_folder):
    stage, ir_stage = (StageWeights(*open_model(str(path)), range(1)) for path in (folder, ir_folder))
    tower = TensorFiles(Checkpoint.open(str(folder)))
    shutil.copy(other_weights, folder)
    flip_bit(ir_folder / "openvino_model.bin", 0)
    for read in (
        *(partial(one.read_table, EMBEDDING) for one in (stage, ir_stage)),
        lambda: tower.read("model.norm.weight"),
    ):
        with pytest.raises(VlmeshError, match="changed while it was being loaded"):
            read()


@pytest.mark.parametrize("backend", ["torch", "openvino"])
def test_a_loaded_stage_does_not_read_its_files_again(folder, backend, text_reference):
    stages = Stages(folder, [backend], [4])
    (folder / SINGLE_FILE).write_bytes(bytes((folder / SINGLE_FILE).stat().st_size))
    assert largest_error(stages.logits([TOKENS], 8)[0], text_reference.logits(TOKENS)) < 1e-4


def test_a_rank_refuses_a_folder_that_is_not_the_stages_revision(folder, tiny_text, other_weights):
    checkpoint, model = open_model(str(tiny_text))
    shutil.copy(other_weights, folder)
    source = {"model": str(folder), "revision": checkpoint.revision}
    config = BackendConfig(
        model.decoder, range(1), 32, BACKENDS["torch"].precision(Wanted("float32")), 1, ("cpu",) * 2, **source
    )
    with pytest.raises(VlmeshError, match="have changed"):
        Runner("torch", config, StageWeights(checkpoint, model, range(1), 0, 2)).backend.close()


def test_a_grammar_is_not_built_on_a_tokenizer_that_was_replaced(folder):
    grammars = Grammars(*open_model(str(folder)))
    content = json.loads((folder / "tokenizer.json").read_text())
    vocab = content["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    (folder / "tokenizer.json").write_text(json.dumps(content))
    with pytest.raises(VlmeshError, match="tokenizer's files, which have changed"):
        grammars.matcher('start: "a"', [0])


def test_a_parts_checksum_follows_its_values_and_not_the_cut_or_the_rank(folder):
    def checksums(*share):
        return StageWeights(*open_model(str(folder)), *share).checksums(2)

    before = checksums(range(4))
    assert checksums(range(2), 1, 2) | checksums(range(2, 4)) == before
    tiny.edit_tensors(folder, lambda tensors: tensors["model.layers.2.mlp.up_proj.weight"][-1, -1].add_(1))
    assert [part for part, value in checksums(range(4)).items() if value != before[part]] == ["layers.2"]


def test_an_irs_checksum_covers_its_scales(ir_folder):
    checkpoint, model = open_model(str(ir_folder))
    before = StageWeights(checkpoint, model, range(1)).checksums(1)
    scales = checkpoint.ir_tensors["model.layers.0.mlp.up_proj.weight"].scales
    flip_bit(ir_folder / "openvino_model.bin", scales.offset + scales.size - 2)
    after = StageWeights(*open_model(str(ir_folder)), range(1)).checksums(1)
    assert [part for part in before if before[part] != after[part]] == ["layers.0"]


_WITHOUT_ROOM = """
import resource, sys
import numpy as np
from support.stages import Stages
from vlmesh.llm_stage.backends.openvino import spill

spill._SEGMENT_BYTES = 1 << 16
for limit in (0, 200_000):  # no room at all, and room for the first weights
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
    print(Stages(sys.argv[1], ["openvino"], [4]).logits([list(range(20, 40))], 20)[0][19].tolist())
"""


def test_a_tmpdir_without_room_for_the_weights_gives_the_same_logits(tiny_text, text_reference):
    env = os.environ | {"MALLOC_PERTURB_": "165"}  # glibc then overwrites what is freed
    command = [sys.executable, "-c", _WITHOUT_ROOM, tiny_text]
    result = subprocess.run(command, cwd=TESTS, env=env, capture_output=True, text=True, timeout=180)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("TMPDIR cannot hold them") == 2
    logits = [json.loads(line) for line in result.stdout.splitlines()]
    np.testing.assert_allclose(logits, [text_reference.logits(TOKENS)[19]] * 2, atol=1e-4, rtol=0)


@pytest.fixture
def resaved(tmp_path, tiny_text):
    """Saved in shards, then trained and saved as one file."""
    folder = tiny.llama(tmp_path / "resaved", seed=1, max_shard_size="200KB")
    shutil.copy(tiny_text / SINGLE_FILE, folder)
    return folder


def test_one_file_is_loaded_before_the_shards_beside_it(resaved):
    reference = Reference(resaved)
    assert error_against(resaved, reference) < 1e-4
    for shard in resaved.glob("model-*.safetensors"):
        shard.unlink()
    assert error_against(resaved, reference) < 1e-4


def test_on_the_hub_one_file_is_loaded_before_the_shards_beside_it(resaved, hub, text_reference, monkeypatch):
    hub.add("org/resaved", resaved)
    Checkpoint.open("org/resaved")
    with monkeypatch.context() as patch:
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        assert Checkpoint.open("org/resaved").shards() == [SINGLE_FILE]
    assert error_against("org/resaved", text_reference) < 1e-4
    assert [name for name in hub.downloads("org/resaved") if name.endswith(".safetensors")] == [SINGLE_FILE]


@pytest.mark.parametrize("named", ["tuned.safetensors", INDEX_FILE])
def test_the_weights_that_the_config_names_are_loaded(resaved, tmp_path, named):
    shutil.copy(tiny.llama(tmp_path / "tuned", seed=2) / SINGLE_FILE, resaved / "tuned.safetensors")
    tiny.edit_config(resaved, transformers_weights=named)
    assert error_against(resaved, Reference(resaved)) < 1e-4


@pytest.mark.parametrize("named", ["../model.safetensors", "adapter_model.bin", 1])
def test_a_config_that_names_other_files_than_safetensors_beside_it_is_refused(folder, named):
    tiny.edit_config(folder, transformers_weights=named)
    with pytest.raises(VlmeshError, match="transformers_weights must name"):
        StageWeights(*open_model(str(folder)), range(4))


def test_the_hub_is_asked_for_nothing_but_the_model_and_is_not_told_what_is_installed(tiny_text, hub):
    hub.add("org/tiny", tiny_text)
    env = {name: value for name, value in os.environ.items() if "TELEMETRY" not in name and name != "DO_NOT_TRACK"}
    subprocess.run([sys.executable, "-m", "vlmesh", "plan", "org/tiny"], env=env, check=True, capture_output=True)
    assert [request.path for request in hub.requests if "org/tiny" not in request.path] == []
    code = "import vlmesh.models, huggingface_hub.utils as u; print(u.build_hf_headers()['user-agent'])"
    assert "torch" not in subprocess.check_output([sys.executable, "-c", code], env=env, text=True)
