"""The native back end, with each instruction set that this CPU has."""

import dataclasses
import functools
import os
import threading
import time

import numpy as np
import psutil
import pytest

from vlmesh import kernels
from vlmesh.common.errors import BadInputError, VlmeshError
from vlmesh.llm_stage.backends import load_backend
from vlmesh.llm_stage.backends.base import BackendConfig, Batch
from vlmesh.llm_stage.backends.native.backend import NativeBackend
from vlmesh.llm_stage.backends.torch.decoder import Decoder
from vlmesh.llm_stage.precision import Precision
from vlmesh.llm_stage.rope import Rope
from vlmesh.models.spec import DecoderSpec, Override, RopeSpec
from vlmesh.planning.pools import Pools

pytestmark = pytest.mark.skipif(bool(kernels.unavailable()), reason=kernels.unavailable())

BLOCK, NUM_BLOCKS = 32, 64
EXACT = Precision("float32", "float32", "float32", 4)
STORED = Precision(None, "float32", "int16", 4)
BFLOAT16 = Precision("bfloat16", "float32", "int16", 2)
INT8 = Precision(None, "float32", "int16", 1, "int8")
INT4 = Precision(None, "float32", "int16", 0.5, "int4")
LLAMA = DecoderSpec(2, 128, 192, 6, 2, 64, 320, 4096, 1e-5, RopeSpec(10000.0))
ODD = {"hidden_size": 75, "mlp_size": 131, "vocab_size": 101}
BIASES = {"qkv_bias": True, "out_bias": True, "mlp_bias": True}
SPECS = {
    "llama": LLAMA,
    "layer norm": dataclasses.replace(
        LLAMA,
        norm="layer",
        gated=False,
        activation="gelu_tanh",
        num_heads=7,
        num_kv_heads=1,
        head_dim=10,
        **ODD | BIASES,
    ),
    "qk norm": dataclasses.replace(LLAMA, qk_norm=True, activation="gelu", num_heads=2, head_dim=118, **ODD),
}


class RandomWeights:
    """Stands in for a checkpoint, since no family has every combination that a spec allows."""

    def __init__(self, spec):
        random, self._tensors = np.random.default_rng(0), {}
        for name, shape in spec.tensors(range(spec.num_layers)):
            values = random.standard_normal(shape, np.float32)
            is_matrix = len(shape) == 2
            self._tensors[name] = values / shape[1] ** 0.5 if is_matrix else 0.3 * values + name.endswith("weight")

    def __contains__(self, name):
        return name in self._tensors

    def shape(self, name):
        return self._tensors[name].shape

    def is_quantised(self, name):
        return False

    def read(self, *names):
        return np.concatenate([self._tensors[name] for name in names])

    def read_rows(self, name, rows):
        return self._tensors[name][rows.start : rows.stop]


@pytest.fixture(params=kernels.instruction_sets())
def instruction_set(request, monkeypatch):
    monkeypatch.setenv(kernels.VARIABLE, request.param)


def load(spec, precision=INT8, num_threads=2, layers=None):
    config = BackendConfig(spec, layers or range(spec.num_layers), BLOCK, precision, num_threads)
    backend = (Decoder if precision is EXACT else NativeBackend)(config, RandomWeights(spec))
    backend.allocate(Pools(NUM_BLOCKS, NUM_BLOCKS))
    return backend


def inputs(spec, *lengths):
    return [np.random.default_rng(length).standard_normal((length, spec.hidden_size), np.float32) for length in lengths]


