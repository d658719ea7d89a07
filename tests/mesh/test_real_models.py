"""The published models against transformers, and the README's first example."""

from functools import partial

import pytest

from support.cluster import Cluster
from support.mesh import SMOLLM, SMOLVLM, serve, together, token_ids
from support.pictures import disc, image_part, user
from support.reference import Reference
from support.stages import Stages, largest_error
from vlmesh import kernels

pytestmark = pytest.mark.real

TEXT_CHATS = [
    [{"role": "user", "content": "Why is the sky blue?"}],
    [
        {"role": "system", "content": "You answer in the style of a ship's captain, and you keep your answers short."},
        {"role": "user", "content": "Name three rivers."},
        {"role": "assistant", "content": "The Nile, the Amazon and the Danube."},
        {"role": "user", "content": "Which of them is the longest, and which countries does it flow through?"},
    ],
]
# A wide picture keeps the publisher's tiling to five tiles.
IMAGE_CHATS = [
    [user(disc("red"), "Describe the picture.", detail="low")],
    [user(disc("blue", 800, 200), "Describe the picture.", detail="high")],
]
CHATS = {SMOLLM: TEXT_CHATS, SMOLVLM: [*IMAGE_CHATS, TEXT_CHATS[0]]}


@pytest.fixture(
    scope="module", params=[SMOLLM, pytest.param(SMOLVLM, marks=pytest.mark.slow)], ids=["SmolLM2", "SmolVLM"]
)
def published(request):
    reference = Reference(request.param)
    expected = [reference.chat(messages, 12) for messages in CHATS[request.param]]
    del reference
    with Cluster(request.param, [], images=request.param == SMOLVLM) as cluster:
        yield cluster, expected


@pytest.mark.parametrize("backend", ["openvino", "torch"])
def test_greedy_tokens_equal_transformers(published, backend):
    cluster, expected = published
    cluster.replace_stages([backend] * 3)
    for num_stages in (3, 2, 1):
        api = cluster.schedule(num_stages, "--no-enable-prefix-caching")
        asks = [partial(api.chat, messages, max_tokens=12) for messages in CHATS[cluster.model]]
        assert [token_ids(ask()) for ask in asks] == expected, f"alone, on {num_stages} stages"
        assert list(map(token_ids, together(*asks))) == expected, f"in one batch, on {num_stages} stages"


@pytest.mark.skipif(bool(kernels.unavailable()), reason=kernels.unavailable())
def test_the_default_arithmetic_stays_close_to_float32():
    """Trained weights give outliers that random ones lack. In bfloat16, transformers' own logits are off by about 1."""
    reference = Reference(SMOLLM)
    tokens = reference.tokenizer(" ".join(message["content"] for message in TEXT_CHATS[1]) * 6)["input_ids"]
    (ours,) = Stages(SMOLLM, ["native"], [30], "auto").logits([tokens], 20)
    assert len(tokens) > 256
    assert largest_error(ours, reference.logits(tokens)) < (0.5 if kernels.instruction_set() == "avx512_bf16" else 0.05)


def test_the_official_client_gets_a_right_streamed_answer_at_int8():
    with serve(SMOLVLM, "--quantization int8") as api:
        assert [stage["layers"] for stage in api.members("llm-stage")] == [[0, 17], [17, 30]]
        for colour in ("red", "green"):
            content = [image_part(disc(colour), "low"), {"type": "text", "text": "What colour is the circle?"}]
            messages = [{"role": "user", "content": content}]
            stream = api.openai.chat.completions.create(model=SMOLVLM, messages=messages, temperature=0, stream=True)
            pieces = [chunk.choices[0].delta.content for chunk in stream]
            assert colour in "".join(pieces).lower()
            assert len(pieces) > 2
