"""A stage of each family on the kernels and graphs, against one in plain torch."""

import numpy as np
import pytest
import torch

from support import families, random_decoders
from support.gpu import ANYWHERE, DEVICE, Tape, intercepting
from support.stages import BLOCK, Stages
from vlmesh.llm_stage.backends.torch.cuda import ops
from vlmesh.llm_stage.backends.torch.cuda.graphs import ROW_COUNTS
from vlmesh.llm_stage.profile import measure_peak
from vlmesh.models import open_model
from vlmesh.v1.membership_pb2 import Workload
from vlmesh.v1.stage_pb2 import Step

pytestmark = [*ANYWHERE, *[pytest.mark.slow] * (DEVICE == "cpu")]

IN_CI = ["qwen3-vl", "qwen3.5", "gemma3", "gemma4-e"]
OTHERS = ["qwen2.5-vl", "qwen3-vl-moe", "qwen3.5-moe", "gemma4-dense", "gemma4-moe", "phi4-mini", "mistral"]
FAMILIES = [*IN_CI, *(pytest.param(name, marks=[pytest.mark.sweep] * (DEVICE == "cpu")) for name in OTHERS)]


@pytest.fixture(scope="module", params=FAMILIES)
def folder(request, tmp_path_factory):
    if request.param in families.FAMILIES:
        return families.save(tmp_path_factory.mktemp("family"), request.param, has_oracle=False)
    return random_decoders.save(tmp_path_factory.mktemp("family"), request.param)


def runner_of(folder, device, dtype="float32"):
    """It has no fall-back."""
    num_layers = open_model(str(folder))[1].decoder.num_layers
    return Stages(folder, ["torch"], [num_layers], dtype, devices=(device,)).runners[0]


def forward(runner, *chunks):
    """A chunk is its sequence, its past, its rows and its guesses. A prompt has an image from its second row on."""
    spec, step, random = runner.config.spec, Step(), np.random.default_rng(0)
    for sequence, past, count, guesses in chunks:
        blocks = [4 * i + sequence for i in range(-(-(past + count) // BLOCK))]
        chunk = step.chunks.add(num_past=past, num_tokens=count, block_ids=blocks, num_guesses=guesses, sampling={})
        chunk.state_in = chunk.state_out = sequence
        if window := spec.sliding_window:
            chunk.window_block_ids.extend(block ^ 1 for block in blocks[max(past + 1 - window, 0) // BLOCK :])
        if count > 2 and not guesses:
            step.images.add(key="image", step_row=len(step.token_ids) + 1, num_rows=count - 1)
            chunk.two_way.add(start=past + 1, length=count - 1)
        step.token_ids.extend(random.integers(0, spec.vocab_size, count))
        step.positions.extend(range(past, past + count))
    image = random.normal(0, 1, (len(step.token_ids), spec.image_row_size)).astype(np.float32)
    return runner.forward(step, runner.embed(step, {"image": image})).copy()


def converse(runner):
    """Its first step is in plain torch, since the interpreter is slow. All but the second fit a graph of 4 rows."""
    decoder = runner.backend
    with torch.inference_mode():
        for cache in decoder._memory.caches.values():
            cache.fill_(torch.nan)  # so nothing that the trials left is read
    fused, decoder.fused = decoder.fused, None
    forward(runner, (0, 0, 62, 0))
    decoder.fused = fused
    steps = (
        [(1, 0, 1, 0), (0, 62, 10, 0)],
        [(0, 72, 2, 1), (1, 1, 1, 0)],
        [(1, 2, 3, 0), (0, 73, 1, 0)],
        [(0, 74, 3, 2)],
    )
    return np.concatenate([forward(runner, *chunks) for chunks in steps])


def count_replays(runner):
    replays, graphs = [], runner.backend.fused.graphs._replays
    graphs |= {room: lambda replay=replay: replays.append(replay()) for room, replay in graphs.items()}
    return replays


@pytest.fixture(scope="module")
def ready(folder):
    runner = runner_of(folder, DEVICE)
    if DEVICE == "cpu":
        runner.backend.use_kernels()
        with torch.inference_mode():
            runner.backend.fused.capture(Tape, [4])
    assert not runner.backend.fallbacks
    return runner


def test_steps_give_the_logits_of_plain_torch(folder, ready):
    replays = count_replays(ready)
    np.testing.assert_allclose(converse(ready), converse(runner_of(folder, "cpu")), atol=1e-4, equal_nan=False)
    assert len(replays) == (3 if DEVICE == "cpu" else 4)


def test_no_step_needs_a_kernel_that_was_not_compiled_at_the_start(ready, monkeypatch):
    """The kernels do not run here, and leave zeros."""
    monkeypatch.setattr(torch.Tensor, "new_empty", torch.Tensor.new_zeros)
    monkeypatch.setattr(ready.backend.fused, "graphs", None)
    at_start, later = set(), set()
    with intercepting(lambda launch: at_start.add(launch.variant)), torch.inference_mode():
        ready.backend.fused.warm_up(ROW_COUNTS)
        forward(ready, (0, 0, 1, 0))  # the head, as in `Runner.allocate`
    with intercepting(lambda launch: later.add(launch.variant)):
        for count in (1, 2, 3, 7, 16, 17, 129, 640):
            forward(ready, (0, 0, count, 0))
            forward(ready, (0, 333, 1, 0), (1, count % 50, count, 0), (2, 31, 4, 3))
    assert later and later <= at_start


@pytest.mark.parametrize("folder", ["qwen3.5"], indirect=True)
@pytest.mark.parametrize("fault", ["a later kind of layer", "the state that is left"])
def test_the_trial_finds_a_fault_in(folder, monkeypatch, fault):
    decoder, attend, recur = runner_of(folder, DEVICE).backend, ops.attention.attend, ops.delta.recur
    if fault == "a later kind of layer":
        monkeypatch.setattr(ops.attention, "attend", lambda queries, *others: attend(-queries, *others))
    else:
        monkeypatch.setattr(ops.delta, "recur", lambda *given: recur(*given[:3], given[3].clone(), *given[4:]))
    decoder.use_kernels()
    assert decoder.fused is None and "is off by" in decoder.fallbacks[0]


def test_the_largest_step_can_be_profiled(folder, monkeypatch):
    runner, workload = runner_of(folder, DEVICE), Workload(max_step_tokens=100, max_num_seqs=5)
    logits, counts = runner.backend.logits, []
    monkeypatch.setattr(
        runner.backend, "logits", lambda b, x: counts.append((len(x), len(b.logit_rows))) or logits(b, x)
    )
    if DEVICE == "cpu":
        monkeypatch.setattr(runner.backend, "peak_bytes", lambda: 1)
    assert measure_peak(runner, workload) and counts == [(100, 69)]
    assert DEVICE == "cpu" or len(runner.backend.fused.graphs._replays) == 2


@pytest.mark.cuda
def test_bfloat16_has_no_fall_back_and_stays_close(folder):
    ours, expected = converse(runner_of(folder, DEVICE, "bfloat16")), converse(runner_of(folder, "cpu"))
    assert np.median([np.corrcoef(*pair)[0, 1] for pair in zip(ours, expected, strict=True)]) > 0.99
