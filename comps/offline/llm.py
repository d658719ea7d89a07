"""The class `LLM`."""

import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

from PIL import Image

from ..cli.client import Json
from ..cli.local.private import PrivateMesh
from . import inputs
from .adapters import LoRARequest, MeshKeeper
from .calls import Call, send_all
from .inputs import Message, Prompt
from .outputs import EmbeddingRequestOutput, RequestOutput, embedding_output, request_output
from .params import SamplingParams

Params = SamplingParams | Sequence[SamplingParams] | None
Adapters = LoRARequest | Sequence[LoRARequest | None] | None


class LLM:
    """A model on a mesh of its own, which runs until `close`, the end of a `with` block, or the program's end.

    `options` are the flags of `vlmesh serve`, as in `max_model_len=4096`. The methods take one prompt or many, return a
    list in the same order, and block until it is whole.
    """

    def __init__(self, model: str | os.PathLike[str] | None = None, **options: object) -> None:
        self._keeper = MeshKeeper(PrivateMesh({"model": model and os.fspath(model), **options}))
        self._token_texts: dict[int, str | None] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        """Returns once the mesh's processes have ended."""
        self._keeper.close()

    def chat(
        self,
        messages: Iterable[Message] | Iterable[Sequence[Message]],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: Adapters = None,
        **body: Any,
    ) -> list[RequestOutput]:
        """Answers a conversation, or each of a list. `body` has more parameters of the chat route, such as `tools`."""
        if isinstance(messages, str | Mapping):
            raise TypeError("chat takes a list of messages, or a list of such lists; for bare text use generate")
        chats: list[Any] = list(messages)
        if chats and isinstance(chats[0], Mapping):
            chats = [chats]

        def body_of(chat: Sequence[Message]) -> Json:
            return {"messages": list(map(inputs.message, chat)), **body}

        return self._sample(chats, body_of, sampling_params, lora_request, use_tqdm)

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: Adapters = None,
    ) -> list[RequestOutput]:
        """Continues text or token ids, without the chat template. A prompt with pictures is asked as a user's turn."""
        return self._sample(
            _listed(prompts), lambda one: inputs.prompt(one, "prompt"), sampling_params, lora_request, use_tqdm
        )

    def embed(
        self, prompts: Prompt | Iterable[Prompt], *, use_tqdm: bool = True, lora_request: Adapters = None, **body: Any
    ) -> list[EmbeddingRequestOutput]:
        """One vector for each prompt. `body` has more parameters of the embeddings route, such as `pooling`."""

        def call(prompt: Prompt) -> tuple[str, Json]:
            return "/v1/embeddings", inputs.prompt(prompt, "input") | body

        calls = [functools.partial(call, prompt) for prompt in _listed(prompts)]
        return list(map(embedding_output, self._send(calls, lora_request, use_tqdm)))

    def _send(self, calls: Sequence[Call], adapters: Adapters, use_tqdm: bool) -> list[Json]:
        each: list[Any] = list(adapters) if isinstance(adapters, list | tuple) else [adapters] * len(calls)
        if not all(isinstance(one, LoRARequest | None) for one in each):
            raise TypeError("lora_request takes a vlmesh.LoRARequest, or a list with one or None for each prompt")
        if len(each) != len(calls):
            raise ValueError(f"there are {len(calls)} prompts, but {len(each)} LoRA requests")
        with self._keeper.lend(each) as mesh:
            return send_all(mesh, list(map(_with_adapter, calls, each)), use_tqdm)

    def _sample(
        self, prompts: list[Any], body_of: Callable[[Any], Json], params: Params, adapters: Adapters, use_tqdm: bool
    ) -> list[RequestOutput]:
        each = list(params) if isinstance(params, Sequence) else [params or SamplingParams()] * len(prompts)
        if len(each) != len(prompts):
            raise ValueError(f"there are {len(prompts)} prompts, but {len(each)} sampling parameters")

        def call(prompt: Any, sampling: SamplingParams) -> tuple[str, Json]:
            body = body_of(prompt)
            is_chat = "messages" in body
            return "/v1/chat/completions" if is_chat else "/v1/completions", sampling.body(is_chat) | body

        pairs = list(zip(prompts, each, strict=True))
        answers = self._send([functools.partial(call, *pair) for pair in pairs], adapters, use_tqdm)
        outputs = [
            request_output(answer, prompt.get("prompt") if isinstance(prompt, Mapping) else prompt, sampling.logprobs)
            for answer, (prompt, sampling) in zip(answers, pairs, strict=True)
        ]
        self._name_tokens(outputs)
        return outputs

    def _name_tokens(self, outputs: list[RequestOutput]) -> None:
        """The routes name a logprob's token by its id or by its text, never both."""
        places = [place for output in outputs for choice in output.outputs for place in choice.logprobs or ()]
        if not places:
            return
        new = sorted({token for place in places for token in place} - self._token_texts.keys())
        with self._keeper.lend() as mesh:  # a padded vocabulary has ids without a text
            answers = send_all(mesh, [functools.partial(_detokenize, one) for one in new], False, may_refuse=True)
        self._token_texts |= {token: answer.get("prompt") for token, answer in zip(new, answers, strict=True)}
        for place in places:
            for token, entry in place.items():
                entry.decoded_token = self._token_texts[token]


def _with_adapter(call: Call, adapter: LoRARequest | None) -> Call:
    def adapted() -> tuple[str, Json]:
        path, body = call()
        return path, (body | {"model": adapter.lora_name}) if adapter else body

    return adapted


def _detokenize(token: int) -> tuple[str, Json]:
    return "/detokenize", {"tokens": [token]}


def _listed(prompts: Prompt | Iterable[Prompt]) -> list[Any]:
    if isinstance(prompts, str | Mapping | Image.Image | os.PathLike):
        return [prompts]
    items = list(prompts)
    return [items] if items and isinstance(items[0], int) else items
