"""Layers, written once against a few operations. Stages and vision towers both build on them."""

from typing import Literal

Feature = Literal[
    "causal attention",
    "tile attention",
    "cross-attention",
    "transformers' other activations",
    "sliding windows",
    "two-way images",
    "shared keys and values",
    "partial or mixed rope",
    "further norms, gates and scales",
    "experts",
    "recurrent layers",
    "adapters",
]
"""What a layer may need of a back end. Flags are checked by it, so it is here, where no model's code is loaded."""
