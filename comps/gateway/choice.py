"""One choice of a request: a sequence on the scheduler, and the text that it becomes."""

import contextlib
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import grpc

from ..common import rpc
from ..v1 import scheduler_pb2 as pb
from . import metrics
from .errors import ApiError, from_rpc
from .prompts import Prompt
from .text import TextStream
from .upstream import Upstream

MAX_IMAGE_RETRIES = 3


@dataclass(frozen=True)
class Delta:
    index: int
    text: str
    token_ids: list[int]
    finish_reason: str | None


class Choice:
    def __init__(
        self, index: int, upstream: Upstream, stack: contextlib.ExitStack, prompt: Prompt, request: pb.GenerateRequest
    ) -> None:
        self.index = index
        self.prompt = prompt
        self.token_ids: list[int] = []
        self.num_cached_tokens = 0
        self._upstream = upstream
        self._stack = stack
        self._request = request
        self._call: Any = None

    async def submit(self) -> None:
        """Returns once the scheduler has queued the sequence, so a refusal can still be an HTTP status."""
        request = pb.GenerateRequest(
            prompt_ids=self.prompt.token_ids,
            output_ids=self.token_ids,
            images=[image.span for image in self.prompt.images],
        )
        request.MergeFrom(self._request)
        self._call = self._upstream.scheduler.Generate(request, metadata=rpc.credentials())
        self._stack.callback(self._call.cancel)
        await self._read()

    async def run(self, text: TextStream, arrived: float, emit: Callable[[Delta], Awaitable[None]]) -> None:
        """Emits a delta for each token; the last has the finish reason."""
        last_time, num_retries = arrived, 0
        while True:
            response = await self._read()
            if response.finish_reason == pb.FINISH_REASON_IMAGE_LOST:
                num_retries += 1
                await self._resubmit(response.detail, num_retries)
                continue
            if response.index > len(self.token_ids):
                raise ApiError(500, f"the scheduler skipped from token {len(self.token_ids)} to {response.index}")
            for token_id in response.token_ids[len(self.token_ids) - response.index :]:
                now = time.perf_counter()
                if not self.token_ids:
                    self.num_cached_tokens = response.num_cached_tokens
                (metrics.TOKEN_GAP if self.token_ids else metrics.FIRST_TOKEN).observe(now - last_time)
                last_time = now
                delta = self._accept(token_id, text)
                if delta.finish_reason:
                    self._call.cancel()
                await emit(delta)
                if delta.finish_reason:
                    metrics.FINISHED.labels(delta.finish_reason).inc()
                    return

    def _accept(self, token_id: int, text: TextStream) -> Delta:
        self.token_ids.append(token_id)
        metrics.OUTPUT_TOKENS.inc()
        is_stop = token_id in self._request.stop_token_ids
        is_last = is_stop or len(self.token_ids) == self._request.max_tokens
        new = "" if is_stop else text.add(token_id)
        if is_last:
            new += text.flush()
        return Delta(self.index, new, [token_id], "stop" if is_stop or text.stopped else "length" if is_last else None)

    async def _resubmit(self, detail: str, num_retries: int) -> None:
        if num_retries > MAX_IMAGE_RETRIES:
            raise ApiError(503, f"an image could not be encoded: {detail}")
        for image in self.prompt.images:
            await image.prepare(self._upstream, self._stack)
        await self.submit()

    async def _read(self) -> pb.GenerateResponse:
        try:
            response: pb.GenerateResponse = await self._call.read()
        except grpc.aio.AioRpcError as error:
            raise from_rpc(error, "scheduler") from None
        if not isinstance(response, pb.GenerateResponse):
            raise ApiError(500, "the scheduler ended a sequence early")
        return response
