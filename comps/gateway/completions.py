"""Runs a chat or text completion and writes it in OpenAI's form."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Awaitable, Callable
from typing import Any

from ..common.tasks import run_together
from ..v1.scheduler_pb2 import GenerateRequest
from ..v1.sequence_pb2 import Sampling
from . import metrics
from .choice import Choice, Delta
from .errors import ApiError
from .http import Reply
from .prompts import Prompt
from .schemas import ChatBody, GenerationBody
from .text import TextStream
from .upstream import Upstream, Vocabulary

DEFAULT_COMPLETION_TOKENS = 16  # OpenAI's default for /v1/completions; a chat may fill the context

Json = dict[str, Any]


class Completion:
    def __init__(self, upstream: Upstream, body: GenerationBody, model_name: str) -> None:
        self._upstream = upstream
        self._body = body
        self._is_chat = isinstance(body, ChatBody)
        self._arrived = time.perf_counter()
        self._id = ("chatcmpl-" if self._is_chat else "cmpl-") + secrets.token_hex(12)
        kind = "chat.completion" + (".chunk" if body.stream else "") if self._is_chat else "text_completion"
        self._envelope = {"id": self._id, "object": kind, "created": int(time.time()), "model": model_name}
        self._choices: list[Choice] = []

    async def run(self, prompts: list[Prompt], reply: Reply, stack: contextlib.ExitStack) -> None:
        stack.enter_context(metrics.OPEN_REQUESTS.track_inprogress())
        vocabulary = await self._upstream.vocabulary()
        if self._body.stop and not vocabulary.pieces:
            raise ApiError(400, "stop strings need a tokenizer; use stop_token_ids", "stop")
        for prompt in prompts:
            for number in range(self._body.n):
                request = self._request(prompt, number, vocabulary)
                self._choices.append(Choice(len(self._choices), self._upstream, stack, prompt, request))
        await _all([choice.submit() for choice in self._choices])
        metrics.PROMPT_TOKENS.inc(sum(len(prompt.token_ids) for prompt in prompts))
        await (self._stream if self._body.stream else self._answer)(reply, vocabulary)

    def _request(self, prompt: Prompt, number: int, vocabulary: Vocabulary) -> GenerateRequest:
        body = self._body
        seed = secrets.randbits(64) if body.seed is None else (body.seed + number) % 2**64
        ends = [] if body.ignore_eos else [*self._upstream.mesh.model.stop_token_ids, *vocabulary.stop_token_ids]
        # In the proto a top_p of 0 keeps all tokens; to a user it means the best one only.
        top_k = 1 if body.top_p < 1e-30 else max(body.top_k, 0)
        return GenerateRequest(
            request_id=self._id,
            sampling=Sampling(temperature=body.temperature, top_p=body.top_p, top_k=top_k, seed=seed),
            max_tokens=self._max_tokens(prompt),
            may_shorten=self._wanted_tokens() is None,
            stop_token_ids=[*ends, *body.stop_token_ids],
        )

    def _wanted_tokens(self) -> int | None:
        body = self._body
        return (body.max_completion_tokens if isinstance(body, ChatBody) else None) or body.max_tokens

    def _max_tokens(self, prompt: Prompt) -> int:
        context, num_prompt = self._upstream.mesh.model.max_model_len, len(prompt.token_ids)
        wanted = self._wanted_tokens()
        if num_prompt + (wanted or 1) > context:
            in_images = sum(run.length for image in prompt.images for run in image.span.runs)
            message = (
                f"the model's context is {context} tokens, but the prompt has {num_prompt}"
                + (f" ({in_images} of them for images)" if in_images else "")
                + (f" and max_tokens asks for {wanted} more" if wanted else " and the answer needs at least 1")
            )
            raise ApiError(400, message, "messages" if self._is_chat else "prompt", "context_length_exceeded")
        return wanted or min(context - num_prompt, context if self._is_chat else DEFAULT_COMPLETION_TOKENS)

    async def _generate(self, vocabulary: Vocabulary, emit: Callable[[Delta], Awaitable[None]]) -> None:
        def text(choice: Choice) -> TextStream:
            strip = vocabulary.strip_leading_space and not choice.prompt.follows_text
            return TextStream(vocabulary.pieces, strip, self._body.stop)

        await _all([choice.run(text(choice), self._arrived, emit) for choice in self._choices])

    async def _answer(self, reply: Reply, vocabulary: Vocabulary) -> None:
        deltas: list[list[Delta]] = [[] for _ in self._choices]

        async def collect(delta: Delta) -> None:
            deltas[delta.index].append(delta)

        await self._generate(vocabulary, collect)
        wholes = [
            Delta(choice.index, "".join(delta.text for delta in own), choice.token_ids, own[-1].finish_reason)
            for choice, own in zip(self._choices, deltas, strict=True)
        ]
        choices = [self._choice(whole, "message", role="assistant") for whole in wholes]
        await reply.json(self._envelope | {"choices": choices, "usage": self._usage()})

    async def _stream(self, reply: Reply, vocabulary: Vocabulary) -> None:
        include_usage = self._body.stream_options.include_usage
        envelope: Json = self._envelope | ({"usage": None} if include_usage else {})

        async def send(delta: Delta) -> None:
            if delta.text or delta.finish_reason or self._body.return_token_ids:
                await reply.event(envelope | {"choices": [self._choice(delta, "delta")]})

        await reply.start_events()
        for choice in self._choices if self._is_chat else []:
            opening = self._choice(Delta(choice.index, "", [], None), "delta", role="assistant")
            await reply.event(envelope | {"choices": [opening]})
        await run_together(self._generate(vocabulary, send), reply.keep_alive())
        if include_usage:
            await reply.event(envelope | {"choices": [], "usage": self._usage()})
        await reply.end_events()

    def _choice(self, delta: Delta, key: str, **message: str) -> Json:
        """`content` is always a string, since some clients read it without a check for null."""
        content: Json = {key: message | {"content": delta.text}} if self._is_chat else {"text": delta.text}
        choice = {"index": delta.index, **content, "logprobs": None, "finish_reason": delta.finish_reason}
        return choice | {"token_ids": delta.token_ids} if self._body.return_token_ids else choice

    def _usage(self) -> Json:
        firsts = self._choices[:: self._body.n]  # a prompt counts once, however many choices it has
        num_prompt = sum(len(choice.prompt.token_ids) for choice in firsts)
        num_output = sum(len(choice.token_ids) for choice in self._choices)
        return {
            "prompt_tokens": num_prompt,
            "completion_tokens": num_output,
            "total_tokens": num_prompt + num_output,
            "prompt_tokens_details": {"cached_tokens": sum(choice.num_cached_tokens for choice in firsts)},
        }


async def _all(jobs: list[Awaitable[None]]) -> None:
    """Waits for all the jobs. The first error cancels the others and is raised as it is."""
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
