"""The operations on a CPU, through the project's own kernels: Python records a list, which C runs in one call."""

from .. import Feature

FEATURES: frozenset[Feature] = frozenset({"causal attention", "tile attention"})
