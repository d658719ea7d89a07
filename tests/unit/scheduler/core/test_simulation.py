"""Random schedules with faults, and mistakes that they must expose."""

import dataclasses

import pytest

from support import simulation
from support.simulated_stage import SimulatedStage
from vlmesh.scheduler.core.memory.labels import Chain
from vlmesh.scheduler.core.memory.states import States
from vlmesh.scheduler.core.sequence import Sequence


def test_random_schedules_give_solo_answers_and_leak_nothing():
    totals = simulation.simulate(range(1000))
    assert min(totals[name] for name in ("preemptions", "stages lost", "isolated", "failed steps")) > 30
    often = ("right guesses", "images sent", "scored", "pooled", "waits for a leader", "window_blocks", "states")
    assert min(totals[name] for name in often) > 100
    assert totals["guesses"] > totals["right guesses"] + 100
    assert totals["reused tokens"] > totals["recomputed tokens"] / 2 > 100


def _in_one_slot(states, chunk, place=States.place):
    place(states, chunk)
    chunk.state_in = chunk.state_out = states._slots[chunk.sequence].working


def _by_name(chain, sequence, root=Chain._root):
    return root(chain, dataclasses.replace(sequence, adapter_digest=sequence.adapter))


MISTAKES = {
    "an adapter's name stands for its weights": (Chain, "_root", _by_name),
    "the labels of one stage stand for all": (simulation, "common_labels", lambda stages: stages[0]),
    "a label outlives a write": (SimulatedStage, "_unlabel", lambda *_: None),
    "snapshots are published but never written": (States, "place", _in_one_slot),
    "a two-way run is cut": (Sequence, "run_around", lambda _, position: range(position, position)),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_planted_mistake_is_caught(monkeypatch, mistake):
    monkeypatch.setattr(*MISTAKES[mistake])
    with pytest.raises(AssertionError, match=r"reads another's|a run is cut|never written"):
        simulation.simulate(range(5000))
