"""Tensor-parallel ranks use kernels and graphs together or not at all."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from torch import distributed

from support.paths import ROOT
from support.stages import Stages

pytestmark = pytest.mark.slow


def test_a_rank_that_fails_takes_the_other_along_and_leaves_it_in_step(tiny_text, tmp_path):
    paths = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT / "tests")]))
    options = {"env": os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": paths}, "text": True}
    command = [sys.executable, Path(__file__).with_name("play_rank.py"), tiny_text, tmp_path / "store"]
    ranks = [subprocess.Popen([*command, n], stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options) for n in "01"]
    try:
        outputs = [rank.communicate(timeout=300) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    for rank, (lines, errors) in enumerate(outputs):
        assert list(map(json.loads, lines.splitlines())) == [  # kernels, graphs, fall-backs, a right step
            ["kernels fail", False, False, rank, True],
            ["all is well", True, True, 0, True],
            ["a capture fails", True, False, rank, True],
            ["a graph is wrong", True, False, rank, True],
        ], errors
    assert ranks[0].returncode and "in all_succeed" in outputs[0][1]


def test_graphs_are_freed_before_the_group_ends(tiny_text, monkeypatch):
    stages, destroy, held = (
        Stages(tiny_text, ["torch"], [4], devices=("cpu",) * 2),
        distributed.destroy_process_group,
        [],
    )
    backend = stages.runners[0].backend
    monkeypatch.setattr(distributed, "destroy_process_group", lambda: held.append(backend.fused) or destroy())
    backend.fused = "graphs"
    try:
        assert backend.peak_bytes() is None
    finally:
        stages.close()
    assert held == [None]
