"""What a stage does without reaches its user."""

import sys

from support.cluster import Cluster
from support.mesh import vlmesh

REASON = "CUDA graphs: the capture failed"
STAGE = f"""
from vlmesh.cli.main import main
from vlmesh.llm_stage.backends.base import Backend

Backend.fallbacks = [{REASON!r}]
main()
"""


def test_a_fall_back_is_shown_for_its_stage_alone(tiny_text):
    with Cluster(tiny_text, ["openvino"], images=False) as cluster:
        flags = ["--backend", "openvino", "--stage-index", 1]
        cluster.start("llm-stage", tiny_text, *flags, program=[sys.executable, "-c", STAGE])
        api = cluster.schedule(2)
        assert {stage["index"]: stage["fallbacks"] for stage in api.members("llm-stage")} == {0: [], 1: [REASON]}
        assert f"llm-stage 1 fell back: {REASON}" in vlmesh("status", "--url", api.url).stdout
