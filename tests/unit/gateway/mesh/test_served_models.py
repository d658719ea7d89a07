"""A request's `model` while the mesh changes under it. No adapter's name is ever answered by other weights."""

import asyncio
import contextlib
from types import SimpleNamespace

import pytest

from vlmesh.gateway.engine.choice import Choice
from vlmesh.gateway.engine.prompting.prompts import Prompt
from vlmesh.gateway.engine.submission import submit_all
from vlmesh.gateway.errors import ApiError
from vlmesh.gateway.mesh.served_models import ServedModels
from vlmesh.gateway.mesh.upstream import OutageError, Upstream
from vlmesh.v1.membership_pb2 import Directive, Member, Mesh
from vlmesh.v1.scheduler_pb2 import GenerateRequest, GenerateResponse

SERVING = {"model": {"name": "base"}, "load": {"num_blocks": 1}}
WAITING = {"model": {"name": "base"}, "unavailable": "0 of 2 stages have joined"}


def told(*meshes, names=()):
    upstream = Upstream("127.0.0.1:1", Member())
    for mesh in meshes:
        upstream._on_directive(Directive(mesh=Mesh(**mesh)))
    return ServedModels(names, upstream)


def status_for(models, name):
    with pytest.raises(ApiError) as caught:
        models.choose(name)
    return caught.value.status


def test_adapters_outlast_a_leader_but_not_a_pipeline_without_them():
    before = SERVING | {"adapters": [{"name": "a", "digest": "1"}, {"name": "b", "unavailable": "stage 1 lacks it"}]}
    models = told(before, WAITING, WAITING)
    assert models.names == ["base", "a"]
    assert [models.choose(name).adapter.digest for name in "ab"] == ["1", ""]
    assert models.choose(None) == models.choose("base") == ("base", None)
    assert status_for(models, "c") == status_for(told(before, WAITING, SERVING), "a") == 404


def test_a_name_is_not_called_unknown_before_the_stages_have_joined():
    before, after = told(WAITING), told(WAITING | {"members": [{"role": "ROLE_LLM_STAGE"}]})
    assert (status_for(before, "a"), before.may_have_adapters) == (503, True)
    assert (status_for(after, "a"), after.may_have_adapters) == (404, False)


def test_a_name_of_both_the_model_and_an_adapter_gets_neither():
    assert status_for(told(SERVING | {"adapters": [{"name": "a"}]}, names=["x", "a"]), "a") == 500


def digests_sent(*responses):
    """By a sequence with an adapter, to schedulers that give these in turn."""
    waiting, sent = list(responses), []

    async def read():
        if isinstance(response := waiting.pop(0), Exception):
            raise response
        return response

    def generate(request, metadata):
        sent.append((request.adapter, request.adapter_digest))
        return SimpleNamespace(read=read, cancel=lambda: None)

    async def run():
        upstream = Upstream("127.0.0.1:1", Member())
        upstream.scheduler = lambda: SimpleNamespace(Generate=generate)
        with contextlib.ExitStack() as stack:
            choice = Choice(0, upstream, stack, Prompt([1]), GenerateRequest(adapter="a"))
            await submit_all([choice], upstream)
            await choice.embedding()

    asyncio.run(run())
    return sent


def test_a_sequence_is_submitted_again_with_the_digest_that_it_began_with_and_never_to_an_older_scheduler():
    queued, lost, done = GenerateResponse(adapter_digest="1"), OutageError("lost"), GenerateResponse(embedding=[1])
    assert digests_sent(queued, lost, queued, done) == [("a", ""), ("a", "1")]
    with pytest.raises(ApiError, match="would ignore the adapter"):
        digests_sent(queued, lost, GenerateResponse(version=1), done)