def batch_of(spec, chunks):
    """From each chunk's positions and blocks. It asks for the logits of all rows."""
    positions = np.concatenate([np.array(rows) for rows, _ in chunks])
    tables = [blocks[: -(-rows.stop // BLOCK)] for rows, blocks in chunks]
    return Batch(
        *Rope(spec)(positions),
        num_past=np.int32([rows.start for rows, _ in chunks]),
        row_starts=np.cumsum([0, *(len(rows) for rows, _ in chunks)], dtype=np.int32),
        block_ids=np.concatenate(tables, dtype=np.int32),
        block_starts=np.cumsum([0, *map(len, tables)], dtype=np.int32),
        logit_rows=np.arange(len(positions), dtype=np.int32),
    )


def logits(spec, stages, sequences, chunk_size=4096):
    """Runs the sequences together on scattered blocks, and gives each one's logits at every position."""
    free = np.random.default_rng(chunk_size).permutation(NUM_BLOCKS).tolist()
    tables = [[free.pop() for _ in range(0, len(rows), BLOCK)] for rows in sequences]
    results = [[] for _ in sequences]
    for start in range(0, max(map(len, sequences)), chunk_size):
        running = [i for i, rows in enumerate(sequences) if start < len(rows)]
        batch = batch_of(spec, [(range(len(sequences[i]))[start : start + chunk_size], tables[i]) for i in running])
        hidden = np.concatenate([sequences[i][start : start + chunk_size] for i in running])
        for stage in stages:
            hidden = stage.forward(batch, hidden).copy()
        for i, rows in zip(running, np.split(hidden, batch.row_starts[1:-1]), strict=True):
            results[i].append(rows)
    return [np.concatenate(parts) for parts in results]


@functools.cache
def expected_logits(spec, *lengths):
    return np.concatenate(logits(spec, [load(spec, EXACT)], inputs(spec, *lengths)))


def errors(ours, expected):
    return np.linalg.norm(ours - expected, axis=1) / np.linalg.norm(expected, axis=1)


# A product is off by 1 to 1.4% at int8 and by 9% at int4 (test_kernels.py). Those of two layers and the head add up,
# as independent errors do, to between two and three times as much, and the worst of 600 rows has twice that.
# bfloat16 rounds a weight by 0.16%, and on some CPUs the rows too. As stored, only attention rounds.
@pytest.mark.parametrize(
    ("precision", "typical"),
    [(STORED, 5e-4), (BFLOAT16, 0.007), (INT8, 0.035), (INT4, 0.25)],
    ids=["32", "16", "8", "4"],
)
@pytest.mark.parametrize("name", SPECS)
def test_logits_are_those_of_torch_but_for_rounding(instruction_set, name, precision, typical):
    spec, lengths = SPECS[name], (530, 1, 70)
    ours = np.concatenate(logits(spec, [load(spec, precision)], inputs(spec, *lengths)))
    off = errors(ours, expected_logits(spec, *lengths))
    assert off.mean() < typical
    assert off.max() < 2 * typical


@pytest.mark.parametrize("precision", [BFLOAT16, INT8, INT4], ids=["16", "8", "4"])
@pytest.mark.parametrize("name", SPECS)
def test_a_row_does_not_depend_on_chunks_neighbours_threads_or_stages(instruction_set, name, precision):
    spec = SPECS[name]
    sequence, *others = inputs(spec, 530, 45, 3)
    (whole,) = logits(spec, [load(spec, precision, num_threads=1)], [sequence])
    stages = [load(spec, precision, num_threads=2 + first, layers=range(first, first + 1)) for first in (0, 1)]
    assert np.array_equal(logits(spec, stages, [others[0], sequence, others[1]], chunk_size=37)[1], whole)
    batch = batch_of(spec, [(range(519), np.arange(17))])
    backend = load(spec, precision)
    backend.forward(batch, sequence[:519])
    for rows in (range(519, 520), range(520, 521), range(521, 525)):
        batch = batch_of(spec, [(rows, np.arange(17))])
        assert np.array_equal(backend.forward(batch, sequence[rows]), whole[rows])


def test_two_way_images_shared_keys_and_side_rows_together(instruction_set):
    """The image is longer than a slice, and few rows go through the layers that share keys and values."""
    overrides = (Override((0, 2), window=50, two_way_images=True), Override((2,), kv_from=0), Override((3,), kv_from=1))
    forms = {"norm_places": "after", "qk_norm": True, "norm_spans_heads": True, "branch_scale": 0.5, "logit_scale": 2}
    spec = dataclasses.replace(LLAMA, num_layers=4, overrides=overrides, num_image_residuals=3, **forms)
    (hidden,), ends = inputs(spec, 400), np.arange(1, 401, dtype=np.int32)
    ends[30:330] = 330
    batch = dataclasses.replace(
        batch_of(spec, [(range(400), np.arange(13))]),
        window_block_ids=np.arange(20, 33, dtype=np.int32),
        visible_ends=ends,
        side=np.hstack([hidden[::-1], np.roll(hidden, 1), np.roll(hidden, 1, 0)]),
        logit_rows=np.int32([3, 31, 32, 35, 200, 329, 330, 399]),
    )
    assert errors(load(spec, STORED).forward(batch, hidden), load(spec, EXACT).forward(batch, hidden)).max() < 1e-3


def test_what_a_block_held_before_does_not_matter(instruction_set):
    spec = SPECS["layer norm"]
    backend, sequences = load(spec), inputs(spec, 41)
    clean = logits(spec, [backend], sequences)
    logits(spec, [backend], [np.full((NUM_BLOCKS * BLOCK, spec.hidden_size), np.nan, np.float32)])
    assert np.array_equal(logits(spec, [backend], sequences), clean)


def test_logits_and_states_of_chosen_rows():
    spec = SPECS["layer norm"]
    backend, exact, (hidden,) = load(spec), load(spec, EXACT), inputs(spec, 9)
    batch = batch_of(spec, [(range(9), [5])])
    everything = backend.forward(batch, hidden).copy()
    for rows in ([], [2, 3, 8]):
        chosen = dataclasses.replace(batch, logit_rows=np.int32(rows), state_rows=np.int32([0, 8]))
        assert np.array_equal(backend.forward(chosen, hidden), everything[rows])
    exact.forward(chosen, hidden)
    assert errors(backend.final_states(), exact.final_states()).max() < 0.035


@pytest.mark.parametrize(
    "change",
    [
        {"block_ids": [NUM_BLOCKS]},
        {"block_ids": [-1]},
        {"num_past": [30]},
        {"num_past": [0, 0]},
        {"row_starts": [0, 4]},
        {"block_starts": [0, 2]},
        {"logit_rows": [3]},
        {"state_rows": [-1]},
    ],
    ids=str,
)
def test_a_step_that_points_outside_its_memory_is_refused(change):
    batch = dataclasses.replace(batch_of(LLAMA, [(range(3), [0])]), **{k: np.int32(v) for k, v in change.items()})
    with pytest.raises(BadInputError):
        load(LLAMA).forward(batch, *inputs(LLAMA, 3))


def test_cross_attention_is_refused():
    with pytest.raises(VlmeshError, match="--backend torch"):
        load_backend(
            "native", BackendConfig(dataclasses.replace(LLAMA, cross_layers=(1,)), range(2), BLOCK, INT8, 1), {}
        )


def test_an_untouched_pool_costs_no_memory():
    backend, before = load(LLAMA), psutil.Process().memory_info().rss
    backend.allocate(Pools((1 << 30) // backend.unit_bytes.blocks))
    logits(LLAMA, [backend], inputs(LLAMA, 40))
    assert psutil.Process().memory_info().rss - before < 32 << 20


def test_workers_sleep_between_steps_and_end_with_the_back_end():
    def threads():
        return {int(name) for name in os.listdir("/proc/self/task")} - {t.native_id for t in threading.enumerate()}

    def wait_until(condition):
        deadline = time.monotonic() + 30
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.01)

    before = threads()
    backend = load(LLAMA, num_threads=3)
    workers = threads() - before
    assert len(workers) == 2
    logits(LLAMA, [backend], inputs(LLAMA, 40))
    wait_until(lambda: all(psutil.Process(worker).status() == psutil.STATUS_SLEEPING for worker in workers))
    del backend
    wait_until(lambda: not workers & threads())
