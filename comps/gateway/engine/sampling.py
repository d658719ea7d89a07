"""From a request's sampling parameters, and the checkpoint's defaults for them, to the scheduler's."""

import copy
import secrets
from collections.abc import Sequence

from ...v1.membership_pb2 import Model
from ...v1.scheduler_pb2 import GenerateRequest
from ...v1.sequence_pb2 import Rules, Sampling, Thought
from ..errors import ApiError
from ..mesh.upstream import Vocabulary
from .prompting.prompts import Prompt, check_fits
from .request import Request, SamplingParams

_TINY = 1e-30  # anything smaller might arrive as 0, which the proto reads as "keep all tokens"


def sequence_requests(
    request: Request, prompt: Prompt, model: Model, vocabulary: Vocabulary, grammar: str, thought: Thought | None
) -> list[GenerateRequest]:
    """For each choice of a prompt. The prompt itself is added when it is sent."""
    params, num_prompt = request.sampling, len(prompt.token_ids)
    wanted = params.max_tokens
    check_fits(prompt, int(wanted != 0), model, request.names)
    ends = [*model.stop_token_ids, *vocabulary.stop_token_ids]
    stops = [*([] if params.ignore_eos else ends), *params.stop_token_ids]
    max_tokens = _default_max_tokens(model, num_prompt, params.default_max_tokens) if wanted is None else wanted
    max_tokens = min(max_tokens, model.max_model_len - num_prompt)
    if params.min_tokens > max_tokens:
        raise ApiError(400, f"min_tokens is more than the {max_tokens} tokens that the answer may have", "min_tokens")
    first = request.sequence(
        sampling=_sampling(params, model),
        rules=_rules(params, model, grammar, ends, stops, thought),
        max_tokens=max_tokens,
        may_shorten=True,
        stop_token_ids=stops,
        prompt_logprobs=wanted == 0
        or params.prompt_logprobs is not None
        or (params.echo and params.logprobs is not None),
    )
    others = [copy.copy(first) for _ in range(1, params.n)]
    for number, other in enumerate(others, 1):
        other.sampling.seed = (first.sampling.seed + number) % 2**64
        other.prompt_logprobs = wanted == 0  # scoring cannot use cached blocks, so the first choice does it for all
    return [first, *others]


def _setting(params: SamplingParams, model: Model, name: str, neutral: float) -> float:
    given: float | None = getattr(params, name)
    return model.sampling_defaults.get(name, neutral) if given is None else given


def _sampling(params: SamplingParams, model: Model) -> Sampling:
    temperature, top_p = _setting(params, model, "temperature", 1), _setting(params, model, "top_p", 1)
    seed = secrets.randbits(64) if params.seed is None else params.seed
    return Sampling(
        temperature=(temperature or 1) if params.do_sample and params.temperature is None else temperature,
        top_p=top_p,
        top_k=1 if top_p < _TINY else max(int(_setting(params, model, "top_k", 0)), 0),
        min_p=_setting(params, model, "min_p", 0),
        typical_p=max(_setting(params, model, "typical_p", 1), _TINY),
        top_logprobs=max((n for n in (params.logprobs, params.prompt_logprobs) if n is not None), default=None),
        seed=seed % 2**64,
    )


def _default_max_tokens(model: Model, num_prompt: int, usual: int | None) -> int:
    limits = (usual or 0, model.max_length - num_prompt)
    return model.max_new_tokens or min((limit for limit in limits if limit > 0), default=model.max_model_len)


def _rules(
    params: SamplingParams,
    model: Model,
    grammar: str,
    ends: Sequence[int],
    stops: Sequence[int],
    thought: Thought | None,
) -> Rules | None:
    """None if nothing changes the logits."""
    for name in ("logit_bias", "allowed_token_ids"):
        if (largest := max(getattr(params, name), default=-1)) >= model.vocab_size:
            raise ApiError(400, f"{name}: token id {largest} is outside the vocabulary of {model.vocab_size}", name)
    repetition_penalty = _setting(params, model, "repetition_penalty", 1)
    wanted = Rules(
        logit_bias={
            **model.logit_bias,
            **{t: bias + model.logit_bias.get(t, 0) for t, bias in params.logit_bias.items()},
        },
        repetition_penalty=0 if repetition_penalty == 1 else repetition_penalty,
        frequency_penalty=params.frequency_penalty,
        presence_penalty=params.presence_penalty,
        grammar=grammar,
        end_token_ids=ends if grammar else (),
        allowed_token_ids=params.allowed_token_ids,
        min_tokens=params.min_tokens,
        stop_token_ids=stops if params.min_tokens else (),
        thought=thought if thought is not None and (grammar or thought.HasField("budget")) else None,
    )
    return wanted if wanted.ByteSize() else None
