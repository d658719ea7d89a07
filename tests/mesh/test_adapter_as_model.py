"""A mesh whose model is an adapter that changes the decoder and the tower."""

import shutil

import pytest

from support import tiny
from support.adapters import CONFIG, trained_adapter
from support.hub import MockHub
from support.mesh import serve, token_ids, vlmesh
from support.pictures import noise, user
from vlmesh import LLM, SamplingParams

pytestmark = pytest.mark.slow
CHAT = [user(noise(96, 64), "what is in this")]


@pytest.fixture
def trained(tmp_path, tiny_vlm, vlm_reference):
    """Its folder, and the answer of peft's merged model, which the tower's pairs matter to."""
    oracle = trained_adapter(tmp_path / "adapter", tiny_vlm, num_steps=0, init_lora_weights=False)
    answer = oracle.answer(CHAT).token_ids
    oracle.model.model.vision_model = vlm_reference.model.model.vision_model
    assert oracle.answer(CHAT).token_ids != answer != vlm_reference.chat(CHAT)
    return tmp_path / "adapter", answer


def test_from_the_hub_on_two_stages(trained, tmp_path, tiny_vlm):
    folder, answer = trained
    tiny.edit_config(folder, CONFIG, base_model_name_or_path="org/base")
    with MockHub() as hub:
        hub.add("org/base", tiny_vlm)
        hub.add("org/tuned", folder)
        env = hub.environment(tmp_path / "cache")
        assert vlmesh("plan", "org/tuned", env=env).returncode == 0
        assert "model.safetensors" not in hub.downloads("org/base")
        with serve("org/tuned", "--dtype float32 --pipeline-parallel-size 2", env) as api:
            assert token_ids(api.chat(CHAT, model="org/tuned")) == answer


@pytest.mark.sweep
def test_beside_its_base_on_tensor_ranks_from_python(trained, tiny_vlm):
    folder, answer = trained
    shutil.copytree(tiny_vlm, folder, dirs_exist_ok=True)
    with LLM(folder, dtype="float32", pipeline_parallel_size=1, tensor_parallel_size=2) as llm:
        (output,) = llm.chat(CHAT, SamplingParams(temperature=0, max_tokens=8, ignore_eos=True))
    assert list(output.outputs[0].token_ids) == answer
