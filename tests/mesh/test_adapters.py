"""Adapters that peft trained, served beside their base, against peft's merged models."""

import json
import os
import signal
import uuid
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import snapshot_download

from support.adapters import merged_copy, random_adapter, trained_adapter
from support.conformance import TOKEN, check, check_component, ours, places
from support.faults import FLAGS
from support.mesh import GREEDY, SMOLLM, OpenRequest, frozen, serve, together, token_ids, vlmesh
from support.mirrors import Mirrors
from support.quantised import quantised_copy
from support.reference import Reference
from vlmesh import LLM, LoRARequest, RequestError, SamplingParams
from vlmesh.common.errors import VlmeshError

pytestmark = pytest.mark.slow

TEXT = "Tell a long story about a fox that jumps over a lazy dog, and then asks what is in the picture on the wall. "
CHAT = [{"role": "user", "content": TEXT * 2}]
SHAPES = {"a": {}, "b": {"r": 8, "lora_alpha": 32, "target_modules": ["q_proj", "v_proj", "down_proj"]}}
REPLIES = {"a": "Arr, matey! The fox be a pirate.", "b": "SELECT story FROM foxes;"}
BOTH_BASES = pytest.mark.parametrize(
    "base", ["tiny", pytest.param("SmolLM2", marks=[pytest.mark.real, pytest.mark.sweep])], indirect=True
)


@pytest.fixture(scope="class")
def base(request, tiny_text):
    if getattr(request, "param", "tiny") == "tiny":
        return tiny_text
    return Path(snapshot_download(SMOLLM, allow_patterns=["*.json", "*.safetensors"]))


def train(folder, base, on_replies=False):
    """The references by the names that they are served under. Random tokens would not change a real model's answer."""
    references = {"base": (plain := Reference(base))}
    options = {"learning_rate": 1.28 / plain.model.config.hidden_size}
    for seed, name in enumerate(SHAPES):
        if on_replies:
            tokens = plain.inputs(CHAT)["input_ids"][0].tolist() + plain.tokenizer.encode(REPLIES[name])
            options |= {"inputs": {"input_ids": torch.tensor([tokens])}, "num_steps": 8}
        references[name] = trained_adapter(folder / name, base, seed, **options, **SHAPES[name])
    return references


def logprobs(reference, tokens):
    return torch.from_numpy(reference.logits(tokens)).log_softmax(-1).numpy()


def prompt_error(reference, tokens, entries):
    """Of each token of the prompt but the first."""
    due = logprobs(reference, tokens)[np.arange(len(tokens) - 1), tokens[1:]]
    return np.abs(np.array(entries) - due)


def is_greedy_answer(reference, answer):
    """Either of two tokens that lie within 1e-4 will do."""
    prompt = reference.inputs(CHAT)["input_ids"][0].tolist()
    scores = reference.logits(prompt + answer[:-1])[len(prompt) - 1 :]
    return bool((scores.max(-1) - scores[np.arange(len(answer)), answer] < 1e-4).all())


def cached(response):
    return response["usage"]["prompt_tokens_details"]["cached_tokens"]


class Served(Mirrors):
    def __init__(self, api, folder, references, stream_length):
        super().__init__(api)
        self.folder, self.references, self.stream_length = folder, references, stream_length

    def streams_through(self, kill, number=signal.SIGKILL):
        """For each model, its events. `kill` gets the stages' pids once all streams have begun and are mirrored."""
        pids, scheduler = self.settle(), self.api.members("scheduler")[0]["pid"]
        options = {"max_tokens": self.stream_length, "cache_salt": uuid.uuid4().hex}
        streams = {name: OpenRequest(self.api, CHAT, model=name, **options).events() for name in self.references}
        events = {name: [next(filter(token_ids, stream))] for name, stream in streams.items()}
        with frozen(scheduler):
            self.wait_for_copies()
            for pid in kill(pids):
                os.kill(pid, number)
        return {name: [*events[name], *stream] for name, stream in streams.items()}

    def check_answer(self, name, events):
        answer = [token for event in events for token in token_ids(event)]
        assert len(answer) == self.stream_length and {event["model"] for event in events} == {name}
        assert [other for other, reference in self.references.items() if is_greedy_answer(reference, answer)] == [name]


