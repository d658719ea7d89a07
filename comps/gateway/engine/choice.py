"""One choice of a request: a sequence on the scheduler, and the text that it becomes."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Sequence

from ...common.telemetry import latencies
from ...v1 import scheduler_pb2 as pb
from ...v1.sequence_pb2 import Logprobs
from .. import metrics
from ..errors import ApiError
from ..mesh.generate_call import GenerateCall
from ..mesh.upstream import OutageError, Upstream, Vocabulary
from .events import Delta
from .logprobs import TokenLogprobs
from .parsing.answer_reader import AnswerReader
from .prompting.images import prepare_images
from .prompting.prompts import Prompt

MAX_IMAGE_RETRIES = 3
STREAMS_FIRST_S = 0.25  # after an outage, answers that have begun get back their places before those that have not
FAILURES_BEFORE_ISOLATION = 2  # without a token between them


class Choice:
    def __init__(
        self, index: int, upstream: Upstream, stack: contextlib.ExitStack, prompt: Prompt, request: pb.GenerateRequest
    ) -> None:
        self.index = index
        self.prompt = prompt
        self.token_ids: list[int] = []
        self.num_cached_tokens = 0
        self.prompt_logprobs: Sequence[Logprobs] = ()
        self.is_queued = False
        self.begun = asyncio.Event()
        self._stop_token_ids = frozenset(request.stop_token_ids)
        self._upstream = upstream
        self._stack = stack
        self._request = request
        self._call: GenerateCall | None = None
        self._num_failures = 0

    async def submit(self, was_accepted: bool) -> None:
        """One attempt. Once the scheduler has accepted a request, the limit on its queue no longer applies."""
        if not self._call:
            self._stack.callback(self._close_call)
        self._request.resumed = was_accepted
        await self._call_scheduler()
        self._request.resumed = self._request.may_shorten = self.is_queued = True

    async def _call_scheduler(self) -> None:
        self._close_call()
        if self._call and not self.token_ids:
            await asyncio.sleep(STREAMS_FIRST_S)
        request = pb.GenerateRequest(
            prompt_ids=self.prompt.token_ids,
            output_ids=self.token_ids,
            images=self.prompt.spans,
            isolated=self._num_failures >= FAILURES_BEFORE_ISOLATION,
        )
        request.MergeFrom(self._request)
        if self.token_ids:
            request.prompt_logprobs = False  # they came with the first token
        self._call = GenerateCall(self._upstream, request)
        self._request.adapter_digest = (await self._call.wait_until_queued()).adapter_digest

    async def deltas(
        self, reader: AnswerReader, vocabulary: Vocabulary, num_top: int | None, arrived: float
    ) -> AsyncIterator[Delta]:
        """One for each of the scheduler's responses; the last has the finish reason. With `num_top`, of logprobs."""
        last_time = arrived
        while True:
            response = await self._next_tokens()
            num_before = len(self.token_ids)
            if response.index > num_before:
                raise ApiError(500, f"the scheduler skipped from token {num_before} to {response.index}")
            if not num_before:
                self.num_cached_tokens = response.num_cached_tokens
                self.prompt_logprobs = self.prompt_logprobs or response.prompt_logprobs
                self.begun.set()
            delta = self._accept(response, reader, vocabulary, num_top)
            if num_new := len(delta.token_ids):
                now = time.perf_counter()
                _observe(now - last_time, num_before, num_new)
                last_time = now
            if delta.finish_reason:
                self._close_call()
                metrics.FINISHED.labels(delta.finish_reason).inc()
                yield delta
                return
            if num_new:
                yield delta

    async def embedding(self) -> Sequence[float]:
        """Takes the place of `deltas` for a request with pooling."""
        response = await self._next_tokens()
        self._close_call()
        self.num_cached_tokens = response.num_cached_tokens
        return response.embedding

    def _accept(
        self, response: pb.GenerateResponse, reader: AnswerReader, vocabulary: Vocabulary, num_top: int | None
    ) -> Delta:
        """Takes the response's new tokens, up to one that ends the answer."""
        first = len(self.token_ids) - response.index
        delta = Delta(self.index, "", [], "length" if response.finish_reason == pb.FINISH_REASON_LENGTH else None)
        offsets, is_stop = [], False
        for token_id in response.token_ids[first:]:
            delta.token_ids.append(token_id)
            offsets.append(reader.text.num_characters)
            if is_stop := token_id in self._stop_token_ids:
                break
            delta.text += reader.add(token_id)
            if reader.stopped:
                break
        if is_stop or reader.stopped or delta.finish_reason:
            delta.text += reader.flush()
            delta.finish_reason = "stop" if is_stop or reader.stopped else "length"
        self.token_ids += delta.token_ids
        if num_top is not None:
            if len(response.logprobs) != len(response.token_ids):
                raise ApiError(500, "the scheduler sent tokens without their logprobs")
            scored = zip(delta.token_ids, offsets, response.logprobs[first:], strict=False)
            delta.logprobs = [TokenLogprobs(vocabulary, *token, num_top) for token in scored]
        reader.annotate(delta)
        return delta

    async def _next_tokens(self) -> pb.GenerateResponse:
        """Whatever was lost, the sequence is submitted again with the tokens that it has."""
        num_image_losses = 0
        while True:
            assert self._call
            try:
                response = await self._call.read()
                if response.finish_reason != pb.FINISH_REASON_IMAGE_LOST:
                    self._num_failures = 0
                    return response
                num_image_losses += 1
                if num_image_losses > MAX_IMAGE_RETRIES:
                    raise ApiError(503, f"an image could not be encoded: {response.detail}")
                self._close_call()
                await prepare_images(self.prompt.images, self._upstream, self._stack)
            except OutageError as outage:
                self._num_failures += outage.suspect
                if self._num_failures > FAILURES_BEFORE_ISOLATION:
                    raise ApiError(500, f"the request failed three times, the last on its own: {outage}") from None
            metrics.RESUBMISSIONS.inc()
            await self._upstream.with_retries(self._call_scheduler)

    def _close_call(self) -> None:
        if self._call:
            self._call.close()


def _observe(seconds: float, num_before: int, num_new: int) -> None:
    """Tokens that came together share the wait for them."""
    metrics.OUTPUT_TOKENS.inc(num_new)
    if not num_before:
        metrics.FIRST_TOKEN.observe(seconds)
        latencies.FIRST_TOKEN.append(seconds)
        seconds, num_new = 0, num_new - 1
    for _ in range(num_new):
        metrics.TOKEN_GAP.observe(seconds / num_new)
