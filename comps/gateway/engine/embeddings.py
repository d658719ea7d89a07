"""Pools a request's prompts into vectors."""

import asyncio
import contextlib
import copy
import dataclasses
import itertools
import math
from array import array
from collections.abc import Sequence

from ...v1.sequence_pb2 import POOLING_LAST, Pooling
from .. import memory, metrics
from ..errors import ApiError
from ..mesh.upstream import Upstream
from ..settings import GatewayOptions
from .choice import Choice
from .events import Usage
from .prompting.prompts import build_prompts, check_fits
from .prompting.truncation import truncated
from .request import Chat, Request
from .submission import submit_all

INPUTS_AT_ONCE = 32  # so that one long list leaves room in the scheduler's queue


async def embed(request: Request, upstream: Upstream, options: GatewayOptions) -> tuple[list[Sequence[float]], Usage]:
    with contextlib.ExitStack() as stack:
        prompts = await build_prompts(request, (), upstream, options, stack)
        stack.enter_context(metrics.OPEN_REQUESTS.track_inprogress())
        model, params = upstream.mesh.model, request.pooling
        for index, prompt in enumerate(prompts):
            param = request.names.prompt + ("" if isinstance(request.prompt, Chat) else f"[{index}]")
            if not prompt.token_ids:
                raise ApiError(400, f"{param} is empty", param)
            check_fits(prompt, 0, model, dataclasses.replace(request.names, prompt=param))
        pooling = f"POOLING_{params.method.upper()}" if params.method else Pooling.Name(model.pooling or POOLING_LAST)
        vectors, normalize = {}, params.normalize or not model.unnormalised
        sequence = request.sequence(pooling=pooling)
        choices = (Choice(i, upstream, stack, prompt, copy.copy(sequence)) for i, prompt in enumerate(prompts))
        num_cached = 0

        async def work(choice: Choice | None) -> None:
            nonlocal num_cached
            while choice:
                metrics.PROMPT_TOKENS.inc(len(choice.prompt.token_ids))
                vectors[choice.index] = vector = _checked(await choice.embedding(), params.dimensions, normalize)
                memory.use(4 * len(vector))
                num_cached += choice.num_cached_tokens
                if choice := next(choices, None):
                    await submit_all([choice], upstream, was_accepted=True)

        await submit_all(first := list(itertools.islice(choices, INPUTS_AT_ONCE)), upstream)
        async with asyncio.TaskGroup() as tasks:
            for choice in first:
                tasks.create_task(work(choice))
    num_tokens, lost = sum(len(one.token_ids) for one in prompts), truncated(request, [one.num_cut for one in prompts])
    usage = Usage(num_tokens, 0, num_cached, truncated=lost, images=sum(len(one.spans) for one in prompts))
    return [vectors[index] for index in sorted(vectors)], usage.timed()


def _checked(vector: Sequence[float], dimensions: int | None, normalize: bool) -> Sequence[float]:
    length = math.hypot(*vector)
    if not vector or not math.isfinite(length):
        raise ApiError(500, "the model gave no finite embedding")
    if dimensions not in (None, len(vector)):
        raise ApiError(400, f"dimensions: this model's embeddings have {len(vector)}, and cannot be cut", "dimensions")
    return array("f", (value / length if normalize and length else value for value in vector))
