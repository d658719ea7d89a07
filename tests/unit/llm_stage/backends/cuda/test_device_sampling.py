"""The device's sampler against the host's."""

import numpy as np
import pytest
import torch

from support.gpu import ANYWHERE, DEVICE, launches
from vlmesh.llm_stage.backends.torch.cuda.logits import DeviceLogits
from vlmesh.llm_stage.sampling.logits import HostLogits, Pick, Score
from vlmesh.llm_stage.sampling.rules import RuleState
from vlmesh.v1.sequence_pb2 import Sampling
from vlmesh.v1.stage_pb2 import History

pytestmark = ANYWHERE

VOCAB_SIZE, NUM_ROWS = (9000, 4) if DEVICE == "cpu" else (151936, 64)
SAMPLINGS = [
    {"temperature": 0},
    {"temperature": 1},
    {"temperature": 0.7, "top_k": 20, "top_p": 0.8},
    {"temperature": 0.6, "top_p": 0.9},
    {"temperature": 2, "top_p": 0.05},
    {"temperature": 5, "top_k": 3},
    {"temperature": 5, "top_k": 2, "top_p": 0.55},
    {"temperature": 50, "top_k": 1500},
    {"temperature": 1, "top_k": 10**6, "min_p": 0.2},
    {"temperature": 1, "top_k": 50, "typical_p": 0.4},
    {"temperature": 1e-30, "top_p": 1e-9},
]


def both(rows, dtype=torch.float32):
    tensor = torch.from_numpy(rows).to(dtype)
    return DeviceLogits(tensor.to(DEVICE)), HostLogits(tensor.float().numpy())


def random_rows():
    return np.random.default_rng(0).normal(0, 2.5, (NUM_ROWS, VOCAB_SIZE))


@launches("gumbel._pick")
@pytest.mark.parametrize("ties", [False, True])
def test_it_picks_the_hosts_tokens(ties):
    ours, hosts = both(random_rows().round() if ties else random_rows(), torch.float16 if ties else torch.float32)
    picks = [
        Pick(row, Sampling(**sampling, seed=2**64 - 1 - row * 2**57 - number), 1000 * row + number)
        for number, sampling in enumerate(SAMPLINGS)
        for row in range(NUM_ROWS)
    ]
    expected = hosts.pick(picks)
    assert ours.pick(picks) == expected
    assert len(set(expected)) > 3 * NUM_ROWS


def test_rules_change_its_logits_as_the_hosts():
    rows = random_rows()
    ours, hosts = both(rows)
    picks = [Pick(0, Sampling(), 0)]
    for row in range(NUM_ROWS):
        best = np.argsort(-rows[row])[:40].tolist()
        rules = [
            {"repetition_penalty": 3},
            {"frequency_penalty": 2, "presence_penalty": 2},
            {"logit_bias": {best[30]: 20}},
            {},
        ][row % 4]
        edits = RuleState(History(rules=rules, prompt_ids=best[:9], output_ids=best[:2] * 2), VOCAB_SIZE, None).edits()
        picks.append(Pick(row, Sampling(), 0, edits if rules else edits._replace(allowed=rows[row] < 1)))
    expected = hosts.pick(picks)
    assert ours.pick(picks) == expected
    assert (expected[1:] != rows.argmax(1)).all()
    assert ours.pick([Pick(1, Sampling(), 0)]) == [rows[1].argmax()]


def test_logprobs_are_the_hosts():
    ours, hosts = both(random_rows())
    scores = [Score(3, 17, 5), Score(0, VOCAB_SIZE - 1, 0), Score(3, 0, 20)]
    for got, due in zip(ours.select([0, 1, 1, 3]).logprobs(scores), hosts.logprobs(scores), strict=True):
        assert got.top_ids == due.top_ids
        assert [got.logprob, *got.top_logprobs] == pytest.approx([due.logprob, *due.top_logprobs], abs=1e-4)
    with pytest.raises(IndexError):
        ours.logprobs([Score(0, VOCAB_SIZE, 0)])


@pytest.mark.parametrize("fault", [np.nan, np.inf])
def test_logits_that_are_not_finite_are_an_error(fault):
    rows = random_rows()
    rows[1, -1] = fault
    ours, _ = both(rows)
    with pytest.raises(FloatingPointError):
        ours.pick([Pick(1, Sampling(temperature=1, top_p=0.5, top_k=3), 0)])
    with pytest.raises(FloatingPointError):
        ours.logprobs([Score(1, 0, 0)])
