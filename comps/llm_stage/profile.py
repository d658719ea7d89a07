"""Measures the memory that a stage needs beside its KV pool, by running the largest step that it can be given."""

import contextlib

import numpy as np

from ..planning.footprint import most_logit_rows, most_rows
from ..planning.pools import Pools
from ..v1 import stage_pb2 as pb
from ..v1.membership_pb2 import Workload
from ..v1.sequence_pb2 import Sampling
from .batches import trial_chunk
from .runner import Runner
from .sampling.logits import Pick, Score
from .sampling.rules import Edits


def measure_peak(runner: Runner, workload: Workload) -> int | None:
    """None if the back end cannot tell, or if a step's size also depends on images. It voids the pool."""
    spec, num_rows = runner.config.spec, most_rows(workload)
    if runner.backend.peak_bytes() is None or spec.cross_layers:
        return None
    num_sampled = most_logit_rows(workload)
    runner.allocate(Pools(1, 1, 1), to_profile=True)
    step = pb.Step(token_ids=[0] * num_rows, positions=[0] * num_rows)
    if spec.is_recurrent:  # a chunk for each row of logits would need a state for each, which the pool will hold
        step.chunks.append(trial_chunk(runner.config, num_rows))
        step.chunks[0].num_guesses = num_sampled - 1
    else:
        lengths = [num_rows - num_sampled + 1] + [1] * (num_sampled - 1)
        step.chunks.extend(trial_chunk(runner.config, length) for length in lengths)
    hidden = np.ones((num_rows, runner.row_size), np.float32)
    if not runner.config.has_head:
        runner.forward(step, hidden)
        return runner.backend.peak_bytes()
    logits, edits = runner.logits(step, hidden), Edits.for_trial(spec.vocab_size)
    rows = range(num_sampled)[::-1]  # out of order, they are copied
    with contextlib.suppress(FloatingPointError):  # the rows are not those of any text
        logits.pick([Pick(row, Sampling(top_k=1), 0, edits) for row in rows])
        logits.logprobs([Score(row, 0, 1) for row in rows])
    return runner.backend.peak_bytes()
