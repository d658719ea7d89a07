"""Ranks and offloading. Each runs on the CPU, and again on a GPU where there is one."""

import contextlib

import numpy as np
import pytest
import torch

from support import tiny
from support.reference import Reference
from support.stages import Stages, largest_error
from vlmesh.common.devices import visible_gpus
from vlmesh.v1.stage_pb2 import Step

DEVICES = ["cpu", pytest.param("cuda:0", marks=pytest.mark.cuda)]
TOKENS = np.random.default_rng(0).integers(0, tiny.VOCAB_SIZE, 90).tolist()


def run_pooled(runner, tokens, num_pooled):
    step = Step(token_ids=tokens, positions=range(len(tokens)))
    step.chunks.add(num_tokens=len(tokens), block_ids=[0], num_pooled=num_pooled)
    runner.forward(step, runner.embed(step, {}))


@pytest.mark.parametrize("devices", [("cpu",) * 4, pytest.param(("cuda:0", "cuda:1"), marks=pytest.mark.cuda)])
def test_ranks_with_biases_shared_kv_heads_and_uneven_slices(devices, tmp_path):
    if "cuda:1" in devices and len(visible_gpus()) < 2:
        pytest.skip("needs two GPUs")
    tiny.llama(tmp_path, attention_bias=True, mlp_bias=True, vocab_size=tiny.VOCAB_SIZE + 1, intermediate_size=127)
    with contextlib.closing(Stages(tmp_path, ["torch"], [4], devices=devices)) as stages:
        (ours,) = stages.logits([TOKENS], 17)
        run_pooled(stages.runners[0], TOKENS[:9], 4)
        states = stages.runners[0].backend.final_states()
    reference = Reference(tmp_path)
    assert largest_error(ours, reference.logits(TOKENS)) < 1e-4
    with torch.inference_mode():
        expected = reference.model.model(torch.tensor([TOKENS[:9]])).last_hidden_state[0, -4:]
    np.testing.assert_allclose(states, expected, atol=1e-4)


def test_an_observer_sees_the_parts_of_each_layer_in_order(tiny_text, text_reference):
    runner, parts = Stages(tiny_text, ["torch"], [4]).runners[0], {}
    runner.backend.observer = lambda layer, name, values: parts.setdefault(layer, {}).update({name: values})
    run_pooled(runner, TOKENS[:9], 0)
    order = "attention_norm q k v q_rope k_rope attended attention mlp_norm mlp output"
    assert {layer: " ".join(seen) for layer, seen in parts.items()} == dict.fromkeys(range(4), order)
    with torch.inference_mode():
        inputs = text_reference.model(torch.tensor([TOKENS[:9]]), output_hidden_states=True).hidden_states
    np.testing.assert_allclose(parts[1]["output"], inputs[2][0], atol=1e-4)
    np.testing.assert_allclose(parts[1]["attention"] + parts[1]["mlp"], (inputs[2] - inputs[1])[0], atol=1e-4)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("num_offloaded", [0, 3, 4])
def test_offloaded_layers_give_the_same_logits(device, num_offloaded, tiny_text, text_reference):
    stages = Stages(tiny_text, ["torch"], [4], devices=(device,), num_offloaded_layers=num_offloaded)
    (ours,) = stages.logits([TOKENS], 17)
    assert largest_error(ours, text_reference.logits(TOKENS)) < 1e-4


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_narrow_arithmetic_on_a_gpu_stays_close(dtype, tiny_text, text_reference):
    (ours,) = Stages(tiny_text, ["torch"] * 2, [2, 2], dtype, devices=("cuda:0",)).logits([TOKENS], 7)
    expected = text_reference.logits(TOKENS)
    assert min(np.corrcoef(row, expected[position])[0, 1] for position, row in ours.items()) > 0.99
