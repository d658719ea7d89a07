"""The feed's way to the sequences, with readers whose CPU time the test decides."""

import asyncio
from types import SimpleNamespace

import pytest

from vlmesh.gateway.errors import ApiError
from vlmesh.gateway.mesh import inboxes as module
from vlmesh.v1.scheduler_pb2 import FINISH_REASON_IMAGE_LOST, FINISH_REASON_STOP, GenerateResponse


def response(index, *token_ids, tag=1, **fields):
    logprobs = [{"logprob": -token_id} for token_id in token_ids]
    return GenerateResponse(tag=tag, index=index, token_ids=token_ids, logprobs=logprobs, **fields)


@pytest.fixture
def received(monkeypatch):
    """What sequence 1 gets of feeds that come in a burst after a first, if each response takes its reader so long."""
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(module, "time", SimpleNamespace(thread_time=lambda: clock.now))

    async def run(seconds, feeds, then=lambda inboxes: None):
        inboxes, got = module.Inboxes(), []
        inbox = inboxes.open(1)

        async def read():
            while not got or not (isinstance(got[-1], ApiError) or got[-1].finish_reason):
                got.append(await inbox.get())
                clock.now += seconds

        reader = asyncio.create_task(read())
        await asyncio.sleep(0)
        inboxes.feed([response(0, 10)])
        await asyncio.sleep(0)
        for feed in feeds:
            inboxes.feed(feed)
        then(inboxes)
        await asyncio.wait_for(reader, 10)
        return got[1:]

    return lambda *arguments: asyncio.run(run(*arguments))


def steps():
    return [
        [response(1, 11), response(1, 5, tag=2)],
        [response(2, 12, 13)],
        [response(4, 14, finish_reason=FINISH_REASON_STOP)],
    ]


def test_a_gateway_that_keeps_up_hands_each_step_on_as_it_is(received):
    assert received(module.BUSY_S / 2, steps()) == [feed[0] for feed in steps()]


def test_a_busy_gateway_joins_the_steps_that_waited(received):
    assert received(2 * module.BUSY_S, steps()) == [response(1, 11, 12, 13, 14, finish_reason=FINISH_REASON_STOP)]


def test_a_gap_and_a_lost_image_stay_visible(received):
    responses = [response(1, 11), response(3, 13), response(4, finish_reason=FINISH_REASON_IMAGE_LOST)]
    assert received(2 * module.BUSY_S, [[one] for one in responses]) == responses


def test_tokens_that_wait_come_before_an_outage(received):
    error = ApiError(503, "lost")
    got = received(2 * module.BUSY_S, [[response(1, 11)]], lambda inboxes: inboxes.fail(lambda: error))
    assert got == [response(1, 11), error]
