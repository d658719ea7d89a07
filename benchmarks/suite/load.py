"""The one HTTP client that loads every server. It shares their cores, so it is a light one."""

import asyncio
import functools
import json
import random
import re
import time
from collections.abc import Awaitable, Iterator
from dataclasses import dataclass, field
from pydoc_data.topics import topics
from typing import Any, TypeVar

import aiohttp
import uvloop
from tokenizers import Tokenizer

from support.mesh import SMOLLM

Json = dict[str, Any]
Result = TypeVar("Result")

PROMPT_TOKENS, OUTPUT_TOKENS = 128, 64

_rng = random.Random(0)


@functools.cache
def tokenizer() -> Tokenizer:
    return Tokenizer.from_pretrained(SMOLLM)


@functools.cache
def _words() -> list[str]:
    return sorted(" " + token[1:] for token in tokenizer().get_vocab() if re.fullmatch("Ġ[a-z]{4,}", token))


def new_prompt(num_tokens: int = PROMPT_TOKENS) -> str:
    """Words of one token each, none of them twice, so that neither a cache nor a guess can help."""
    return "".join(_rng.sample(_words(), num_tokens))


def manual() -> list[int]:
    """A fixed text that every Python has: the language reference behind `help()`."""
    return tokenizer().encode("\n".join(topics[name] for name in sorted(topics))).ids


@dataclass
class Trace:
    """One streamed request, in seconds of `time.perf_counter`."""

    sent: float
    arrivals: list[float] = field(default_factory=list)
    text: str = ""
    usage: Json = field(default_factory=dict)

    @property
    def num_tokens(self) -> int:
        """A server that reports no usage sends a chunk for each token."""
        return self.usage.get("completion_tokens", len(self.arrivals))

    @property
    def first_token_s(self) -> float:
        return self.arrivals[0] - self.sent


@dataclass(frozen=True)
class Server:
    url: str
    options: Json = field(default_factory=dict)
    """Added to every request."""

    async def ask(self, body: Json, trace: Trace | None = None) -> Trace:
        path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        stream = {"stream": True, "stream_options": {"include_usage": True}, "temperature": 0}
        trace = trace or Trace(time.perf_counter())
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(1800)) as session,
            session.post(self.url + path, json=stream | self.options | body) as response,
        ):
            assert response.ok, await response.text()
            async for line in response.content:
                if line.startswith(b"data: {"):
                    chunk = json.loads(line[6:])
                    assert "error" not in chunk, chunk
                    trace.usage = chunk.get("usage") or trace.usage
                    for choice in chunk["choices"]:
                        text = choice.get("text") or choice.get("delta", {}).get("content") or ""
                        trace.text += text
                        trace.arrivals += [time.perf_counter()] * bool(text or choice.get("token_ids"))
        return trace

    def one(self, body: Json) -> Trace:
        return wait(self.ask(body))

    def rate(self, bodies: list[Json], clients: int) -> float:
        """Output tokens per second, from the first request's start to the last one's end."""

        async def client(queue: Iterator[Json]) -> int:
            return sum([(await self.ask(body)).num_tokens for body in queue])

        async def run() -> float:
            queue, started = iter(bodies), time.perf_counter()
            counts = await asyncio.gather(*(client(queue) for _ in range(clients)))
            return sum(counts) / (time.perf_counter() - started)

        return wait(run())

    def text_rate(self, clients: int) -> float:
        return self.rate([{"prompt": prompt, "max_tokens": OUTPUT_TOKENS} for prompt in prompts_for(clients)], clients)


def prompts_for(clients: int) -> list[str]:
    return [new_prompt() for _ in range(max(clients, 2))]


def wait(work: Awaitable[Result]) -> Result:
    return uvloop.run(work)
