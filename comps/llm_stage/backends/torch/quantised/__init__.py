"""Matrices of 4 or 8 bits in torch, on any device: their layout, how they are loaded, and their plain product."""
