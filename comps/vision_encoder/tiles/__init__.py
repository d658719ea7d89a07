"""Tiles as the unit of work: their cache, their queue, and the towers that take them, here and in other encoders."""
