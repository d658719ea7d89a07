"""A tiny InternVL with real tiles and a sentencepiece tokenizer, through real processes."""

import numpy as np
import pytest

from support.cluster import Cluster
from support.internvl import tiny_40b
from support.mesh import token_ids
from support.pictures import noise, user
from support.stages import Stages
from vlmesh.models import open_model
from vlmesh.tokenizer.prompts import Prompts
from vlmesh.v1.tokenizer_pb2 import RenderRequest
from vlmesh.vision_encoder.towers import load_tower

QUESTION = "what is in this <image>"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tiny_40b(tmp_path_factory.mktemp("tiny-40b")), ["openvino", "torch"]) as cluster:
        yield cluster


def test_an_image_chat_gives_what_one_process_computes(cluster):
    picture = noise(900, 450)
    response = cluster.schedule(2).chat([user(picture, QUESTION)])
    answer = token_ids(response)

    checkpoint, model = open_model(str(cluster.model))
    prompts, tower = Prompts(checkpoint, model), load_tower(checkpoint, model.vision, "float32", 2)
    layout = model.vision.layout(*picture.size, None)
    messages = [{"role": "user", "parts": [{"image": layout}, {"text": QUESTION}]}]
    prompt = prompts.render(RenderRequest(messages=messages, add_generation_prompt=True))
    (run,), tokens = prompt.images[0].runs, list(prompt.token_ids)
    rows = np.concatenate(tower.encode(tower.cut(picture, layout)))
    image = (rows, range(run.start, run.start + run.length))
    stages = Stages(cluster.model, ["torch"], [model.decoder.num_layers], num_blocks=512)
    for count, token in enumerate(answer):
        (logits,) = stages.logits([tokens + answer[:count]], len(tokens) + count, image)
        assert [row.argmax() for row in logits.values()] == [token]

    assert (run.length, response["usage"]["prompt_tokens"]) == (3 * 256, len(tokens))
    text = b"".join(prompts.vocabulary.pieces[token] for token in answer if token < prompts.codec.size)
    assert response["choices"][0]["message"]["content"] == text.decode(errors="replace")


def test_thirteen_tiles_in_chunks_equal_the_unchunked_run(cluster):
    chats = [[user(noise(1600, 1200, seed), QUESTION)] for seed in (0, 1)]
    answers = {}
    for budget in (4096, 512):
        api = cluster.schedule(2, f"--max-num-batched-tokens {budget}")
        responses = [api.chat(chat) for chat in chats]
        answers[budget] = [token_ids(response) for response in responses]
    assert answers[512] == answers[4096]
    assert answers[512][0] != answers[512][1]
    one_tile = api.chat([user(noise(1600, 1200), QUESTION, detail="low")])
    assert responses[0]["usage"]["prompt_tokens"] - one_tile["usage"]["prompt_tokens"] == 3328 - 256
    api.wait_until_idle()
