"""What a checkpoint says about generating from it: where an answer ends, and how it is sampled."""

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat

from .checkpoint import Checkpoint
from .config import Json, parse

_FILE = "generation_config.json"


class _Stops(BaseModel):
    eos_token_id: NonNegativeInt | list[NonNegativeInt] | None = None


class _Sampling(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    do_sample: bool | None = None
    temperature: NonNegativeFloat | None = None
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    typical_p: float | None = Field(None, gt=0, le=1)
    repetition_penalty: PositiveFloat | None = None


def stop_token_ids(checkpoint: Checkpoint, sections: list[Json]) -> tuple[int, ...]:
    """Those of generation_config.json, or else of the first section of config.json that has some."""
    for where, values in [(_FILE, checkpoint.optional_json(_FILE)), *(("config.json", s) for s in sections)]:
        if (stops := parse(_Stops, values, where).eos_token_id) is not None:
            return tuple(stops) if isinstance(stops, list) else (stops,)
    return ()


def sampling_defaults(checkpoint: Checkpoint) -> dict[str, float]:
    given = parse(_Sampling, checkpoint.optional_json(_FILE), _FILE)
    defaults = {name: float(value) for name, value in given if value is not None and name != "do_sample"}
    if given.top_k == -1:  # vLLM's spelling of no limit
        defaults["top_k"] = 0.0
    if given.top_p == 0:  # it keeps the best token alone
        del defaults["top_p"]
    if given.do_sample is False or given.top_p == 0:
        defaults["temperature"] = 0.0
    return defaults
