"""From a GenerateRequest to a sequence, refusing what the batcher could not run."""

import math
from typing import Literal

from ...common.errors import BadInputError
from ...common.rpc.versions import (
    FULL_SAMPLING,
    TOKEN_LIMITS,
    changes_logits,
    limits_tokens,
    minimal_profile_refusal,
    needs_version_1,
    token_limits_refusal,
)
from ...v1 import sequence_pb2 as pb
from ...v1.membership_pb2 import Model
from ...v1.scheduler_pb2 import GenerateRequest
from ..core.sequence import Sequence
from .image_spans import ImageForm, to_images

MAX_TOP_LOGPROBS = 100

_POOLINGS: dict[int, Literal["mean", "last"]] = {pb.POOLING_MEAN: "mean", pb.POOLING_LAST: "last"}


def to_sequence(
    sequence_id: int, request: GenerateRequest, model: Model, features: frozenset[str], form: ImageForm
) -> Sequence:
    """`features` are the last stage's."""
    tokens, num_prompt = [*request.prompt_ids, *request.output_ids], len(request.prompt_ids)
    if not num_prompt:
        raise BadInputError("the prompt is empty")
    max_tokens = _max_tokens(request, model)
    images = to_images(request, form)
    # An image's own token may lie past those that the model can write.
    markers = {image.runs[0].start for image in images if image.cross_rows}
    texts = [token for position, token in enumerate(tokens) if position not in markers] if markers else tokens
    if (largest := max([*texts, *request.rules.logit_bias], default=0)) >= model.vocab_size:
        raise BadInputError(f"token id {largest} is outside the vocabulary of {model.vocab_size}")
    _check_sampling(request.sampling, request.rules)
    if FULL_SAMPLING not in features and needs_version_1(request):
        raise BadInputError(minimal_profile_refusal("the last stage"))
    if TOKEN_LIMITS not in features and limits_tokens(request.rules):
        raise BadInputError(token_limits_refusal("the last stage"))
    return Sequence(
        sequence_id,
        tokens,
        num_prompt,
        max_tokens,
        frozenset(request.stop_token_ids),
        images,
        request.sampling,
        request.isolated,
        rules=request.rules if changes_logits(request.rules) else None,
        scores_prompt=request.prompt_logprobs,
        pooling=_POOLINGS.get(request.pooling),
        cache_salt=request.cache_salt,
        request_id=request.request_id,
        adapter=request.adapter,
        adapter_digest=request.adapter_digest,
    )


def fills_context(request: GenerateRequest, model: Model) -> bool:
    """Whether an answer that was begun in a larger context has no room left in this one, and so is complete."""
    length = len(request.prompt_ids) + len(request.output_ids)
    return bool(request.may_shorten and request.output_ids) and length >= model.max_model_len


def _max_tokens(request: GenerateRequest, model: Model) -> int:
    num_prompt, num_output = len(request.prompt_ids), len(request.output_ids)
    if request.pooling and (request.pooling not in _POOLINGS or request.max_tokens or request.prompt_logprobs):
        raise BadInputError("pooling must be mean or last, with max_tokens 0 and no prompt_logprobs")
    only_reads = (request.pooling or request.prompt_logprobs) and not request.max_tokens and not num_output
    room = model.max_model_len - num_prompt
    max_tokens = min(request.max_tokens, room) if request.may_shorten else request.max_tokens
    if max_tokens > room or room < (0 if only_reads else num_output + 1):
        raise BadInputError(
            f"{num_prompt} prompt tokens and {request.max_tokens} output tokens exceed the context of "
            f"{model.max_model_len}"
        )
    if max_tokens <= num_output and not only_reads:
        raise BadInputError("max_tokens leaves no token to generate")
    return max_tokens


def _check_sampling(sampling: pb.Sampling, rules: pb.Rules) -> None:
    if not (math.isfinite(sampling.temperature) and sampling.temperature >= 0 and 0 <= sampling.top_p <= 1):
        raise BadInputError("temperature must be at least 0, and top_p between 0 and 1")
    if not (0 <= sampling.min_p <= 1 and 0 <= sampling.typical_p <= 1):
        raise BadInputError("min_p and typical_p must be between 0 and 1")
    if sampling.top_logprobs > MAX_TOP_LOGPROBS:
        raise BadInputError(f"top_logprobs may be {MAX_TOP_LOGPROBS} at most")
    added = (rules.frequency_penalty, rules.presence_penalty, *rules.logit_bias.values())
    if not (all(abs(value) <= 1e9 for value in added) and 0 <= rules.repetition_penalty < math.inf):
        raise BadInputError("penalties and biases must be finite, and repetition_penalty at least 0")
