"""Whole stages on the kernels, and the ways back from them. On the CPU a tape stands in for a graph."""

import logging

import numpy as np
import pytest
import torch
import triton

from support import mllama, tiny
from support.gpu import ANYWHERE, DEVICE, Tape
from support.reference import Reference
from support.stages import Stages, largest_error
from vlmesh.llm_stage import precision
from vlmesh.llm_stage.backends.torch import ops as torch_ops
from vlmesh.llm_stage.backends.torch.cuda import logits, ops
from vlmesh.llm_stage.backends.torch.cuda.graphs import CudaRecorder, reason_for_eager
from vlmesh.llm_stage.sampling.sampler import Sampler
from vlmesh.v1.stage_pb2 import Step

pytestmark = ANYWHERE

SEQUENCES = [np.random.default_rng(length).integers(0, tiny.VOCAB_SIZE, length).tolist() for length in (13, 35, 2)]


@pytest.fixture(scope="module")
def one_layer(tmp_path_factory):
    folder = tiny.llama(tmp_path_factory.mktemp("one-layer"), num_hidden_layers=1)
    return folder, Reference(folder)


def error(stages, reference, chunk_size, sequences=SEQUENCES):
    return max(map(largest_error, stages.logits(sequences, chunk_size), map(reference.logits, sequences)))


def on_kernels(folder, num_layers=1):
    stages = Stages(folder, ["torch"], [num_layers], devices=(DEVICE,), may_fall_back=True, enforce_eager=True)
    decoder = stages.runners[0].backend
    if DEVICE == "cpu":
        decoder.use_kernels()
    return stages, decoder


def test_replayed_and_eager_steps_give_the_same_logits(one_layer):
    (stages, decoder), replays = on_kernels(one_layer[0]), []

    def record(*work):
        tape = Tape(*work)
        return lambda: replays.append(tape())

    with torch.inference_mode():
        decoder.fused.capture(record, (16,))
    replays.clear()
    assert error(stages, one_layer[1], 11) < 1e-4  # steps of 24, 13, 11 and 2 rows, of which the last has no graph
    assert len(replays) == 2
    assert error(stages, one_layer[1], 7, SEQUENCES[::2]) < 1e-4  # 9 and 6
    assert len(replays) == 3
    assert not decoder.fallbacks


@pytest.mark.parametrize(("fault", "said"), [("refuses", "not permitted"), ("keeps its step", "is off by")])
def test_a_graph_that_fails_or_is_wrong_gives_way_to_eager_steps(one_layer, caplog, fault, said):
    stages, decoder = on_kernels(one_layer[0])

    def record(work, rehearsal):
        if fault == "refuses":
            raise RuntimeError("operation not permitted when stream is capturing")
        result = (rows := work()).clone()
        return lambda: rows.copy_(result)

    with caplog.at_level(logging.WARNING), torch.inference_mode():
        decoder.fused.capture(record, (2,))
    (fallback,) = decoder.fallbacks
    assert "CUDA graphs" in fallback and said in fallback and fallback in caplog.text
    assert error(stages, one_layer[1], 2, SEQUENCES[2:]) < 1e-4


@pytest.mark.cuda
def test_a_refused_capture_names_its_cause_and_memory_can_still_be_freed():
    device = torch.device("cuda:0")
    torch.cuda.empty_cache()
    with torch.inference_mode(), pytest.raises(RuntimeError, match="not permitted"):
        CudaRecorder(device)(lambda: torch.cuda.current_stream().synchronize(), lambda: None)
    reserved = torch.cuda.memory_reserved()
    torch.empty(1 << 28, device=device)
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= reserved


def test_a_wrong_kernel_gives_way_to_torch(one_layer, monkeypatch):
    attend = ops.attention.attend
    monkeypatch.setattr(ops.attention, "attend", lambda queries, *others: attend(-queries, *others))
    stages, decoder = on_kernels(one_layer[0])
    (fallback,) = decoder.fallbacks
    assert "fused kernels" in fallback and "is off by" in fallback
    assert error(stages, one_layer[1], 33) < 1e-4


@pytest.mark.parametrize("odd_bytes", [2, 4], ids=["torch's alone", "ours too"])
def test_kernels_are_kept_where_a_layer_magnifies_rounding(one_layer, monkeypatch, odd_bytes):
    rotate, narrow = torch_ops.rotate, precision.Precision("float16", "float16", "float16", 2)
    monkeypatch.setattr(precision, "Precision", lambda *others, **more: narrow)  # which a CPU would not get
    monkeypatch.setattr(torch_ops, "rotate", lambda x, *rope: rotate(x, *rope) * (-3 if x.itemsize == odd_bytes else 1))
    assert not on_kernels(one_layer[0])[1].fallbacks


def test_a_wrong_sampler_gives_way_to_the_hosts(one_layer, monkeypatch):
    monkeypatch.setattr(logits.kernel, "pick", lambda rows, *others: rows.argmin(1))
    stages, decoder = on_kernels(one_layer[0])
    (fallback,) = decoder.fallbacks
    assert "sampling" in fallback
    runner, step = stages.runners[0], Step(token_ids=[7], positions=[0])
    step.chunks.add(num_tokens=1, block_ids=[0], sampling={})
    result = Sampler(None).sample(step, runner.logits(step, runner.embed(step, {})))
    assert result.token_ids == [one_layer[1].logits([7])[0].argmax()]


def test_the_trials_also_compile_the_norms_of_cross_attention(tmp_path, monkeypatch):
    norm, widths = ops.rows.norm, set()
    monkeypatch.setattr(ops.rows, "norm", lambda x, *others: widths.add(x.shape[-1]) or norm(x, *others))
    stages, decoder = on_kernels(mllama.checkpoint(tmp_path, num_layers=2, cross_layers=[1]), 2)
    with torch.inference_mode():
        decoder.fused.warm_up([1])
    assert stages.runners[0].config.spec.head_dim in widths and not decoder.fallbacks


def test_options_that_rule_graphs_out(tiny_text):
    def reason(**options):
        return reason_for_eager(Stages(tiny_text, ["torch"], [4], **options).runners[0].config)

    assert reason() == ""
    assert (reason(enforce_eager=True), reason(num_offloaded_layers=3)) == ("--enforce-eager", "offloaded layers")


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_ready_stage_replays_graphs_and_compiles_nothing(tiny_text, text_reference, dtype, monkeypatch):
    stages, compiled, replays = Stages(tiny_text, ["torch"] * 2, [2, 2], dtype, devices=("cuda:0",)), [], []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **call: compiled.append(call["repr"]))
    for runner in stages.runners:
        graphs = runner.backend.fused.graphs._replays
        graphs |= {room: lambda replay=replay: replays.append(replay()) for room, replay in graphs.items()}
    sequences = [*SEQUENCES, list(range(400)) * 2]
    for chunk_size in (1, 3, 20, 700):
        for ours, tokens in zip(stages.logits(sequences, chunk_size), sequences, strict=True):
            expected = text_reference.logits(tokens)
            if dtype == "float32":
                assert largest_error(ours, expected) < 1e-4
            assert min(np.corrcoef(row, expected[position])[0, 1] for position, row in ours.items()) > 0.99
    assert len(replays) == 2 * (800 + 267 + 40 + 1)
    assert not compiled
