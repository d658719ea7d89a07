"""What a checkpoint says about generating from it: where an answer ends, and how it is sampled."""

from dataclasses import replace

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from .checkpoint import Checkpoint
from .config import Json, NoOpValues, parse, refuse_unsupported
from .family import Model

_FILE = "generation_config.json"
_BANNED = -1e8  # the scheduler takes biases up to 1e9, and a request may add its own
_LIBRARY_MAX_LENGTH = 20  # older transformers wrote this default of theirs into every config

_UNSUPPORTED: NoOpValues = {
    "begin_suppress_tokens": ([],),
    "constraints": ([],),
    "dola_layers": (),
    "encoder_no_repeat_ngram_size": (0,),
    "encoder_repetition_penalty": (1,),
    "exponential_decay_length_penalty": (),
    "force_words_ids": ([],),
    "forced_bos_token_id": (),
    "forced_eos_token_id": ([],),
    "guidance_scale": (1,),
    "max_time": (),
    "min_length": (0, 1),  # it counts the prompt
    "min_new_tokens": (0,),
    "no_repeat_ngram_size": (0,),
    "num_beams": (1,),
    "stop_strings": ([],),
    "token_healing": (False,),
    "watermarking_config": (),
}
_UNSUPPORTED_IF_SAMPLED: NoOpValues = {"epsilon_cutoff": (0,), "eta_cutoff": (0,), "top_h": ()}
_UNSUPPORTED_IF_GREEDY: NoOpValues = {"penalty_alpha": (0,)}


class _Stops(BaseModel):
    eos_token_id: NonNegativeInt | list[NonNegativeInt] | None = None


class Sampling(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    temperature: NonNegativeFloat | None = None
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    typical_p: float | None = Field(None, gt=0, le=1)
    repetition_penalty: PositiveFloat | None = None


class _Generation(BaseModel):
    do_sample: bool | None = None
    max_new_tokens: PositiveInt | None = Field(None, lt=2**32)
    max_length: PositiveInt | None = Field(None, lt=2**32)
    suppress_tokens: list[int] = []
    # Single tokens only: a longer sequence is refused by its length.
    bad_words_ids: list[tuple[NonNegativeInt]] = []
    sequence_bias: list[tuple[tuple[NonNegativeInt], float]] = []


def with_generation_config(model: Model, checkpoint: Checkpoint, sections: list[Json]) -> Model:
    """As in transformers, config.json's `sections` speak only where there is no generation_config.json."""
    where, sources = (_FILE, [checkpoint.json(_FILE)]) if checkpoint.path(_FILE).exists() else ("config.json", sections)
    values = {key: value for source in reversed(sources) for key, value in source.items() if value is not None}
    given = parse(_Generation, values, where)
    unsupported = _UNSUPPORTED | (_UNSUPPORTED_IF_SAMPLED if given.do_sample else _UNSUPPORTED_IF_GREEDY)
    refuse_unsupported(
        values, unsupported, where, "to do without it, serve a copy of the checkpoint that lacks the key"
    )
    stops = _stop_token_ids(checkpoint, sections)
    biases = {token_id: max(_BANNED, min(bias, -_BANNED)) for (token_id,), bias in given.sequence_bias}
    banned = [*given.suppress_tokens, *(token_id for (token_id,) in given.bad_words_ids if token_id not in stops)]
    biases = model.logit_bias | biases | dict.fromkeys(banned, _BANNED)
    return replace(
        model,
        stop_token_ids=model.stop_token_ids + stops,
        sampling_defaults=model.sampling_defaults | _sampling_defaults(parse(Sampling, values, where), given.do_sample),
        logit_bias={token_id: bias for token_id, bias in biases.items() if 0 <= token_id < model.decoder.vocab_size},
        max_new_tokens=given.max_new_tokens or model.max_new_tokens,
        max_length=model.max_length if given.max_length in (None, _LIBRARY_MAX_LENGTH) else given.max_length,
    )


def _stop_token_ids(checkpoint: Checkpoint, sections: list[Json]) -> tuple[int, ...]:
    """Those of generation_config.json, or else of the first section of config.json that has some."""
    for where, values in [(_FILE, checkpoint.optional_json(_FILE)), *(("config.json", s) for s in sections)]:
        if (stops := parse(_Stops, values, where).eos_token_id) is not None:
            return tuple(stops) if isinstance(stops, list) else (stops,)
    return ()


def _sampling_defaults(given: Sampling, do_sample: bool | None) -> dict[str, float]:
    defaults = {name: float(value) for name, value in given if value is not None}
    if given.top_k == -1:  # vLLM's spelling of no limit
        defaults["top_k"] = 0.0
    if given.top_p == 0:  # it keeps the best token alone
        del defaults["top_p"]
    if do_sample is False or given.top_p == 0:
        defaults["temperature"] = 0.0
    return defaults
