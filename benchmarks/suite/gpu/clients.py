"""Streaming clients that only note what came and when. It is parsed afterwards, so that they keep up with a GPU."""

import asyncio
import json
import time
from dataclasses import dataclass
from typing import Any

import aiohttp
import uvloop


@dataclass(frozen=True)
class Stream:
    sent: float
    prompt_tokens: int
    arrivals: list[float]
    """One for each token."""


def _parse(sent: float, pieces: list[tuple[float, bytes]]) -> Stream:
    arrivals, usage, rest = [], {}, b""
    for arrived, piece in pieces:
        *events, rest = (rest + piece).split(b"\n\n")
        for chunk in (json.loads(event[6:]) for event in events if event.startswith(b"data: {")):
            assert "error" not in chunk, chunk
            usage = chunk.get("usage") or usage
            arrivals += [arrived for choice in chunk["choices"] for _ in choice.get("token_ids") or ()]
    assert len(arrivals) == usage["completion_tokens"], usage
    return Stream(sent, usage["prompt_tokens"], arrivals)


def chat_together(url: str, prompts: list[str], **options: Any) -> tuple[list[Stream], float]:
    """Also gives the CPU seconds that the clients took while the answers came."""
    options |= {"stream": True, "stream_options": {"include_usage": True}, "ignore_eos": True, "return_token_ids": True}

    async def chat(session: aiohttp.ClientSession, prompt: str) -> tuple[float, list[tuple[float, bytes]]]:
        body, sent = {"messages": [{"role": "user", "content": prompt}]} | options, time.perf_counter()
        async with session.post(f"{url}/v1/chat/completions", json=body) as response:
            assert response.ok, await response.text()
            return sent, [(time.perf_counter(), piece) async for piece in response.content.iter_any()]

    async def run() -> list[tuple[float, list[tuple[float, bytes]]]]:
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            return await asyncio.gather(*(chat(session, prompt) for prompt in prompts))

    started = time.process_time()
    answers = uvloop.run(run())
    cpu_s = time.process_time() - started
    return [_parse(*answer) for answer in answers], cpu_s