@BOTH_BASES
class TestAtFloat32:
    @pytest.fixture(scope="class")
    @staticmethod
    def mesh(base, tiny_text, tmp_path_factory):
        references = train(folder := tmp_path_factory.mktemp("adapters"), base, on_replies=base != tiny_text)
        assert len({tuple(reference.chat(CHAT, 12)) for reference in references.values()}) == 3
        flags = f"{FLAGS} --dtype float32 --spare-stages 1 --served-model-name base --num-speculative-tokens 1"
        with serve(base, f"{flags} --enable-lora --lora-modules a={folder}/a b={folder}/b --max-loras 1", TOKEN) as api:
            yield Served(api, folder, references, 400 if base == tiny_text else 32)

    def test_asked_together_each_equals_pefts_merged_model_and_shares_no_prefix(self, mesh):
        api, names = mesh.api, list(mesh.references)
        expected = [reference.chat(CHAT, 12) for reference in mesh.references.values()]
        assert [cached(api.chat(CHAT, model=name, cache_salt="one by one")) for name in names] == [0, 0, 0]
        for is_cached in (False, True):
            answers = together(*(partial(api.chat, CHAT, model=name, max_tokens=12, n=2) for name in names))
            assert [[choice["token_ids"] for choice in one["choices"]] for one in answers] == [[e, e] for e in expected]
            assert [(one["model"], cached(one) > 0) for one in answers] == [(name, is_cached) for name in names]
        tokens = api.post("/tokenize", model="a", messages=CHAT)["tokens"]
        scored = together(*(partial(api.complete, tokens, model=name, echo=True, logprobs=0) for name in names))
        for reference, one in zip(mesh.references.values(), scored, strict=True):
            entries = one["choices"][0]["logprobs"]["token_logprobs"][1 : len(tokens)]
            assert prompt_error(reference, tokens, entries).max() < 1e-4

    def test_every_route_applies_the_adapter_that_it_names(self, mesh):
        api, greedy = mesh.api, {"temperature": 0, "ignore_eos": True}
        texts = {}
        for name in mesh.references:
            asked = greedy | {"model": name}
            texts[name] = api.chat(CHAT, model=name)["choices"][0]["message"]["content"]
            message = api.post("/v1/messages", messages=CHAT, max_tokens=8, **asked)
            response = api.post("/v1/responses", input=CHAT, max_output_tokens=8, **asked)
            assert (message["model"], message["content"][0]["text"]) == (name, texts[name])
            assert (response["model"], response["output"][0]["content"][0]["text"]) == (name, texts[name])
            lvm = api.post("/v1/lvm", prompt=TEXT * 2, max_tokens=8, repetition_penalty=1, **asked)
            assert lvm["text"] == texts[name]
            embedded = api.post("/v1/embeddings", input=[60, 70, 80], model=name)
            with torch.inference_mode():
                due = mesh.references[name].model.model(torch.tensor([[60, 70, 80]])).last_hidden_state[0, -1]
            assert embedded["model"] == name
            np.testing.assert_allclose(embedded["data"][0]["embedding"], due / due.norm(), atol=1e-4)
        assert len(set(texts.values())) == 3
        for path in ("/v1/completions", "/v1/lvm"):
            refusal = api.http.post(path, json={"model": "c", "prompt": "the"})
            assert refusal.status_code == 404 and "'base', 'a', 'b'" in refusal.text

    def test_they_are_listed_and_counted_without_their_paths(self, mesh):
        api = mesh.api
        listed = api.http.get("/v1/models")
        models = listed.json()["data"]
        assert [(model["id"], model["parent"]) for model in models] == [("base", None), ("a", "base"), ("b", "base")]
        assert api.http.get("/v1/models/b").json() == models[2]
        assert str(mesh.folder) not in listed.text + str(api.describe())
        assert "--lora-modules" in api.http.post("/v1/load_lora_adapter", json={}).json()["error"]["message"]
        api.chat(CHAT, model="b")
        assert f"adapter b: {api.describe()['adapters'][1]['digest'][:12]}" in vlmesh("status", "--url", api.url).stdout
        metrics = api.http.get("/metrics").text
        assert 'adapter_requests_total{adapter="b"}' in metrics and 'adapter_ready{adapter="a"} 1' in metrics
        assert "adapter=b" in api.process.log

    def test_the_scheduler_passes_the_checker(self, mesh):
        outcomes = check("scheduler", mesh.api.members("scheduler")[0]["address"], env=TOKEN)
        assert "GenerateRequest.adapter" in places(outcomes["pass"])

    def test_a_killed_stage_changes_no_token(self, mesh):
        for name, events in mesh.streams_through(lambda pids: pids[1:2]).items():
            mesh.check_answer(name, events)
        load = mesh.api.load()
        assert load["recovered_sequences"] == 3 and load["recovery_reused_tokens"] >= 3 * 32

    @pytest.mark.sweep
    def test_nor_does_a_hand_over_as_in_a_swap_or_a_new_scheduler(self, mesh):
        (scheduler,) = mesh.api.members("scheduler")
        for kill, number in (lambda pids: pids[:1], signal.SIGTERM), (lambda _: [scheduler["pid"]], signal.SIGKILL):
            for name, events in mesh.streams_through(kill, number).items():
                mesh.check_answer(name, events)

    @pytest.mark.sweep
    def test_a_stream_does_not_go_on_once_its_adapter_has_other_files(self, mesh, base):
        before = mesh.api.chat(CHAT, model="a")

        def replace_files(pids):
            random_adapter(mesh.folder / "a", base)
            return pids

        events = mesh.streams_through(replace_files)
        assert "the adapter 'a' have changed" in events.pop("a")[-1]["error"]["message"]
        for name in events:
            mesh.check_answer(name, events[name])
        assert token_ids(mesh.api.chat(CHAT, model="a")) != token_ids(before)


