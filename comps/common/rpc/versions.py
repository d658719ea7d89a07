"""The proto's two profiles. A stage or scheduler of version 1 implements all of it, and one of version 0 the minimum.

The minimal profile would answer some requests wrongly, by ignoring a field, so those are refused.
"""

from ...v1.membership_pb2 import StageStatus
from ...v1.scheduler_pb2 import GenerateRequest
from ...v1.sequence_pb2 import Rules

VERSION = 1

# What a stage of version 1 has without saying so.
FULL_SAMPLING = "full_sampling"
CROSS_ATTENTION = "cross_attention"

# Those that StageStatus.features lists. The proto says what each means.
TOKEN_LIMITS = "token_limits"
WINDOW_BLOCKS = "window_blocks"
TWO_WAY_IMAGES = "two_way_images"
STATES = "states"
POSITION_AXES = "position_axes"
CARRIED_ROWS = "carried_rows"
LABELS = "labels"
MIRROR = "mirror"
ADAPTERS = "adapters"


def stage_features(status: StageStatus) -> frozenset[str]:
    implied = (FULL_SAMPLING, CROSS_ATTENTION) if status.step_version else ()
    return frozenset((*implied, *status.features))


def limits_tokens(rules: Rules) -> bool:
    return bool(rules.allowed_token_ids or rules.min_tokens or rules.HasField("thought"))


def changes_logits(rules: Rules) -> bool:
    penalises = rules.frequency_penalty or rules.presence_penalty or rules.repetition_penalty not in (0, 1)
    return bool(penalises or rules.logit_bias or rules.grammar or limits_tokens(rules))


def needs_version_1(request: GenerateRequest) -> bool:
    sampling = request.sampling
    full_sampling = sampling.min_p or 0 < sampling.typical_p < 1 or sampling.HasField("top_logprobs")
    return bool(full_sampling or changes_logits(request.rules) or request.prompt_logprobs or request.pooling)


def minimal_profile_refusal(component: str) -> str:
    return (
        f"{component} implements only the minimal profile, which has no logprobs, penalties, logit_bias, "
        "structured output, min_p, typical_p or embeddings"
    )


def token_limits_refusal(component: str) -> str:
    return (
        f"{component} would ignore min_tokens, allowed_token_ids and a thinking budget, and cannot start "
        "structured output or a forced call after the model's thinking"
    )
