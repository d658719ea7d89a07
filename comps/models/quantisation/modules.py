"""Which of a model's matrices are quantised, as far as that is known before any weights are downloaded."""

from collections.abc import Callable, Collection, Container

from ..spec import EMBEDDING, HEAD, LAYER_EMBEDDING, DecoderSpec
from .scheme import Quantisation, Scheme
from .tensor_names import tensors_of, weight_of


def any_quantised(stored: Collection[str], prefixes: tuple[str, ...]) -> bool:
    weights = (weight_of(name) for name in stored if name.startswith(prefixes))
    return any(tensors_of(weight, stored) != [weight] for weight in weights)


def stored_schemes(
    settings: Quantisation, spec: DecoderSpec, names_of: Callable[[str], list[str]], stored: Container[str] | None
) -> dict[str, Scheme]:
    """By our names. The names of the `stored` tensors decide if they are known, and else the settings do."""
    schemes = {}
    for name, shape in spec.tensors(range(spec.num_layers)):
        if len(shape) < 2:
            continue
        aliases = names_of(name)
        modules = [alias.removesuffix(".weight") for alias in aliases]
        if stored is not None:
            alias, tensors = next(((a, found) for a in aliases if (found := tensors_of(a, stored))), ("", [""]))
            scheme = None if tensors == [alias] else next(iter(settings.candidates(modules)), None)
        else:
            is_table = name in (EMBEDDING, LAYER_EMBEDDING) or (name == HEAD and names_of(EMBEDDING)[0] in aliases)
            scheme = None if is_table or ".conv_" in name else settings.declared(modules)
        if scheme:
            schemes[name] = scheme
    return schemes
