"""`from vlmesh import LLM`."""

import asyncio
import json
import os
import pickle
import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import numpy as np
import psutil
import pydantic
import pytest
from PIL import Image

import vlmesh
from support.documents import file_part, marked_page, pdf
from support.mesh import Api, Process, running, wait_for
from support.pictures import noise, turned, user
from vlmesh import LLM, RequestError, SamplingParams, StructuredOutputsParams, offline
from vlmesh.common.errors import VlmeshError

GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
PICTURE = noise(96, 64)


@pytest.fixture(scope="module")
def llm(tiny_vlm):
    """Made by a thread that ends at once, as a notebook's or a web server's may."""
    before = set(psutil.Process().children(recursive=True))
    with ThreadPoolExecutor(1) as pool:
        options = {"dtype": "float32", "pipeline_parallel_size": 1, "max_num_seqs": 4, "max_queue_length": 2}
        made = pool.submit(LLM, tiny_vlm, **options).result()
    with made:
        processes = set(psutil.Process().children(recursive=True)) - before
        yield made
    assert len(processes) > 5 and not running(processes)
    with pytest.raises(VlmeshError, match="closed"):
        made.generate("the")


def tokens(outputs):
    return [output.outputs[0].token_ids for output in outputs]


def test_a_picture_gives_transformers_answer_however_it_is_handed_over(llm, vlm_reference, tmp_path):
    PICTURE.save(path := tmp_path / "my picture.png")
    sideways, exif = turned(PICTURE, 6)
    sideways.save(tmp_path / "sideways.png", exif=exif)
    with Image.open(tmp_path / "sideways.png") as opened:
        parts = [
            *(PICTURE, path, opened, PICTURE.convert("RGBX"), PICTURE.convert("CMYK")),
            {"type": "image_pil", "image_pil": PICTURE},
            {"type": "image", "image": str(path)},
            {"type": "image_url", "image_url": {"url": path.as_uri()}},
            user(PICTURE)["content"][0],
        ]
        outputs = llm.chat([[{"role": "user", "content": [part, "what"]}] for part in parts], GREEDY)
    outputs += llm.generate({"prompt": "what", "multi_modal_data": {"image": PICTURE}}, GREEDY)
    chat = [user(PICTURE, "what")]
    assert tokens(outputs) == [vlm_reference.chat(chat)] * (len(parts) + 1)
    assert outputs[0].prompt_token_ids == vlm_reference.inputs(chat)["input_ids"][0].tolist()


def test_a_path_may_be_a_documents(llm, tmp_path):
    (path := tmp_path / "two.pdf").write_bytes(data := pdf(marked_page(), marked_page(colour="0 0 1")))
    second = {"type": "image_url", "image_url": {"url": path, "pages": "2"}}
    parts = [path, file_part(data), second, file_part(data, pages="2")]
    answers = tokens(llm.chat([[{"role": "user", "content": [part, "what"]}] for part in parts], GREEDY))
    assert answers[0] == answers[1] != answers[2] == answers[3]


def test_a_list_longer_than_the_queue_is_answered_in_order_within_a_running_loop(llm, vlm_reference):
    prompts = [[10 + number, 11, 12] for number in range(10)]
    params = [SamplingParams(n=2, temperature=0, max_tokens=1 + number, ignore_eos=True) for number in range(10)]

    async def cell():
        return llm.generate(({"prompt_token_ids": prompt} for prompt in prompts), params)

    outputs = asyncio.run(cell())
    assert tokens(outputs) == [vlm_reference.complete(prompt, 1 + number) for number, prompt in enumerate(prompts)]
    assert [output.prompt_token_ids for output in outputs] == prompts
    assert [(choice.index, choice.finish_reason) for choice in outputs[0].outputs] == [(0, "length"), (1, "length")]
    assert llm.generate([]) == llm.chat([]) == llm.embed([]) == []


def test_an_answer_is_not_cut_at_16_tokens_unasked(llm):
    (output,) = llm.generate("the", SamplingParams(structured_outputs=StructuredOutputsParams(regex="(a1b2){20}")))
    assert (output.prompt, output.outputs[0].text) == ("the", "a1b2" * 20)


def test_logprobs_are_transformers_by_token_id(llm, vlm_reference):
    params = SamplingParams(max_tokens=2, logprobs=2, seed=1, ignore_eos=True)
    for output in llm.generate([10, 11, 12], params) + llm.chat([user("hello")], params):
        (choice,) = output.outputs
        logits = vlm_reference.logits(output.prompt_token_ids + choice.token_ids)[-3:-1]
        due = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
        for token, place, row in zip(choice.token_ids, choice.logprobs, due, strict=True):
            first, second = np.argsort(-row)[:2].tolist()
            assert {one: entry.rank for one, entry in place.items()} == {token: None, first: 1, second: 2}
            assert [entry.logprob for entry in place.values()] == pytest.approx(row[list(place)], abs=1e-3)
            assert (place[first].decoded_token or "") == vlm_reference.tokenizer.decode([first])
        assert choice.cumulative_logprob == pytest.approx(due[[0, 1], choice.token_ids].sum(), abs=1e-3)


