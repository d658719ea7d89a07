"""Layers, written once against a few operations. Stages and vision towers both build on them."""
