"""From a GenerateRequest to a sequence, refusing what the core could not run."""

import math

from ..common.errors import BadInputError
from ..v1.membership_pb2 import Model
from ..v1.scheduler_pb2 import GenerateRequest
from .sequence import Image, Sequence


def to_sequence(sequence_id: int, request: GenerateRequest, model: Model) -> Sequence:
    num_prompt = len(request.prompt_ids)
    if not num_prompt:
        raise BadInputError("the prompt is empty")
    room = model.max_model_len - num_prompt
    max_tokens = min(request.max_tokens, room) if request.may_shorten else request.max_tokens
    if max_tokens > room or len(request.output_ids) >= room:
        raise BadInputError(
            f"{num_prompt} prompt tokens and {request.max_tokens} output tokens exceed the context of "
            f"{model.max_model_len}"
        )
    if max_tokens <= len(request.output_ids):
        raise BadInputError("max_tokens leaves no token to generate")
    tokens = [*request.prompt_ids, *request.output_ids]
    if (largest := max(tokens)) >= model.vocab_size:
        raise BadInputError(f"token id {largest} is outside the vocabulary of {model.vocab_size}")
    sampling = request.sampling
    if not (math.isfinite(sampling.temperature) and sampling.temperature >= 0 and 0 <= sampling.top_p <= 1):
        raise BadInputError("temperature must be at least 0, and top_p between 0 and 1")
    return Sequence(
        sequence_id,
        tokens,
        num_prompt,
        max_tokens,
        frozenset(request.stop_token_ids),
        _images(request),
        sampling,
        request.isolated,
    )


def _images(request: GenerateRequest) -> tuple[Image, ...]:
    images, position = [], 0
    for span in request.images:
        runs = tuple(range(run.start, run.start + run.length) for run in span.runs)
        if not (span.key and span.encoder and runs):
            raise BadInputError("an image span needs a key, an encoder and at least one run")
        for run in runs:
            if not position <= run.start < run.stop <= len(request.prompt_ids):
                raise BadInputError("image runs must lie inside the prompt, in order and without overlap")
            position = run.stop
        images.append(Image(span.key, span.encoder, runs))
    return tuple(images)
