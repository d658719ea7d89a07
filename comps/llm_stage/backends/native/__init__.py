"""The native back end: the default on a CPU, through the project's own kernels."""
