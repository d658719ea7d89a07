"""Checkpoints that each format's own library packed, through REST on two stages, against transformers.

The reference has the weights that the library dequantises. For the published models it computes in float64, since its
own float32 errors are half of the bound. `pytest -s` shows the errors.
"""

from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import snapshot_download

from support import families, tiny
from support.format_libraries import packed_by_library
from support.mesh import SMOLLM, SMOLVLM, serve
from support.pictures import disc, noise, user
from support.quantised import quantised_copy

pytestmark = pytest.mark.slow

STORY = (
    "The lighthouse stood at the end of a long stone pier, and its keeper climbed the stairs every evening to light "
    "the lamp. One winter a storm broke the glass. He carried oil and a small lantern up to the gallery, and held it "
    "there until morning, so that the fishing boats could find the harbour. Why did he do that, and what happened next?"
)
TEXT = [{"role": "user", "content": STORY}]
WORDS = " ".join(tiny.CORPUS.split() * 3)


def check(source, folder, kind, group_size, chat, flags="", precision=torch.float32):
    served = quantised_copy(source, folder / "q", kind, group_size, exact=folder / "exact", pack=packed_by_library)
    oracle = families.Oracle(folder / "exact")
    inputs = oracle.inputs(chat)
    with torch.inference_mode():
        oracle.model.to(precision)
        expected = oracle.model(**inputs).logits[0].log_softmax(-1).numpy()
    ids = inputs["input_ids"][0, 1:].tolist()
    del oracle

    def errors(more, top):
        """Of each token of the prompt, and of the best tokens in its place."""
        with serve(served, f"--pipeline-parallel-size 2 --weight-cache-size 0 {flags} {more}") as api:
            places = api.chat(chat, prompt_logprobs=top, max_tokens=1)["prompt_logprobs"][1:]
        assert all(str(own) in place for own, place in zip(ids, places, strict=True))
        pairs = zip(places, expected, strict=False)
        return np.abs([entry["logprob"] - row[int(token)] for place, row in pairs for token, entry in place.items()])

    exact, usual = errors("--dtype float32", 5).max(), errors("", 0).mean()
    print(f"\n{kind}: at most {exact:.1e} at float32, and {usual:.4f} on average by default")
    assert exact < 1e-4 and usual < 0.08


def published(name):
    return Path(snapshot_download(name, allow_patterns=["*.json", "*.txt", "*.safetensors"], ignore_patterns="*/*"))


@pytest.mark.real
@pytest.mark.sweep
@pytest.mark.parametrize(
    "kind", ["awq", "gptq", "gptq-act-order", "gptq-v2", "w4a16", "w8a8", "fp8-rows", "nvfp4", "fp8-block"]
)
def test_smollm(tmp_path, kind):
    """Its width of 576 is nine groups of 64, and four and a half blocks of 128."""
    check(published(SMOLLM), tmp_path, kind, 128 if kind == "fp8-block" else 64, TEXT, precision=torch.float64)


@pytest.mark.real
@pytest.mark.sweep
def test_smolvlm(tmp_path):
    check(published(SMOLVLM), tmp_path, "awq", 64, [user(disc("red"), STORY, detail="low")], precision=torch.float64)


@pytest.mark.sweep
@pytest.mark.parametrize("kind", ["w4a16", "fp8-block"])
def test_a_mixture_of_experts_with_a_picture(tmp_path, kind):
    """The first has a module for each expert's matrix, and the second keeps their stacks."""
    source = families.save(tmp_path / "plain", "qwen3-vl-moe", torch.bfloat16)
    check(source, tmp_path, kind, 16, [user(noise(150, 70), WORDS)])


@pytest.mark.parametrize(
    ("kind", "flags"),
    [("awq", ""), pytest.param("gptq-act-order", "--tensor-parallel-size 2", marks=pytest.mark.sweep)],
)
def test_widths_that_fit_groups_of_128(tmp_path, kind, flags):
    source = tiny.llama(tmp_path / "plain", dtype=torch.bfloat16, hidden_size=256, intermediate_size=384)
    check(source, tmp_path, kind, 128, [{"role": "user", "content": WORDS}], flags)
