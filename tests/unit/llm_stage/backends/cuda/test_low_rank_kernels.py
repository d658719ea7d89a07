"""LoRA adapters on the kernels and graphs."""

import numpy as np
import pytest
import torch
import triton

from support import tiny
from support.adapters import random_adapter
from support.gpu import ANYWHERE, DEVICE, DTYPES, TOLERANCES, Tape, launches
from support.stages import Stages, largest_error
from vlmesh.llm_stage.backends.torch.cuda.adapter_tiles import TiledAdapters, adapter_tiles, most_tiles
from vlmesh.llm_stage.backends.torch.cuda.kernels import low_rank
from vlmesh.llm_stage.backends.torch.low_ranks import join_terms

pytestmark = ANYWHERE

SEQUENCES = [np.random.default_rng(length).integers(0, tiny.VOCAB_SIZE, length).tolist() for length in (5, 2, 4)]
NAMES = ["b", "", "a"]
slow_on_a_cpu = pytest.mark.slow if DEVICE == "cpu" else pytest.mark.cuda


class Factors(dict):
    read = dict.__getitem__


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("width", "heights"), [(1100, {"q": 130, "k": 7}), (160, {"q": 48, "k": 16})])
@launches("low_rank._shrink", "low_rank._expand")
def test_each_row_gains_the_terms_of_its_adapter(dtype, width, heights):
    random, device, kind = np.random.default_rng(0), torch.device(DEVICE), getattr(torch, dtype)

    def normal(*shape):
        return random.normal(0, shape[1] ** -0.5, shape).astype(np.float32)

    adapters = [
        Factors({name: (normal(rank, width), normal(heights[name], rank)) for name, rank in ranks.items()})
        for ranks in ({"q": 3, "k": 19}, {"q": 64}, {"k": 16})
    ]
    chosen = random.permutation([0] * 2 + [2] * 17 + [-1] * 2).astype(np.int32)
    x, expected = normal(len(chosen), width) * width**0.5, normal(len(chosen), sum(heights.values()))
    result, rows = (torch.tensor(array).to(device, kind) for array in (expected, x))
    for row in np.flatnonzero(chosen >= 0):
        for name, (a, b) in adapters[chosen[row]].items():
            expected[row, heights["q"] * (name == "k") :][: len(b)] += b @ (a @ x[row])
    padded = torch.tensor(np.pad(adapter_tiles(chosen), ((0, 1), (0, 0))), device=device)
    TiledAdapters(chosen, device, padded).add(result, rows, join_terms(adapters, [*heights.items()], device, kind))
    np.testing.assert_allclose(result.float().cpu(), expected, rtol=TOLERANCES[dtype], atol=TOLERANCES[dtype])


def test_a_graph_has_room_for_the_worst_mixture():
    for num_rows, num_adapters in np.ndindex(70, 6):
        worst = np.minimum(np.arange(num_rows), num_adapters - 1)
        assert len(adapter_tiles(worst)) == most_tiles(num_rows, num_adapters)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """The first of its two layers has no adapter."""
    base, folder = tiny.llama(tmp_path_factory.mktemp("base"), num_hidden_layers=2), tmp_path_factory.mktemp("adapters")
    modules = {
        "a": str(random_adapter(folder / "a", base, 1, only=r"layers\.1\.|lm_head", head=True)),
        "b": str(random_adapter(folder / "b", base, 2, rank=9, only=r"layers\.1\..*(v|down)_proj")),
    }
    return lambda device, dtype="float32", **more: Stages(
        base, ["torch"], [2], dtype, devices=(device,), lora_modules=modules, **more
    )


@slow_on_a_cpu
def test_a_graph_gives_each_step_its_own_adapters(served):
    stages, replays = served(DEVICE, enforce_eager=True), []
    decoder = stages.runners[0].backend
    if DEVICE == "cpu":
        decoder.use_kernels()

    def record(*work):
        tape = Tape(*work)
        return lambda: replays.append(tape())

    with torch.inference_mode():
        decoder.fused.capture(record, (4,))
    replays.clear()
    for sequences, names in ((SEQUENCES, NAMES), (SEQUENCES[1:2] * 2, None)):  # steps of 6, 4 and 1 rows, then of 4
        ours, expected = (each.logits(sequences, 2, adapters=names) for each in (stages, served("cpu")))
        assert max(map(largest_error, ours, expected)) < 1e-4
    assert len(replays) == 2 and not decoder.fallbacks


@slow_on_a_cpu
def test_the_trial_finds_terms_that_are_left_out(served, monkeypatch):
    monkeypatch.setattr(low_rank, "add_terms", lambda *given: None)
    decoder = served(DEVICE, may_fall_back=True).runners[0].backend
    decoder.use_kernels()
    assert decoder.fused is None and "is off by" in decoder.fallbacks[0]


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_ready_stage_has_no_fall_back_and_compiles_nothing(served, dtype, monkeypatch):
    stages, compiled = served("cuda:0", dtype), []
    assert stages.runners[0].backend.fused.graphs and not stages.runners[0].backend.fallbacks
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **call: compiled.append(call["repr"]))
    sequences = [tokens * 60 for tokens in SEQUENCES]
    for chunk_size in (3, 20, 300):
        results = (each.logits(sequences, chunk_size, adapters=NAMES) for each in (stages, served("cpu")))
        for ours, expected in zip(*results, strict=True):
            assert dtype != "float32" or largest_error(ours, expected) < 1e-4
            assert min(np.corrcoef(row, expected[position])[0, 1] for position, row in ours.items()) > 0.99
    assert not compiled
