"""Which stages get places when they differ in their adapters, and what the mesh then says of those."""

import asyncio
import itertools
import random

import pytest

from support.played_stages import leading
from vlmesh.common.rpc.versions import ADAPTERS, LABELS, MIRROR
from vlmesh.models import llama
from vlmesh.models.family import Model
from vlmesh.scheduler.cluster.adapters import AdapterUnavailableError, common_offer, digest_to_apply
from vlmesh.v1 import membership_pb2 as pb

SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "vocab_size": 100}
MODEL = Model(llama.decoder_spec(SIZES | {"num_hidden_layers": 4}), lambda name: (name,))


def having(**adapters):
    return {"features": [LABELS, MIRROR, ADAPTERS], "adapters": adapters}


USUAL = having(x="1", y="2")
UNLIKE = {
    "stage 1 was not given it": having(y="2"),
    "stage 1 has other files": having(x="3", y="2"),
}


def play(script, fresh=True):
    async def main():
        async with leading(MODEL) as stages:
            for index, name in enumerate("ab" if fresh else ""):
                await stages.join(name, index=index, **USUAL)
            await script(stages.coordinator, stages)

    asyncio.run(main())


def listed(coordinator):
    return {adapter.name: adapter.unavailable or adapter.digest for adapter in coordinator.describe().adapters}


@pytest.mark.parametrize("unlike", [*UNLIKE.values(), having(x="3", y="2", z="4"), {"adapters": USUAL["adapters"]}])
def test_a_spare_with_the_same_adapters_gets_the_mirrors_and_the_place(unlike):
    async def script(coordinator, stages):
        await stages.join("unlike", spare=True, **unlike)
        await stages.join("like", spare=True, **USUAL)
        assert stages.mirrors() == {"a": "like", "b": "like"}
        stages.report("unlike", copies=[{"layers": source.layers} for source in stages.orders["like"].sources])
        await stages.lose("b")
        assert stages.serving() == ["a", "like"] and listed(coordinator)["x"] == "1"

    play(script)


@pytest.mark.parametrize("cause", UNLIKE)
def test_another_spare_costs_only_that_adapter_and_gives_way_to_a_stage_that_has_it(cause):
    async def script(coordinator, stages):
        await stages.join("unlike", spare=True, **UNLIKE[cause])
        await stages.lose("b")
        assert stages.serving() == ["a", "unlike"]
        assert listed(coordinator)["x"].startswith(cause) and listed(coordinator)["y"] == "2"
        assert digest_to_apply("y", "2", coordinator.pipeline.plan.statuses) == "2"
        with pytest.raises(AdapterUnavailableError, match=cause):
            digest_to_apply("x", "", coordinator.pipeline.plan.statuses)
        await stages.join("loses y", **having(x="1"))
        await stages.join("back", **USUAL)
        assert (stages.preloads, stages.serving()) == ([("back", 1)], ["a", "unlike"])
        stages.report("back", preloaded=stages.orders["back"].sources[-1].layers)
        stages.report("unlike", mirror={"address": "host:back", "caught_up": True})
        await stages.settle()
        assert (stages.serving(), listed(coordinator)) == (["a", "back"], {"x": "1", "y": "2"})
        assert len(stages.preloads) == 1

    play(script)


def test_a_draining_stage_is_followed_by_a_standby_with_its_adapters_and_not_by_the_newest():
    async def script(coordinator, stages):
        await stages.join("like", spare=True, **USUAL)
        await stages.join("unlike", **having(y="2"))
        stages.report("b", pb.STATE_DRAINING)
        await stages.settle()
        assert stages.preloads == [("like", 1)]

    play(script)


def test_standbys_with_other_files_displace_nobody_and_follow_only_together():
    async def script(coordinator, stages):
        for name in "cd":
            await stages.join(name, **having(x="3", y="2"))
        assert (stages.serving(), stages.preloads) == (["a", "b"], [])
        await stages.lose("b")
        assert (stages.serving(), listed(coordinator)) == (["c", "d"], {"x": "3", "y": "2"})
        with pytest.raises(AdapterUnavailableError, match="changed since the request began"):
            digest_to_apply("x", "1", coordinator.pipeline.plan.statuses)

    play(script)


def test_adapters_stay_listed_while_all_stages_are_away():
    async def script(coordinator, stages):
        for name in "ab":
            await stages.lose(name)
        assert listed(coordinator) == {"x": "1", "y": "2"}

    play(script)


def test_a_new_leader_keeps_the_adapters_of_the_stages_that_had_places():
    async def script(coordinator, stages):
        for name in "cd":
            await stages.join(name, spare=True, epoch=5, **having(x="3", y="2", z="4"))
        await stages.join("a", index=0, epoch=5, last_layers={"end": 2}, **USUAL)
        await stages.join("b", index=1, epoch=5, last_layers={"first": 2, "end": 4}, **USUAL)
        assert stages.serving() == ["a", "b"]

    play(script, fresh=False)


@pytest.mark.parametrize("seed", range(5))
def test_whoever_comes_and_goes_the_plan_comes_to_rest_with_no_adapter_left_to_gain(seed):
    async def finish_hand_overs(coordinator, stages):
        for _ in range(4):
            while stages.preloads:
                name, index = stages.preloads.pop()
                stages.report(name, preloaded=coordinator.pipeline.plan.assignment(index).layers)
            await stages.settle()
        assert not stages.preloads

    async def script(coordinator, stages):
        rng = random.Random(seed)
        for number in range(20):
            if len(stages.peers) > 2 and rng.random() < 0.45:
                await stages.lose(rng.choice(sorted(stages.peers)))
            else:
                adapters = {name: rng.choice("1112") for name in "xy" if rng.random() < 0.7}
                await stages.join(str(number), features=[ADAPTERS], adapters=adapters)
            await finish_hand_overs(coordinator, stages)
            pairs = itertools.combinations([peer.status.stage for peer in stages.peers.values()], 2)
            assert not any(common_offer(pair) > coordinator.pipeline.plan.adapters for pair in pairs)

    play(script)


def test_a_stage_that_would_ignore_the_name_is_not_trusted_with_it():
    with pytest.raises(AdapterUnavailableError, match="stage 1 lacks the feature adapters"):
        digest_to_apply("x", "", [pb.StageStatus(**USUAL), pb.StageStatus(adapters=USUAL["adapters"])])
