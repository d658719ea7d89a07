"""Which modules are rounded to how many bits."""

from ..precision import Quantization

# These are tiny. An error in them picks another expert, or stays in a state.
_NEVER_ROUNDED = {"router", "shared_gate", "delta_a", "delta_b"}
# Keys and values are few, and an error in one reaches every later token.
_AT_LEAST_INT8 = {"head", "k", "v", "delta_k", "delta_v"}


def rounding_of(module: str, quantization: Quantization | None, num_layers: int) -> Quantization | None:
    """None leaves it as it is."""
    name = module.rpartition(".")[2]
    if not quantization or name in _NEVER_ROUNDED:
        return None
    # Each of these costs as much as several of its kind: at first the rows are small, and at last nothing damps errors.
    is_at_an_end = module == "layers.0.down" or module.startswith(f"layers.{num_layers - 1}.")
    return "int8" if name in _AT_LEAST_INT8 or is_at_an_end else quantization
