"""Triton kernels, each beside the function that launches it.

Only a model's sizes are compiled in. All that varies between steps is in the grid or in tensors, so nothing is
compiled once a stage is ready. Offsets that can pass 2^31 are 64 bits wide.
"""
