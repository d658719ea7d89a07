"""A stage that computes the next step before it is asked gives the answers of one that does not."""

import random

import pytest

from support import random_decoders
from support.adapters import random_adapter
from support.stages import BLOCK, Stages
from vlmesh.llm_stage.look_ahead import LookAhead
from vlmesh.llm_stage.sampling.logits import Score
from vlmesh.llm_stage.sampling.sampler import Sampler
from vlmesh.planning.pools import Pools
from vlmesh.v1.stage_pb2 import Step, StepResult

NUM_BLOCKS = 40


def converse(runner, seed, disturbance):
    """Streams that now and then sit a step out, get another token than was picked, or give their blocks away."""
    choices, ahead, sampler = random.Random(seed), LookAhead(runner), Sampler(None)
    spec, free, log, num_hits = runner.config.spec, list(range(NUM_BLOCKS)), [], 0

    def new():
        return {
            "tokens": [choices.randrange(400) for _ in range(choices.choice([25, 25, 31]))],
            "past": 0,
            "blocks": [],
        }

    streams = [new() for _ in range(3)]
    for _ in range(50):
        if choices.random() < disturbance:
            free += streams.pop(0)["blocks"]
            streams.append(new())
        if choices.random() < disturbance:
            streams[0]["tokens"][-1] = 5
        step, taking = Step(), choices.sample(streams, 2 if choices.random() < disturbance else 3)
        for stream in taking:
            tokens, past, blocks = stream.values()
            blocks += [free.pop() for _ in range(-(-len(tokens) // BLOCK) - len(blocks))]
            sampling = {"temperature": 1, "seed": tokens[0], "top_logprobs": 0}
            chunk = step.chunks.add(num_past=past, num_tokens=len(tokens) - past, sampling=sampling)
            chunk.block_ids.extend(blocks * spec.keeps_all_tokens)
            if window := spec.sliding_window:
                chunk.window_block_ids.extend(block ^ 1 for block in blocks[max(past + 1 - window, 0) // BLOCK :])
            step.token_ids.extend(tokens[past:])
            step.positions.extend(range(past, len(tokens)))
        num_hits += bool(logits := ahead.take(step))
        forecast = ahead.prepare(step)
        result = sampler.sample(step, logits or runner.logits(step, runner.embed(step, {})))
        if forecast:
            ahead.start(forecast, result)
        for stream, token_id, details in zip(taking, result.token_ids, result.chunks, strict=True):
            stream["past"] = len(stream["tokens"])
            stream["tokens"].append(token_id)
            log += [token_id, details.logprobs[0].logprob]
    return log, num_hits


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("name", ["llama", "mistral", "gemma4-e"])
def test_answers_stay_the_same(tiny_text, tmp_path, name, device):
    kinds = {"layer_types": ["sliding_attention", "full_attention"] * 2} if name == "gemma4-e" else {}
    folder = tiny_text if name == "llama" else random_decoders.save(tmp_path, name, num_hidden_layers=4, **kinds)
    (plain,) = Stages(folder, ["torch"], [4], num_blocks=NUM_BLOCKS).runners
    (eager,) = Stages(folder, ["torch"], [4], num_blocks=NUM_BLOCKS, devices=(device,)).runners
    if device == "cpu":
        eager.num_spare_blocks = 3
        eager.allocate(Pools(NUM_BLOCKS, NUM_BLOCKS))
    for disturbance, hits in ((0, [49]), (0.06, range(20, 49)), (0.5, range(3))):
        (expected, no_hits), (ours, num_hits) = (converse(runner, 1, disturbance) for runner in (plain, eager))
        assert ours == pytest.approx(expected, abs=1e-4)
        assert num_hits in hits and not no_hits


def test_only_the_very_step_that_was_forecast_gets_its_logits(tiny_text):
    (runner,) = Stages(tiny_text, ["torch"], [4], num_blocks=NUM_BLOCKS).runners
    runner.num_spare_blocks = 1
    runner.allocate(Pools(NUM_BLOCKS))
    prompt = Step(token_ids=[1] * BLOCK, positions=range(BLOCK))
    prompt.chunks.add(num_tokens=BLOCK, block_ids=[3], sampling={})
    runner.logits(prompt, runner.embed(prompt, {}))

    def is_taken(chunk=None, **step):
        ahead = LookAhead(runner)
        ahead.start(ahead.prepare(prompt), StepResult(token_ids=[7]))
        chunk = {"num_past": BLOCK, "num_tokens": 1, "block_ids": [3, 4], "sampling": {}} | (chunk or {})
        return ahead.take(Step(**{"chunks": [chunk], "token_ids": [7], "positions": [BLOCK]} | step)) is not None

    assert is_taken()
    for step in ({"token_ids": [8]}, {"positions": [5]}, {"images": [{"key": "a", "num_rows": 1}]}):
        assert not is_taken(**step), step
    for blocks in ([2, 4], [3], [3, NUM_BLOCKS]):
        assert not is_taken({"block_ids": blocks}), blocks
    for chunk in (
        {"num_past": BLOCK - 1, "block_ids": [3]},
        {"sampling": None},
        {"scored_ids": [1]},
        {"num_pooled": 1},
        {"adapter": "other"},
    ):
        assert not is_taken(chunk), chunk


def test_the_forecast_keeps_each_streams_adapter(tiny_text, tmp_path):
    (runner,) = Stages(tiny_text, ["torch"], [4], lora_modules={"a": str(random_adapter(tmp_path, tiny_text))}).runners
    runner.num_spare_blocks, ahead = 1, LookAhead(runner)

    def step_at(position):
        chunk = {"num_past": position, "num_tokens": 1, "sampling": {}}
        chunks = [chunk | {"block_ids": [0]}, chunk | {"block_ids": [1], "adapter": "a"}]
        return Step(chunks=chunks, token_ids=[7, 7], positions=[position] * 2)

    first, second = step_at(0), step_at(1)
    runner.logits(first, runner.embed(first, {}))
    ahead.start(ahead.prepare(first), StepResult(token_ids=[7, 7]))
    scores = [Score(row, 3, 0) for row in range(2)]
    bare, adapted = ahead.take(second).logprobs(scores)
    assert [bare, adapted] == runner.logits(second, runner.embed(second, {})).logprobs(scores) and bare != adapted
