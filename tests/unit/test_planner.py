import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vlmesh.common.errors import VlmeshError
from vlmesh.models import llama
from vlmesh.scheduler.layer_split import parse_layer_split
from vlmesh.scheduler.planner import Capacity, count_lanes, split_layers
from vlmesh.v1.membership_pb2 import StageStatus


def spec(num_layers, vocab_size=49152):
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
    return llama.decoder_spec(sizes | {"num_hidden_layers": num_layers, "vocab_size": vocab_size})


def test_the_head_counts_and_the_embedding_does_not():
    assert split_layers(spec(30), [Capacity()] * 2) == [range(19), range(19, 30)]


@given(st.integers(1, 12), st.integers(1, 60000), st.lists(st.integers(5, 300), min_size=1, max_size=4))
def test_the_split_is_the_best_of_all_that_fit(num_layers, vocab_size, megabytes):
    decoder, last = spec(num_layers, vocab_size), len(megabytes) - 1

    def costs(counts):
        return [n * decoder.layer_parameters + (i == last) * decoder.head_parameters for i, n in enumerate(counts)]

    def fits(counts):
        sizes = [2 * (cost + (i == 0) * decoder.head_parameters) for i, cost in enumerate(costs(counts))]
        return all(size <= limit * 1e6 for size, limit in zip(sizes, megabytes, strict=True))

    cuts = itertools.combinations(range(1, num_layers), last)
    splits = [[b - a for a, b in itertools.pairwise([0, *cut, num_layers])] for cut in cuts]
    possible = [counts for counts in splits if fits(counts)]
    stages = [Capacity(limit * 1e6, 2) for limit in megabytes]
    if not possible:
        with pytest.raises(VlmeshError):
            split_layers(decoder, stages)
        return
    counts = [len(layers) for layers in split_layers(decoder, stages)]
    assert counts in possible
    assert max(costs(counts)) == min(max(costs(other)) for other in possible)


@pytest.mark.parametrize("text", ["19,11", " 19 , 11 ", "0:19,19:30", "0-19,19-30"])
def test_manual_splits(text):
    assert parse_layer_split(text) == [range(19), range(19, 30)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [("0:10,12:30", "gap"), ("0:10,8:30", "overlap"), ("30,0", "no layer"), ("1:30", "gap"), ("a,b", "expected")],
)
def test_broken_manual_splits(text, cause):
    with pytest.raises(ValueError, match=cause):
        parse_layer_split(text)


def test_lanes_are_stages_with_cores_of_their_own():
    def stage(host, cpus, threads):
        return StageStatus(host_id=host, cpus=cpus, num_threads=threads)

    assert count_lanes([stage("a", [0, 1], 2)] * 3) == 1
    assert count_lanes([stage("a", [0], 1), stage("a", [1], 1)]) == 2
    assert count_lanes([stage("a", range(64), 4)] * 3) == 3
    assert count_lanes([stage("a", [0, 1], 2), stage("a", [0, 1], 2), stage("b", [0, 1], 2)]) == 2