def test_a_pydantic_model_shapes_the_answer(llm):
    class Verdict(pydantic.BaseModel):
        colour: Literal["red", "blue"]

    (output,) = llm.chat([user("which")], SamplingParams(structured_outputs=StructuredOutputsParams(json=Verdict)))
    Verdict.model_validate_json(output.outputs[0].text)


def test_embeddings_of_text_and_pictures(llm, tmp_path):
    PICTURE.save(path := tmp_path / "a.png")
    outputs = llm.embed(["the fox", {"prompt": "the fox"}, PICTURE, path, noise(96, 64, seed=1)])
    text, same_text, picture, same_picture, other = (np.array(output.outputs.embedding) for output in outputs)
    assert np.allclose(text, same_text, atol=1e-4) and np.allclose(picture, same_picture, atol=1e-4)
    assert not np.allclose(picture, other, atol=1e-3) and np.linalg.norm(text) == pytest.approx(1)


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        ({"prompt": "what", "multi_modal_data": {"image": "/no/such.png"}}, "such.png: No such file"),
        ({"prompt": "User: <image> what", "multi_modal_data": {"image": PICTURE}}, "or use chat"),
        ({"prompt": "what", "multi_modal_data": {"audio": b""}}, "'audio', which is not supported"),
        ([2**31], "vocabulary"),
    ],
)
def test_a_bad_prompt_is_named_by_its_place(llm, prompt, cause):
    with pytest.raises(RequestError, match=f"prompt 1: .*{cause}") as raised:
        llm.generate(["the", prompt], GREEDY)
    assert pickle.loads(pickle.dumps(raised.value)).index == 1


def test_others_are_refused_and_ctrl_c_ends_the_requests_but_not_the_mesh(llm):
    mesh = llm._keeper._mesh
    api = Api(mesh.settings.port)
    assert api.http.get("/v1/models").status_code == 401
    api.http.headers["Authorization"] = f"Bearer {mesh.api_key}"

    def interrupt():
        wait_for(lambda: api.load()["num_running"], "a request to run")
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with ThreadPoolExecutor(1) as pool, pytest.raises(KeyboardInterrupt):
            pool.submit(interrupt)
            llm.generate(["the"] * 1000, SamplingParams(ignore_eos=True))
    finally:
        signal.signal(signal.SIGINT, before)
    api.wait_until_idle()
    assert len(tokens(llm.generate("the", GREEDY))[0]) == 8


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"max_model_length": 9}, r"No such option: max_model_length \(did you mean max_model_len"),
        ({"port": 8000}, "a private mesh has no --port"),
        ({"layer_split": [1, 1]}, "covers 2 layers"),
    ],
)
def test_a_mesh_that_cannot_start_says_why(tiny_text, options, cause):
    with pytest.raises(VlmeshError, match=cause):
        LLM(tiny_text, **options)


KILLED = """
import os, sys, time
from vlmesh import LLM
llm = LLM(sys.argv[1], pipeline_parallel_size=1)
if copy := os.fork():  # as a data loader's worker, which holds all of its parent's pipes
    print(f"ready {copy}.", flush=True)
time.sleep(300)
"""


def test_no_process_outlives_a_killed_program(tiny_text):
    with Process("-c", KILLED, tiny_text, program=[sys.executable]) as program:
        wait_for(lambda: program.popen.poll() is not None or re.search(r"ready \d+\.", program.log), "it", timeout=300)
        copy = int(re.search(r"ready (\d+)\.", program.log)[1])
        try:
            mesh = [one for one in psutil.Process(program.popen.pid).children(recursive=True) if one.pid != copy]
            program.popen.kill()
            wait_for(lambda: not running(mesh), "the mesh to end")
            assert len(mesh) > 4
        finally:
            os.kill(copy, signal.SIGKILL)


def test_importing_vlmesh_loads_none_of_this():
    code = "import json, sys, vlmesh; print(json.dumps(list(sys.modules)))"
    loaded = json.loads(subprocess.check_output([sys.executable, "-P", "-c", code]))
    assert not {"vlmesh.offline", "pydantic", "PIL"} & set(loaded)
    assert all(getattr(vlmesh, name) is getattr(offline, name) for name in offline.__all__)
