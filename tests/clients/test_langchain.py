import json
from pathlib import Path

import pytest

from support.environments import Environment
from support.mesh import SMOLVLM
from support.pictures import disc

pytestmark = pytest.mark.real

COLOURS = ["red", "blue"]


@pytest.fixture(scope="module")
def answers(smolvlm, tmp_path_factory):
    folder = tmp_path_factory.mktemp("discs")
    paths = [folder / f"{index}.png" for index in range(len(COLOURS))]
    for colour, path in zip(COLOURS, paths, strict=True):
        disc(colour).save(path)
    program = Path(__file__).with_name("programs") / "with_langchain.py"
    environment = Environment("langchain", "langchain-openai==1.8.11")
    return json.loads(environment.run(program, f"{smolvlm.url}/v1", SMOLVLM, *paths))


def test_a_question_about_an_image_streamed_and_not(answers):
    assert "red" in answers["text"].lower()
    assert "".join(answers["pieces"]) == answers["text"]
    assert answers["streamed_usage"]["total_tokens"] == answers["usage"]["total_tokens"] > 64


def test_structured_output_about_an_image(answers):
    assert answers["json_schema"] == [{"colour": colour, "shape": "circle"} for colour in COLOURS]


def test_structured_output_by_a_function_call(answers):
    """Only the form counts: with a function in its prompt, SmolVLM calls a blue disc red, in transformers too."""
    assert [sorted(answer) for answer in answers["function_calling"]] == [["colour", "shape"]] * len(COLOURS)
