import json
from pathlib import Path

import pytest

from support.environments import Environment
from support.pictures import disc

pytestmark = pytest.mark.real


@pytest.fixture(scope="module")
def answers(smolvlm, tmp_path_factory):
    path = tmp_path_factory.mktemp("disc") / "picture.png"
    disc("red").save(path)
    program = Path(__file__).with_name("programs") / "with_opea.py"
    output = Environment("opea", "opea-comps==1.5").run(program, smolvlm.http.base_url.port, path)
    return json.loads(output.splitlines()[-1])


def test_the_orchestrator_gets_an_answer(answers):
    assert "red" in answers["text"].lower()


def test_the_orchestrator_reads_each_chunk_of_a_stream_as_one_event(answers):
    assert answers["chunks"][-1] == "data: [DONE]\n\n"
    assert all(chunk.count("\n\n") == 1 for chunk in answers["chunks"])
    assert "".join(answers["pieces"]) == answers["text"]
    assert sum(map(bool, answers["pieces"])) > 1


def test_a_retrievers_output_is_answered_with_its_source(answers):
    assert "red" in answers["retrieved"]["text"].lower()
    source = {"video_id": "v", "source_video": "v.mp4", "time_of_frame_ms": 1500, "transcript_for_inference": "a flag"}
    assert answers["retrieved"]["metadata"] == source