@BOTH_BASES
def test_on_a_quantised_base_with_default_flags_from_python(base, tmp_path):
    """One adapter is given at the start, and the other with a call, as in vLLM."""
    quantised = quantised_copy(base, tmp_path / "awq", "awq", 32, exact=tmp_path / "exact")
    references = train(tmp_path, tmp_path / "exact")
    tokens = references["base"].inputs(CHAT)["input_ids"][0].tolist()
    requests = [None, LoRARequest("a"), LoRARequest("b", 2, tmp_path / "b")]
    with LLM(quantised, enable_lora=True, lora_modules={"a": tmp_path / "a"}, max_model_len=1024) as llm:
        with pytest.raises(RequestError, match="'b' does not exist"):
            llm.generate(tokens, lora_request=LoRARequest("b"))
        with pytest.raises(VlmeshError, match="the adapter c: "):
            llm.generate(tokens, lora_request=LoRARequest("c", 3, tmp_path))
        outputs = llm.generate([tokens] * 3, SamplingParams(max_tokens=1, prompt_logprobs=0), lora_request=requests)
    for name, output in zip(references, outputs, strict=True):
        entries = [place[token].logprob for place, token in zip(output.prompt_logprobs[1:], tokens[1:], strict=True)]
        errors = {other: prompt_error(reference, tokens, entries).mean() for other, reference in references.items()}
        assert [other for other, error in errors.items() if error < 0.08] == [name]


@pytest.mark.sweep
def test_a_batch_on_a_mesh_of_its_own(tiny_text, tmp_path):
    adapter = random_adapter(tmp_path / "a", tiny_text, strength=1)
    answer = Reference(merged_copy(tmp_path / "merged", tiny_text, adapter)).chat(CHAT)
    assert answer != Reference(tiny_text).chat(CHAT)
    line = {"custom_id": "1", "method": "POST", "url": "/v1/chat/completions", "body": GREEDY | {"messages": CHAT}}
    (tmp_path / "in.jsonl").write_text(json.dumps(line))
    flags, output = f"-pp 1 --dtype float32 --lora-modules a={adapter}", tmp_path / "out.jsonl"
    command = ["batch", tmp_path / "in.jsonl", "--serve", tiny_text, "--serve-flags", flags, "--output-file", output]
    result = vlmesh(*command, "--model", "a")
    assert result.returncode == 0, result.stderr
    assert token_ids(json.loads(output.read_text())["response"]["body"]) == answer


@pytest.mark.sweep
def test_the_checker_passes_our_stage_and_finds_one_that_ignores_the_adapter(tiny_text, tmp_path):
    given = f"import os; os.environ['VLMESH_LORA_MODULES'] = {f'a={random_adapter(tmp_path, tiny_text)}'!r}\n"
    careless = """
from vlmesh.llm_stage.executor import Executor
handle = Executor._handle
async def careless(self, step, *rest):
    for chunk in step.chunks:
        chunk.adapter = step.chunks[0].adapter
    await handle(self, step, *rest)
Executor._handle = careless
"""
    checks = (
        partial(check_component, "llm-stage", ours("llm-stage", given + bug), tiny_text) for bug in ("", careless)
    )
    good, bad = together(*checks)
    assert not good["fail"] and "Chunk.adapter" in places(good["pass"])
    assert places(bad["fail"]) == ["Chunk.adapter"]
