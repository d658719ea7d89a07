"""Checks what a family made of a checkpoint, since nothing holds a plug-in to the annotations."""

import json
from dataclasses import asdict
from typing import Any, get_type_hints

from pydantic import TypeAdapter, ValidationError

from .chat_format import ChatFormat
from .family import Model, Vision
from .generation_config import Sampling
from .spec import DecoderSpec, RopeSpec

_ROPE_FIELDS = {
    "none": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_positions"),
    "longrope": ("original_max_positions", "divisors", "short_factors", "long_factors"),
}


def check_model(model: Model) -> None:
    """Raises a ValueError that names the field."""
    for name, kind in get_type_hints(Model, include_extras=True).items():
        if name not in ("stored_names", "vision", "chat_format"):
            _check_type(name, getattr(model, name), kind)
    for name, kind in (("vision", Vision), ("chat_format", ChatFormat)):
        if not isinstance(getattr(model, name), kind | None):
            raise ValueError(f"{name} is no {kind.__name__}")
    if unknown := sorted(model.sampling_defaults.keys() - Sampling.model_fields.keys()):
        raise ValueError(f"sampling_defaults has {unknown[0]!r}; these are: {', '.join(Sampling.model_fields)}")
    Sampling.model_validate(model.sampling_defaults)
    _check_decoder(model.decoder)
    _check_rope(model.decoder.rope, model.decoder.head_dim)
    _check_tensors(model)
    if model.vision:
        _check_vision(model.vision, model.decoder.hidden_size)


def _check_type(name: str, value: object, kind: Any) -> None:
    """By way of JSON, since pydantic trusts a dataclass that is already made."""
    try:
        TypeAdapter(kind).validate_json(json.dumps(value, default=asdict), strict=True)
    except ValidationError as error:
        first = error.errors()[0]
        raise ValueError(f"{'.'.join(map(str, (name, *first['loc'])))} is {first['input']!r}: {first['msg']}") from None
    except TypeError:
        raise ValueError(f"{name} holds a value that is not of Python's own types") from None


def _check_decoder(spec: DecoderSpec) -> None:
    if spec.num_heads % spec.num_kv_heads:
        raise ValueError(f"{spec.num_kv_heads} KV heads do not divide {spec.num_heads} heads")
    if spec.head_dim % 2:
        raise ValueError(f"rope needs heads of an even width, and these have {spec.head_dim}")
    if spec.cross_layers and (max(spec.cross_layers) >= spec.num_layers or not spec.max_image_rows):
        raise ValueError(f"cross_layers must be among the {spec.num_layers} layers, and needs max_image_rows")


def _check_rope(rope: RopeSpec, head_dim: int) -> None:
    plain = asdict(RopeSpec(rope.theta, rope.scaling, amplitude=rope.amplitude))
    for name, value in asdict(rope).items():
        if value != plain[name] and name not in _ROPE_FIELDS[rope.scaling]:
            raise ValueError(f"rope.{name} has no effect with scaling {rope.scaling!r}")
    if rope.scaling in ("llama3", "longrope") and not rope.original_max_positions:
        raise ValueError(f"rope scaling {rope.scaling!r} needs original_max_positions")
    if rope.low_freq_factor >= rope.high_freq_factor:
        raise ValueError("rope's low_freq_factor must be below its high_freq_factor")
    if rope.scaling == "longrope" and not len(rope.short_factors) == len(rope.long_factors) == head_dim // 2:
        raise ValueError(f"rope.short_factors and rope.long_factors need {head_dim // 2} entries each")


def _check_vision(vision: Vision, width: int) -> None:
    if missing := [name for name in get_type_hints(Vision) if not hasattr(vision, name)]:
        raise ValueError(f"vision has no {missing[0]}")
    if vision.spec and (size := vision.spec.projector.output_size) != width:
        raise ValueError(f"the tower gives {size} values to a token, and the decoder takes {width}")


def _check_tensors(model: Model) -> None:
    spec = model.decoder
    for name, _ in spec.tensors(range(spec.num_layers)):
        if not (names := model.stored_names(name)) or isinstance(names, str):
            raise ValueError(f"stored_names gives no tuple of names for {name}")
    shapes, fused = spec.layer_shapes(), set()
    for fusion in model.fusions:
        for module in fusion.modules:
            shape = shapes.get(f"{module}.weight", ())
            if len(shape) != 2 or module in fused:
                raise ValueError(f"fusions: {module!r} is no projection of this decoder, or is listed twice")
            if shape[0] % fusion.num_groups:
                raise ValueError(f"fusions: {fusion.num_groups} groups do not divide the {shape[0]} rows of {module}")
            fused.add(module)
