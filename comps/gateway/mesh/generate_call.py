"""One Generate call, whose responses come on the call itself or through the gateway's feed."""

import asyncio
import itertools

from ...common.rpc.versions import limits_tokens, minimal_profile_refusal, needs_version_1, token_limits_refusal
from ...component import channels
from ...v1 import scheduler_pb2 as pb
from .. import timings
from ..errors import ApiError
from .upstream import Upstream, await_rpc

_TAGS = itertools.count(1)
# A scheduler that tells nothing is taken to be at the prompt. Waiting is what is left when no choice is at work.
_PHASES: dict[int, timings.Phase] = {
    pb.ACTIVITY_UNSPECIFIED: "prompt",
    pb.ACTIVITY_PROMPT: "prompt",
    pb.ACTIVITY_ENCODING: "encoding",
}


class GenerateCall:
    def __init__(self, upstream: Upstream, request: pb.GenerateRequest) -> None:
        if request.cache_salt:
            upstream.check_takes_cache_salt()
        scheduler = upstream.scheduler()
        self._request = request
        self._watcher: asyncio.Task[None] | None = None
        request.feed.incarnation, request.feed.tag = upstream.member.incarnation, next(_TAGS)
        request.feed.wants_activity = True
        self._timings = timings.current()
        self._phase: timings.Phase | None = None
        self._inboxes = upstream.inboxes
        # Before the call starts, since tokens can overtake its first response.
        self._inbox = self._inboxes.open(request.feed.tag)
        self._call = scheduler.Generate(request, metadata=channels.credentials())

    async def wait_until_queued(self) -> pb.GenerateResponse:
        if self._request.rules.grammar:  # the last stage compiles it first
            self._enter("prompt")
        queued = await self._next()
        if queued.version < 1 and needs_version_1(self._request):
            raise ApiError(400, minimal_profile_refusal("the scheduler"))
        if not queued.limits_tokens and limits_tokens(self._request.rules):
            raise ApiError(400, token_limits_refusal("the scheduler"))
        if self._request.adapter and not queued.adapter_digest:
            raise ApiError(400, "model: this mesh's scheduler would ignore the adapter", "model")
        if queued.fed:
            self._watcher = asyncio.create_task(self._watch())
        self._enter(_PHASES.get(queued.activity))
        return queued

    async def read(self) -> pb.GenerateResponse:
        """The next response that is more than news of the sequence's activity."""
        while (response := await self._next()).activity and not (response.token_ids or response.finish_reason):
            self._enter(_PHASES.get(response.activity))
        if response.token_ids:
            self._enter("answer")
        return response

    def _enter(self, phase: timings.Phase | None) -> None:
        if phase != self._phase:
            if phase:
                self._timings.begin(phase)
            if self._phase:
                self._timings.end(self._phase)
            self._phase = phase

    async def _next(self) -> pb.GenerateResponse:
        response = await (self._inbox.get() if self._watcher else await_rpc(self._call.read(), "scheduler"))
        if isinstance(response, ApiError):
            raise response
        if not isinstance(response, pb.GenerateResponse):
            raise ApiError(500, "the scheduler ended a sequence early")
        return response

    def close(self) -> None:
        """Frees all that the sequence holds, here and in the mesh."""
        self._enter(None)
        self._inboxes.close(self._request.feed.tag)
        if self._watcher:
            self._watcher.cancel()
        self._call.cancel()

    async def _watch(self) -> None:
        """Errors still come on the call. Its clean end means nothing, as the last response may be on its way."""
        try:
            await await_rpc(self._call.read(), "scheduler")
        except ApiError as error:
            self._inbox.put_nowait(error)
