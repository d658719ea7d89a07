"""One choice of a request: a sequence on the scheduler, and the text that it becomes."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from ..common import rpc
from ..v1 import scheduler_pb2 as pb
from . import metrics
from .errors import ApiError
from .prompts import Prompt
from .text import TextStream
from .upstream import OutageError, Upstream, outcome

MAX_IMAGE_RETRIES = 3
STREAMS_FIRST_S = 0.25  # after an outage, answers that have begun get back their places before those that have not
FAILURES_BEFORE_ISOLATION = 2  # without a token between them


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
        self._num_failures = 0
        self._has_called = False

    async def submit(self) -> None:
        """Returns once the scheduler has queued the sequence, so a refusal can still be an HTTP status."""
        self._stack.callback(lambda: self._call and self._call.cancel())
        await self._upstream.patiently(self._call_scheduler)
        self._request.resumed = self._request.may_shorten = True

    async def _call_scheduler(self) -> None:
        if self._has_called and not self.token_ids:
            await asyncio.sleep(STREAMS_FIRST_S)
        self._has_called = True
        request = pb.GenerateRequest(
            prompt_ids=self.prompt.token_ids,
            output_ids=self.token_ids,
            images=[image.span for image in self.prompt.images],
            isolated=self._num_failures >= FAILURES_BEFORE_ISOLATION,
        )
        request.MergeFrom(self._request)
        self._call = self._upstream.scheduler().Generate(request, metadata=rpc.credentials())
        await self._read()

    async def run(self, text: TextStream, arrived: float, emit: Callable[[Delta], Awaitable[None]]) -> None:
        """Emits a delta for each token; the last has the finish reason."""
        last_time = arrived
        while True:
            response = await self._next_tokens()
            if response.index > len(self.token_ids):
                raise ApiError(500, f"the scheduler skipped from token {len(self.token_ids)} to {response.index}")
            for token_id in response.token_ids[len(self.token_ids) - response.index :]:
                now = time.perf_counter()
                if not self.token_ids:
                    self.num_cached_tokens = response.num_cached_tokens
                (metrics.TOKEN_GAP if self.token_ids else metrics.FIRST_TOKEN).observe(now - last_time)
                last_time = now
                is_final = len(self.token_ids) + 1 == response.index + len(response.token_ids)
                delta = self._accept(token_id, text, is_final and response.finish_reason == pb.FINISH_REASON_LENGTH)
                if delta.finish_reason:
                    self._call.cancel()
                await emit(delta)
                if delta.finish_reason:
                    metrics.FINISHED.labels(delta.finish_reason).inc()
                    return

    def _accept(self, token_id: int, text: TextStream, at_limit: bool) -> Delta:
        self.token_ids.append(token_id)
        metrics.OUTPUT_TOKENS.inc()
        is_stop = token_id in self._request.stop_token_ids
        is_last = is_stop or at_limit
        new = "" if is_stop else text.add(token_id)
        if is_last:
            new += text.flush()
        return Delta(self.index, new, [token_id], "stop" if is_stop or text.stopped else "length" if is_last else None)

    async def _next_tokens(self) -> pb.GenerateResponse:
        """Whatever was lost, the sequence is submitted again with the tokens that it has."""
        num_image_losses = 0
        while True:
            try:
                response = await self._read()
                if response.finish_reason != pb.FINISH_REASON_IMAGE_LOST:
                    self._num_failures = 0
                    return response
                num_image_losses += 1
                if num_image_losses > MAX_IMAGE_RETRIES:
                    raise ApiError(503, f"an image could not be encoded: {response.detail}")
                for image in self.prompt.images:
                    await image.prepare(self._upstream, self._stack)
            except OutageError as outage:
                self._num_failures += outage.suspect
                if self._num_failures > FAILURES_BEFORE_ISOLATION:
                    raise ApiError(500, f"the request failed three times, the last on its own: {outage}") from None
            metrics.RESUBMISSIONS.inc()
            await self._upstream.patiently(self._call_scheduler)

    async def _read(self) -> pb.GenerateResponse:
        response = await outcome(self._call.read(), "scheduler")
        if not isinstance(response, pb.GenerateResponse):
            raise ApiError(500, "the scheduler ended a sequence early")
        return response
